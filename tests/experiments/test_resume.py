import shlex
import signal

import pytest
import safetensors.torch
import torch

import milepost
from milepost.core.store.checkpoints.checkpoint_file import open_checkpoint
from tests.support.compare import assert_same_run, curves, final_state, leaves
from tests.support.meddlers import Gambler, Signal, callback

DMD2, CT, EDM = (f"experiments/{name}.py" for name in ("dmd2", "consistency", "edm"))
KILLED = -signal.SIGKILL
QUICK = ("trainer.validation_iter=None", "trainer.callbacks.sample_quality=None")


def printed_command(output, start):
    """The script and arguments of the last command that has this word."""
    line = next(line for line in reversed(output.splitlines()) if f" with {start}" in line)
    return shlex.split(line.rpartition("fork: ")[2])[1:]


def bases(run):
    return [attempt.base.step for attempt in run.attempts[1:]]


@pytest.mark.parametrize(("script", "name"), [(DMD2, "dmd2"), (CT, "consistency")])
def test_kills_in_each_phase_and_around_a_stage_boundary_leave_no_trace(launch, runs, script, name):
    # Step 5 is the student's in DMD2 and the last of a stage in CT; step 10 is validated.
    line = (script, "with", "tiny", "name=a", "trainer.save_ckpt_iter=1", *callback("kill", Signal, steps=[5, 6, 11]))
    for _ in range(3):
        launch(*line).expect(KILLED)
        assert runs["a"].status == "DEAD"
    launch(*line).expect()
    assert bases(runs["a"]) == [4, 5, 10]
    assert [attempt.inexact for attempt in runs["a"].attempts] == [[]] * 4
    assert_same_run(runs["a"], runs[name])


@pytest.mark.parametrize("name", ["flow", "meanflow", "scm"])
def test_flows_and_continuous_students_survive_a_kill_and_log_their_schedules(launch, runs, name):
    words = (f"experiments/{name}.py", "with", "tiny", *QUICK, "trainer.max_iter=5", "trainer.save_ckpt_iter=2")
    words += ("model.net.dropout=0.1", "model.net.channel_mult=[1]")
    if name != "flow":
        words += ("teacher_config=tiny trainer.max_iter=1 trainer.validation_iter=None",)
    launch(*words, "name=whole").expect()
    for code in (KILLED, 0):
        launch(*words, "name=a", *callback("kill", Signal, steps=[4])).expect(code)
    assert bases(runs["a"]) == [2]
    assert_same_run(runs["a"], runs["whole"])
    schedules = ["ema/ema_beta", "lr/net", *(["scm/tangent_warmup", "lr/log_weight"] if name == "scm" else [])]
    assert [runs["a"].curve(one).steps.tolist() for one in schedules] == [[1, 2, 3, 4, 5]] * len(schedules)


def test_kills_around_an_emas_start_with_accumulation_and_a_decay(launch, runs):
    words = (
        *("with", "tiny", *QUICK, "trainer.max_iter=8", "trainer.save_ckpt_iter=3", "trainer.batch_size_global=32"),
        *("trainer.callbacks.ema.start_iter=5", "model.net_optimizer.decay=cosine", "model.net.dropout=0.1"),
    )
    launch(CT, *words, "name=whole").expect()
    for code in (KILLED, KILLED, 0):
        launch(CT, *words, "name=a", *callback("kill", Signal, steps=[5, 8])).expect(code)
    assert bases(runs["a"]) == [3, 6]
    assert runs["a"].curve("ema/ema_beta").steps.tolist() == [5, 6, 7, 8]
    assert_same_run(runs["a"], runs["whole"])


def test_cadences_workers_and_watchers_may_change_on_resume(launch, runs):
    launch(DMD2, "with", "tiny", "name=a", "trainer.max_iter=7", *callback("old", Gambler)).expect()
    changes = ("trainer.validation_iter=6", "trainer.save_ckpt_iter=3", "trainer.logging_iter=1", "tags=[x]")
    watchers = ("trainer.callbacks.old=None", *callback("new", Gambler, fail_at=15))
    more = ("trainer.max_iter=20", "dataloader_train.num_workers=1", "trainer.store_once=true")
    assert "out of luck" in launch(DMD2, "with", "resume=a", *changes, *watchers, *more).expect().output
    assert runs["a"].curve("eval/fd").steps.tolist() == [7, 12, 18, 20]
    with open_checkpoint(runs["a"].checkpoints[-1].path) as file:
        assert any("once" in record for record in file.arrays if "teacher" in record["name"])
    assert curves(runs["a"], but=["eval/", "val/"]) == curves(runs["dmd2"], but=["eval/", "val/"])
    assert final_state(runs["a"], "model", "optimizer") == final_state(runs["dmd2"], "model", "optimizer")


@pytest.mark.parametrize(
    ("name", "step", "validating"), [("SIGTERM", 7, False), ("SIGINT", 10, True), ("SIGUSR1", 20, True)]
)
def test_a_stop_signal_saves_and_prints_a_command_that_resumes(launch, runs, name, step, validating):
    stop = callback("stop", Signal, steps=[step], name=name, validating=validating)
    output = launch(DMD2, "with", "tiny", "name=a", *stop).expect(128 + signal.Signals[name]).output
    run = runs["a"]
    assert (run.status, run.checkpoints[-1].step) == ("INTERRUPTED", step)
    assert "eval/fd" not in run.metrics or step not in run.curve("eval/fd").steps
    launch(*printed_command(output, "resume=")).expect()
    assert_same_run(runs["a"], runs["dmd2"])
    assert (runs["a"].result, dict(runs["a"].artifacts)) == (runs["dmd2"].result, dict(runs["dmd2"].artifacts))


def test_an_unnamed_run_resumes_when_slurm_requeues_it(launch, runs):
    line = (DMD2, "with", "tiny", *callback("stop", Signal, steps=[13], name="SIGTERM"))
    launch(*line, env={"SLURM_JOB_ID": 77}).expect(143)
    launch(*line, env={"SLURM_JOB_ID": 77, "SLURM_RESTART_COUNT": 1}).expect()
    (run,) = (runs[name] for name in runs if "job77" in name)
    assert bases(run) == [13]
    assert_same_run(run, runs["dmd2"])


def test_another_split_of_the_global_batch_is_allowed_and_recorded_as_not_exact(launch, runs):
    split = ("dataloader_train.batch_size=8", "trainer.batch_size_global=16")
    assert "not exact" in launch(DMD2, "with", "resume=dmd2", "trainer.max_iter=22", *split, *QUICK).expect().output
    run = runs["dmd2"]
    assert run.attempts[-1].inexact == ["the micro-batch size was 16 and is now 8"]
    assert milepost.load_checkpoint(run.checkpoints[-1].path)["data"]["position"] == 22 * 16


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("model.net_optimizer.lr=1e-5", "model.net_optimizer.lr=0.0004, not 1e-05"),
        ("dataloader_train.batch_size=8", "trainer.batch_size_global=16, not 8"),
        ("trainer.callbacks.ema=None", "trainer.callbacks.ema._target_"),
    ],
)
def test_a_change_of_training_is_refused_with_a_fork_command_that_makes_it(launch, runs, change, difference):
    asked = (change, "trainer.max_iter=25", *QUICK)
    output = launch(DMD2, "with", "resume=dmd2", *asked).expect(2).output
    assert difference in output and "Traceback" not in output
    assert len(runs["dmd2"].attempts) == 1
    launch(*printed_command(output, "fork=")).expect()
    launch(DMD2, "with", "fork=dmd2", "name=by_hand", *asked).expect()
    assert runs["NEW_NAME"].step == 25
    assert runs["NEW_NAME"].config == {**runs["by_hand"].config, "name": "NEW_NAME"}


@pytest.mark.parametrize(
    "words",
    [
        ["resume=dmd2", "teacher_config=cfg"],
        ["resume=dmd2", "model.net.num_blocks=2"],
        ["fork=dmd2", "trainer.warm_start=dmd2"],
    ],
)
def test_what_acts_before_step_1_needs_a_new_run(launch, runs, words):
    assert "Start a new run" in launch(DMD2, "with", *words).expect(2).output
    assert len(runs) == 3


@pytest.mark.parametrize("suffix", [".h5", ".pth", ".safetensors"])
def test_a_warm_start_takes_weights_only_and_only_once(launch, runs, tmp_path, suffix):
    source = runs["consistency"].checkpoints[-1].path
    weights, path = milepost.load_checkpoint(source)["model"]["net"], tmp_path / f"weights{suffix}"
    if suffix == ".h5":
        path.write_bytes(source.read_bytes())
    else:
        (torch.save if suffix == ".pth" else safetensors.torch.save_file)(dict(weights), path)
    line = (EDM, "with", "tiny", "name=a", f"trainer.warm_start={path.name}", *QUICK)
    launch(*line, "trainer.max_iter=1").expect()
    start = milepost.load_checkpoint(runs["a"].checkpoints[0].path)
    assert leaves(start["model"]["net"]) == leaves(start["model"]["ema"]) == leaves(weights)
    assert start["optimizer"]["net"]["state"] == {}
    path.unlink()
    launch(*line, "trainer.max_iter=2").expect()


@pytest.mark.soak
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_warm_start_goes_into_meanflow_and_out_of_it_with_its_own_noise_scale(launch, launch_ranks, runs, strategy):
    def backbone(name, index, module):
        weights = milepost.load_checkpoint(runs[name].checkpoints[index].path)["model"][module]
        return {key: value for key, value in weights.items() if "embed_span" not in key}

    line = ("experiments/meanflow.py", "with", "tiny", "name=a", "trainer.warm_start=dmd2", f"trainer.{strategy}=True")
    for steps in (1, 2):
        launch_ranks(2, *line, *QUICK, f"trainer.max_iter={steps}").expect()
    assert runs["a"].config["model"]["net"]["noise_level_scale"] == 1
    assert leaves(backbone("a", 0, "net")) == leaves(backbone("dmd2", -1, "net"))
    launch(EDM, "with", "tiny", "name=b", "trainer.warm_start=a", "trainer.max_iter=1", *QUICK).expect()
    assert leaves(backbone("b", 0, "net")) == leaves(backbone("a", -1, "net"))


def test_a_mistyped_warm_start_fails_before_a_teacher_is_trained(launch, tmp_path):
    assert "no file wieghts.pth" in launch(DMD2, "with", "tiny", "trainer.warm_start=wieghts.pth").expect(2).output
    assert not (tmp_path / "runs").exists()
