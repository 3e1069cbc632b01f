"""Which runs differ only in their seed."""

import math

from milepost.analysis.reading.seeds import differences_among, seed_groups


def together(key, one, other, names=("a-1", "a-2")):
    configs = {names[0]: {"seed": 1, key: one}, names[1]: {"seed": 2, key: other}}
    return len(seed_groups(configs)) == 1


def test_names_and_places_of_output_are_no_difference():
    keys = "out_dir output_dir outdir logging_dir log_dir trainer.default_root_dir save_path checkpoint_dir workdir"
    keys += " run_name exp_name name tags notes wandb.name wandb_run_id hub_model_id callbacks.best.dirpath outputDir"
    assert [key for key in keys.split() if not together(key, "monday", "tuesday")] == []
    assert together("device", "cuda:0", "cuda:1") and not together("device", "cuda:0", "cpu")


def test_seeds_have_many_names():
    keys = "data_seed trainer.seed random_state manualSeed rng_seed seed_everything seeds.model SEED randomseed"
    assert [key for key in keys.split() if not together(key, 5, 6)] == []


def test_what_only_sounds_like_a_label_or_a_seed_is_a_setting():
    keys = "model.name optimizer.name dataset_name model_name_or_path data_dir ckpt_path teacher.checkpoint_dir out_dim"
    keys += " output_size log_every save_steps seed_steps num_seeds env_id group_size init_from_run_id speed"
    assert [key for key in keys.split() if together(key, "x", "y")] == []
    assert not together("use_seed", True, False)


def test_a_path_may_hold_the_runs_name_or_seed():
    assert together("plots", "figs/a-1/loss.png", "figs/a-2/loss.png")
    assert together("plots", "figs/fox", "figs/owl", names=("fox", "owl"))
    assert together("teacher", "v1/seed01.pt", "v1/seed02.pt")
    assert not together("teacher", "v1/seed1.pt", "v3/seed2.pt")
    assert not together("teacher", "small/seed1.pt", "large/seed2.pt")
    assert not together("optimizer", "adam", "sgd", names=("adam", "sgd"))
    assert not together("data_dir", "data/mnist", "data/svhn", names=("mnist", "svhn"))
    configs = {"fox": {"vocab": "fox/1.txt", "seed": 1}, "owl": {"vocab": "fox/1.txt", "seed": 2}}
    assert seed_groups({**configs, "elk": {"vocab": "other/3.txt", "seed": 3}}) == [["fox", "owl"], ["elk"]]


def test_groups_and_the_keys_that_tell_them_apart():
    configs = {
        "a": {"opt": {"lr": 1, "clip": math.nan}, "seed": 1, "out_dir": "x", "same": [1]},
        "b": {"opt": {"lr": 2, "clip": math.nan}, "seed": 1, "out_dir": "y", "same": [1]},
        "c": {"opt.lr": 1.0, "opt.clip": math.nan, "seed": 2, "same": [1]},
        "d": {"opt": {"lr": 1, "clip": math.nan}, "seed": 3, "same": [1], "extra": None},
    }
    assert seed_groups(configs) == [["a", "c"], ["b"], ["d"]]
    assert differences_among(configs) == (["extra", "opt.lr"], ["seed"])
    assert seed_groups({}) == []
