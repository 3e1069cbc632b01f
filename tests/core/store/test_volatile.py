import pickle

from milepost.core.store.volatile import is_pickle, is_volatile

READINGS = {
    "Milepost": "profiler/step system/load",
    "nanoGPT": "dt mfu running_mfu tok/s tok_per_sec train/dt_ms step_avg:ms total_training_time",
    "CleanRL": "charts/SPS charts/SPS_update start_time",
    "Transformers": "train_runtime eval/samples_per_second train_steps_per_second train_mem_gpu_alloc_delta",
    "Lightning": "train/time train/device/samples_per_sec DeviceStatsMonitor.on_train_batch_end/active.all.peak",
    "torchtitan": "throughput(tps) tflops mfu(%) time_metrics/end_to_end(s) memory/max_active(GiB) memory/num_ooms",
    "others": "it/s s/it ms/batch sec_per_kimg stepTime eta timing_s/reward time/step peak_GiB train_wall",
}
RESULTS = {
    "nanoGPT": "iter train/loss val/loss lr best_val_loss tokens",
    "CleanRL": "charts/episodic_return charts/episodic_length losses/approx_kl losses/explained_variance global_step",
    "Transformers": "grad_norm learning_rate epoch eval_accuracy total_flos num_input_tokens_seen",
    "Lightning": "train_loss_step val_acc lr-Adam hp_metric",
    "torchtitan": "loss_metrics/global_avg_loss n_tokens_seen",
    "lookalikes": "ms_ssim bbox_mAP_s mb_size second_moment eta_min time_step timesteps time_embed/std loss/time "
    "duration_loss episode_duration replay_memory_size codebook_utilization wall_hits perf/score val/mae_hours s width",
}


def test_usual_names_for_the_clock_and_the_machine_are_volatile_and_results_are_not():
    assert [name for name in " ".join(READINGS.values()).split() if not is_volatile(name)] == []
    assert [name for name in " ".join(RESULTS.values()).split() if is_volatile(name)] == []


def test_a_pattern_is_a_glob_or_the_name_itself():
    names = ["queue/depth", "wait[0]", "loss"]
    assert [is_volatile(name, ["queue/*", "wait[0]"]) for name in names] == [True, True, False]


def test_pickles_are_told_from_other_bytes():
    assert all(is_pickle(pickle.dumps({1}, protocol)) for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1))
    assert not any(map(is_pickle, [b"", b"\x80", b"vocabulary"]))
