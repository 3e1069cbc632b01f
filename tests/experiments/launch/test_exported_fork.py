import shutil
import sys

import pytest

import milepost
from milepost.core.checkpoint.export import export_checkpoint
from tests.support.compare import assert_same_run
from tests.support.toys import Regression, regression_data

SCRIPT = "experiments/dmd2.py"


def test_an_exported_file_forks_as_its_run_does_with_no_teacher_at_hand(runs, launch, tmp_path):
    middle, last = runs["dmd2"].checkpoints[1], runs["dmd2"].step
    export_checkpoint(middle.path, tmp_path / "x.h5")
    rest, longer = ("name=b", "model.net_optimizer.lr=1e-4"), f"trainer.max_iter={last + 5}"
    launch(SCRIPT, "with", f"fork=dmd2@{middle.step}", *rest, longer).expect()
    shutil.move(tmp_path / "runs", tmp_path / "first_machine")

    launch(SCRIPT, "with", "fork=x.h5", *rest).expect()
    (tmp_path / "x.h5").unlink()
    launch(SCRIPT, "with", "fork=x.h5", *rest, longer).expect()

    assert list(runs) == ["b"] and len(runs["b"].attempts) == 3
    assert_same_run(runs["b"], milepost.open(tmp_path / "first_machine")["b"])

    # Not even without checkpoints does it act on the export's `teacher_config`, which can name code.
    shutil.rmtree(tmp_path / "runs/b/checkpoints")
    assert "no good checkpoint" in launch(SCRIPT, "with", "resume=b").expect(1).output
    assert list(runs) == ["b"]


PROBE = """
import milepost, torch

class Probe(milepost.Callback):
    steers = False

class Adam(torch.optim.Adam): ...
"""
PROBE_KEY = "trainer.callbacks.probe._target_"


def train(*words, callbacks=None):
    ex = milepost.Experiment("own", Regression, callbacks)
    ex.add_config(trainer={"max_iter": 4, "save_ckpt_iter": 2}, hydra={})

    @ex.main
    def main():
        ex.train(regression_data(64))

    return ex.run_commandline(["script", "--debug", "with", *words])


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Makes x.h5, of a run that was launched with some words. The module `theirs` can be imported, but is not."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "theirs.py").write_text(PROBE)

    def export(*words):
        train("name=a", *words)
        export_checkpoint(milepost.open("runs")["a"].checkpoints[-1].path, tmp_path / "x.h5")
        sys.modules.pop("theirs", None)

    yield export
    sys.modules.pop("theirs", None)


def assert_refused(naming, *words):
    before = list(milepost.open("runs"))
    with pytest.raises(milepost.UsageError, match="name it yourself") as refusal:
        train(*words)
    assert naming in str(refusal.value)
    assert "theirs" not in sys.modules and list(milepost.open("runs")) == before


@pytest.mark.parametrize(
    ("word", "naming"),
    [
        (f"{PROBE_KEY}=theirs:Probe", f"{PROBE_KEY}='theirs:Probe'"),
        (f"{PROBE_KEY}=milepost.observers.gpu_stats.PeriodicCallback", "gpu_stats.PeriodicCallback"),
        (f"{PROBE_KEY}=milepost.observers.param_count.Callback", "param_count.Callback"),
        ("hydra.steps=[{a: {_target_: os.getcwd}}]", "hydra.steps.0.a._target_='os.getcwd'"),
        ("model.net_optimizer._target_=theirs.Adam", "model.net_optimizer._target_='theirs.Adam'"),
        ("hydra._target_=milepost.start", "'milepost.start'"),
        ("hydra.log_dir=S3://theirs/curves", "hydra.log_dir='S3://theirs/curves'"),
    ],
)
def test_a_fork_refuses_code_that_only_the_export_names(exported, word, naming):
    exported(word)
    assert_refused(naming, "fork=x.h5", "name=b")


def test_code_that_is_built_in_or_that_the_user_names_is_built_and_stays_allowed(exported, tmp_path):
    ours = "trainer.callbacks.ours._target_=milepost.observers.layer_probe.LayerNormsProbe"
    exported(f"{PROBE_KEY}=theirs.Probe", ours)
    (tmp_path / "my.yaml").write_text(f"{PROBE_KEY}: theirs.Probe")
    train("fork=x.h5", "name=by_command", f"{PROBE_KEY}=theirs:Probe")
    train("fork=x.h5", "name=by_script", callbacks={"probe": {"_target_": "theirs.Probe"}})
    train("fork=x.h5", "name=b", "my.yaml")
    train("fork=x.h5", "name=b", "trainer.max_iter=5")
    train("resume=b", "trainer.max_iter=6")
    train("fork=b@4", "name=c")
    train("fork=a", "name=of_own_folder")
    runs = milepost.open("runs")
    assert runs["b"].step == 6 and len(runs) == 6
    assert all({"probe", "ours"} <= run.config["trainer"]["callbacks"].keys() for run in runs.values())


def test_the_attempts_that_a_fork_copied_from_an_export_stay_untrusted(exported):
    exported(f"{PROBE_KEY}=theirs.Probe")
    without = "trainer.callbacks.probe=None"
    train("fork=x.h5", "name=b", without, "trainer.max_iter=5")
    train("resume=b", "trainer.max_iter=6")
    train("fork=b@4", "name=c", without)
    train("fork=b@6", "name=d")
    for words in (
        "fork=b@4 name=e",
        "fork=c@4 name=e",
        "fork=d@3 name=e",
        "replay=b@1..4",
        f"fork=b@3 name=e {without}",
    ):
        if words.endswith(without):  # Step 3 would be re-executed under the export's config, were there a way to it.
            shutil.copy(milepost.open("runs")["a"].checkpoints[1].path, "runs/b/checkpoints")
        assert_refused("theirs.Probe", *words.split())
