"""`attach` on a real `lightning.Trainer`. What it must equal is the same script without Milepost."""

import json
import re

import pytest

import milepost
from milepost.analysis.diffs.checkpoint_diff import diff_checkpoints
from tests.support.compare import curves, differing

SCRIPT = "tests/support/lightning_training.py"


def printed(process, what="summary"):
    return json.loads(re.findall(rf"^{what} (.*)", process.expect().output, re.MULTILINE)[-1])


def verdicts(run):
    return [attempt.verdict for attempt in run.attempts[1:]]


def assert_same(run, unbroken):
    """By `milepost diff`, since the notes on a checkpoint's place have paths and clock readings."""
    assert curves(unbroken)
    assert differing(curves(run), curves(unbroken)) == []
    state = diff_checkpoints(run.checkpoints[-1].path, unbroken.checkpoints[-1].path)["state"]
    assert [one for kind in ("tensors", "layouts", "plain", "only_a", "only_b") for one in state[kind]] == []
    assert state["step_a"] == state["step_b"]


@pytest.fixture
def train(launch):
    return lambda name, words="", at="0", **env: launch(SCRIPT, name, *words.split(), env={"AT": at, **env})


@pytest.fixture
def runs(tmp_path):
    return lambda: milepost.open(tmp_path / "runs")


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    "words",
    [
        "plateau rates scaler two_val accumulate_grad_batches=2 val_check_interval=3 max_time='00:01:00:00'",
        "stateful several swa max_epochs=2 logger=False",
        soak(""),
        soak("old_name bar csv saving"),
        soak("one_cycle generator precision='bf16-mixed' gradient_clip_val=0.5"),
        soak("accumulating val_check_interval=0.5 num_sanity_val_steps=0"),
        soak("plateau val_check_interval=4 check_val_every_n_epoch=None"),
        soak("check_val_every_n_epoch=2 num_sanity_val_steps=0"),
        soak("val_check_interval='00:00:00:00'"),
        soak("stopping max_epochs=9"),
        soak("stopping val_check_interval=3 min_steps=19"),
        soak("swa max_epochs=2"),
        soak("swa"),
        soak("ema"),
        soak("finetuning rates"),
        soak("manual"),
        soak("max_epochs=-1 max_steps=19"),
        soak("limit_train_batches=5 max_epochs=4 generator"),
        soak("overfit_batches=5 max_epochs=4"),
        soak("workers"),
        soak("workers one_cycle generator"),
        soak("persistent two_val"),
        soak("persistent limit_train_batches=5 max_epochs=4"),
        soak("reload_dataloaders_every_n_epochs=1"),
        soak("reload_dataloaders_every_n_epochs=2 max_epochs=4 persistent"),
        soak("reload_dataloaders_every_n_epochs=1 stream"),
        soak("stream accumulate_grad_batches=2"),
        soak("stream limit_train_batches=6 max_epochs=4"),
        soak("stream workers"),
        soak("stream persistent"),
        soak("stateful"),
        soak("stateful torchdata saving"),
        soak("torchdata saving"),
        soak("torchdata saving saves_loader"),
        soak("several"),
        soak("several persistent"),
        soak("several stream"),
        soak("several mode='max_size'"),
        soak("several mode='min_size' max_epochs=7"),
        soak("tuned"),
    ],
)
def test_a_run_that_is_killed_in_and_between_epochs_ends_as_the_plain_script(train, runs, words):
    plain = train("plain", words)
    whole = train("whole", words)
    for at in ("2 SIGKILL", "7 SIGTERM", "10 SIGTERM", "16 SIGKILL", "19 SIGKILL"):
        train("cut", words, at).expect(143 if "TERM" in at else -9)
    assert printed(train("cut", words)) == printed(whole) == printed(plain)
    assert printed(whole, "rows") == printed(plain, "rows")
    assert_same(runs()["cut"], runs()["whole"])
    assert set(verdicts(runs()["cut"])) <= {"verified", "unchecked"}
    assert verdicts(runs()["cut"]).count("verified") >= 3
