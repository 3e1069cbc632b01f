import importlib
import json
import subprocess

import pytest
import yaml

import milepost
from tests.support.compare import assert_same_run

SCRIPTS = ("dmd2", "edm", "consistency", "classify")
STOP = {"_target_": "milepost.EarlyStopping"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(script, *words):
    return importlib.import_module(f"milepost.experiments.{script}").ex.run_commandline(["script", *words])


def refusal(capfd, tmp_path, script, *words):
    with pytest.raises(SystemExit) as stop:
        command(script, "with", "tiny", *words)
    output = capfd.readouterr().err
    assert stop.value.code == 2 and "Traceback" not in output, output
    assert not list(tmp_path.glob("runs/*"))
    return output.partition("milepost: error: ")[2]


@pytest.mark.parametrize("script", SCRIPTS)
def test_files_and_the_command_line_reach_the_same_typed_config(tmp_path, script):
    files = {
        "a.YML": "tags: [a, b]\ntrainer:\n  max_iter: 1e5\n  keep_first: false\n  callbacks:\nmodel:\n"
        "  net_optimizer.lr: 1e-4\nstrategy:\n",
        "a.json": '{"tags": ["a", "b"], "trainer": {"max_iter": "1e5", "keep_first": false},'
        '"model.net_optimizer.lr": 1e-4}',
        "a.toml": 'tags = ["a", "b"]\nmodel.net_optimizer.lr = 1e-4\n[trainer]\nmax_iter = 1e5\nkeep_first = false',
    }
    words = ("tags=a,b", "trainer.max_iter=1e5", "trainer.keep_first=false", "model.net_optimizer.lr=1e-4")
    config = command(script, "print_config", "with", "tiny", *words).config
    trainer = config["trainer"]
    assert repr((config["tags"], trainer["max_iter"], trainer["keep_first"])) == "(['a', 'b'], 100000, False)"
    assert config["model"]["net_optimizer"]["lr"] == 0.0001
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert json.dumps(command(script, "print_config", "with", "tiny", name).config) == json.dumps(config)


@pytest.mark.parametrize(
    ("script", "key", "value", "message"),
    [
        ("edm", "resum", "a", "Did you mean 'resume'"),
        ("edm", "lr", 1, "Did you mean 'model.net_optimizer.lr'"),
        ("dmd2", "model.fake_score_optimizer.beta", 1, "Did you mean 'betas'"),
        ("dmd2", "model.net.diffusers.unet.sample_sise", 8, "Did you mean 'sample_size'"),
        ("consistency", "trainer.callbacks.ct_schedule.kimg_per_stag", 1, "Did you mean 'kimg_per_stage'"),
        ("edm", "trainer.callbacks.emaa", {"beta": 0.5}, "Did you mean 'ema'"),
        ("edm", "trainer.callbacks.emaa", None, "Did you mean 'ema'"),
        ("edm", "trainer.callbacks.mine.target", "milepost.EMACallback", "Did you mean '_target_'"),
        ("edm", "trainer.callbacks.mine._target_", "milepost.EMA", "Did you mean 'EMACallback'"),
        ("edm", "trainer.max_iter", 1.5, "valid integer"),
        ("edm", "trainer.max_iter", 10**30, "less than"),
        ("edm", "trainer", 3, "group of keys"),
        ("edm", "model.net.channel_mult", 2, "should be a list"),
        ("classify", "model.width", True, "not true or false"),
        ("edm", "trainer.callbacks.sample_quality.seed", True, "not true or false"),
        ("edm", "trainer.callbacks.sample_quality.num_samples", 1, "at least 2"),
        ("edm", "trainer.callbacks.ema.beta", 2, "less than or equal to 1"),
        ("edm", "trainer.batch_size_global", 17, "not a multiple"),
        ("dmd2", "teacher_config", 5, "the words after"),
        ("dmd2", "teacher_config", "tny", "Did you mean 'tiny'"),
        ("dmd2", "model.teacher", "nobody", "nobody"),
        ("edm", "trainer.warm_start", "nobody", "nobody"),
        ("edm", "fork", "nobody@3", "nobody"),
        ("edm", "name", "a@b", "cannot name a run"),
        # The rest show only once there is data or a model.
        ("dmd2", "dataloader_train.path", "nowhere", "does not exist"),
        ("dmd2", "model.net.num_classes", 3, "10 classes"),
        ("dmd2", "trainer.device", "gpu", "none of auto"),
        ("dmd2", "strategy.recompute", ["nope"], "matches no block"),
        ("consistency", "model.net_optimizer", {"type": "lars", "exclude": "nope"}, "matches no parameter"),
        ("classify", "trainer.ema_snapshot_iter", 5, "only power EMAs"),
        ("classify", "trainer.callbacks.grad_clip.model_key", "nett", "Did you mean 'net'"),
        ("classify", "trainer.callbacks.early_stopping.monitor", "val_loss", "'val/total_loss/dataloader_idx_1'"),
        ("consistency", "trainer.callbacks.stop", {**STOP, "monitor": "val/los"}, "Did you mean 'val/"),
    ],
)
def test_a_bad_setting_is_refused_with_its_key_and_file_and_leaves_no_run(capfd, tmp_path, script, key, value, message):
    (tmp_path / "my.yaml").write_text(yaml.safe_dump({key: value}))
    output = refusal(capfd, tmp_path, script, "my.yaml")
    assert all(text in output for text in (message, key, "my.yaml")), output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-l bogus", "--loglevel takes a number or a level's name, not 'bogus'"),
        ("-b soon", "--beat-interval takes a number"),
        ("-b inf", "--beat-interval inf"),
        ("-P high", "--priority takes a number"),
        ("-C all", "--capture takes one of no, sys, fd"),
        ("-t file/db", "--tiny_db"),
        ("-s bogus://me:hunter2@/db", "--sql"),
        ("-S nowhere", "--s3"),
        ("-F file", "--file_storage cannot use file as a folder"),
        ("-F . -i file", "--id 'file' must be a name for a new folder"),
        ("-q -F files", "--queue with --file_storage works only in the script's folder"),
        pytest.param(f"model.net.channel_mult=[1,{'9' * 5000}]", "integer that is too large", id="digits"),
    ],
)
def test_a_slip_in_sacreds_options_is_named(capfd, tmp_path, words, message):
    (tmp_path / "file").touch()
    output = refusal(capfd, tmp_path, "edm", *words.split())
    assert message in output and "hunter2" not in output and len(output) < 400


def test_enforce_clean_says_what_is_wrong_with_the_repository(tmp_path):
    ex = milepost.Experiment("own", milepost.Method)
    ex.base_dir = str(tmp_path)
    options = {"--enforce_clean": True, "--loglevel": "error"}
    with pytest.raises(milepost.UsageError, match="in a git repository"):
        ex.run("print_config", options=options)
    (tmp_path / "code.py").touch()
    for words in ("init", "add .", "-c user.name=a -c user.email=a@b.c commit -m first"):
        subprocess.run(["git", *words.split()], check=True, capture_output=True)
    ex.run("print_config", options=options)
    (tmp_path / "code.py").write_text("changed = True")
    with pytest.raises(milepost.UsageError, match="uncommitted changes"):
        ex.run("print_config", options=options)


@pytest.mark.parametrize("name", ["saved.txt", "nowhere/saved.json"])
def test_save_config_names_a_file_that_it_cannot_write(name):
    with pytest.raises(milepost.UsageError, match=name):
        importlib.import_module("milepost.experiments.edm").ex.run("save_config", {"config_filename": name})


def test_a_group_of_the_scripts_own_takes_only_its_keys_unless_it_is_empty():
    ex = milepost.Experiment("own", milepost.Method)
    ex.add_config(augment={"crop": {"size": 8}}, weights={})
    config = ex.run("print_config", {"augment.crop.size": 4, "weights.cat": 2}).config
    assert (config["augment"], config["weights"]) == ({"crop": {"size": 4}}, {"cat": 2})
    with pytest.raises(milepost.UsageError, match=r"'augment\.crop\.sise' .*Did you mean 'size'"):
        ex.run("print_config", {"augment.crop.sise": 4})


@pytest.mark.parametrize(
    ("files", "words", "notes"),
    [
        (["trainer.device: cpu", "trainer.device: gpu"], [], ["trainer.device is set in 1.yaml"]),
        (["trainer.device: gpu", "name: gpu"], [], ["trainer.device is set in 0.yaml"]),
        (
            ["model.net.img_resolution: 6"],
            ["model.net.channel_mult=[1,2,4]"],
            ["model.net.img_resolution is set in 0.yaml"],
        ),
        (["trainer.callbacks.sample_quality.seed: 1"], ["trainer.callbacks.sample_quality.num_samples=1"], []),
    ],
)
def test_a_refusal_names_the_file_of_its_own_keys_and_no_other(capfd, tmp_path, files, words, notes):
    for number, text in enumerate(files):
        (tmp_path / f"{number}.yaml").write_text(text)
    output = refusal(capfd, tmp_path, "edm", *(f"{number}.yaml" for number in range(len(files))), *words)
    assert [line.strip() for line in output.splitlines()[1:]] == notes


def test_a_file_is_not_blamed_for_a_value_that_the_command_line_replaced(capfd, tmp_path):
    (tmp_path / "my.yaml").write_text("trainer.device: cpu")
    output = refusal(capfd, tmp_path, "dmd2", "my.yaml", "trainer.device=gpu")
    assert "trainer.device='gpu'" in output and "my.yaml" not in output


def test_a_rehearsal_leaves_the_run_as_it_would_be_without(tmp_path):
    quick = ("with", "tiny", "trainer.max_iter=2")
    command("classify", *quick, "name=a")
    command("classify", *quick, "name=b", "trainer.callbacks.early_stopping.monitor=val/total_loss/dataloader_idx_1")
    runs = milepost.open(tmp_path / "runs")
    assert sorted(runs) == ["a", "b"]
    assert_same_run(runs["a"], runs["b"])


@pytest.mark.parametrize("name", ["saved.json", "saved.yaml"])
def test_save_config_writes_the_file_that_it_is_told_to(name):
    config = command("edm", "save_config", "with", "tiny", "seed=3", f"config_filename={name}").config
    assert command("edm", "print_config", "with", name).config == config
