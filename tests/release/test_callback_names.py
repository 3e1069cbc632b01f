"""Runs in which Milepost 0.1.0 named the built-in callbacks by modules that have since moved."""

import json
import shutil
from pathlib import Path

import pytest
from bson import json_util
from pymongo import MongoClient

import milepost
from milepost.cli import main
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from tests.release.record_callbacks import CALLBACKS, CONTINUED, NO_TELEMETRY, carried, loop

SCRIPT = "tests/release/record_callbacks.py"
RECORDED = Path(__file__).parent / "callbacks-by-module"
EXPECTED = json.loads((RECORDED / "expected.json").read_text())
NAMES = {name: f"milepost.{entry['_target_'].__name__}" for name, entry in CALLBACKS.items()}
LONGER = f"trainer.max_iter={CONTINUED}"
PROBE = """
import milepost
class Steps(milepost.Callback):
    steers = False
    def on_training_step_begin(self, model, iteration=0):
        self.log("probe/step", iteration)
"""


@pytest.fixture(autouse=True)
def _copy(tmp_path, monkeypatch):
    shutil.copytree(RECORDED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def targets(config):
    return {name: entry["_target_"] for name, entry in config["trainer"]["callbacks"].items()}


def assert_trained_on_as_in_the_release(name, original):
    found = carried(milepost.open("runs")[name])
    for key, expected in EXPECTED[original].items():
        assert found[key] == pytest.approx(expected, rel=1e-4), key  # Another processor rounds differently.


def succeeds(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(words))
    return stop.value.code == 0


def test_every_stored_config_reads_with_the_public_names():
    assert "milepost.core.callbacks.ema.EMACallback" in Path("runs/trainer/attempts/0001/attempt.json").read_text()
    run = milepost.open("runs")["trainer"]
    assert targets(run.config) == targets(read_meta(run.checkpoints[-1].path)["config"]) == NAMES
    assert targets(milepost.open("experiment.h5").config).items() < NAMES.items()


def test_a_trainer_resumes_with_its_callbacks_state_and_says_that_milepost_changed(launch):
    launch(SCRIPT, "trainer", "trainer", CONTINUED, env=NO_TELEMETRY).expect()
    assert_trained_on_as_in_the_release("trainer", "trainer")
    [reason] = [reason for reason in milepost.open("runs")["trainer"].attempts[-1].inexact if "code" in reason]
    assert reason.startswith("the code changed in Milepost itself") and "milepost/" not in reason
    assert targets(json.loads(Path("runs/trainer/attempts/0002/attempt.json").read_text())["config"]) == NAMES


def test_a_loop_resumes_with_a_class_and_an_object_under_keys_of_its_own():
    loop("loop", CONTINUED)
    assert milepost.open("runs")["loop"].step == CONTINUED


@pytest.mark.parametrize(
    ("name", "words"), [("experiment", []), ("fork", ["fork=experiment@4"]), ("fork", ["fork=experiment.h5"])]
)
def test_an_experiment_resumes_and_forks_with_its_callbacks_state(launch, name, words):
    launch(SCRIPT, "with", *words, f"name={name}", LONGER).expect()
    assert_trained_on_as_in_the_release(name, "experiment")


def test_an_experiment_replays_and_exports(launch):
    """A replay demands the same bits, so it starts from the release's checkpoint but checks this processor's steps."""
    Path("probe.py").write_text(PROBE)
    launch(SCRIPT, "with", "resume=experiment", LONGER, "trainer.keep_last=2").expect()
    replay = launch(SCRIPT, "with", "replay=experiment@5..6", "trainer.callbacks.probe._target_=probe.Steps")
    replay.expect()
    assert "re-executing steps 5 to 6" in replay.output
    assert milepost.open("runs")["experiment"].curve("probe/step").values.tolist() == [5, 6]
    assert succeeds("export", "experiment", "again.h5") and succeeds("verify", "again.h5")
    assert b"milepost.core.callbacks.ema.EMACallback" not in Path("again.h5").read_bytes()


def test_mongodb_and_the_folders_still_hold_the_same_records(mongo_url):
    with MongoClient(mongo_url) as client:
        for name, documents in json_util.loads(Path("mongodb.json").read_text()).items():
            if documents:
                client.get_default_database()[name].insert_many(documents)
    records = {path: path.read_bytes() for path in Path("runs").glob("*/attempts/*/attempt.json")}
    assert targets(milepost.open(mongo_url)["trainer"].config) == NAMES
    # Records of format 1 have no checksum, so both commands compare them with the mirror's.
    assert succeeds("sync", mongo_url) and succeeds("verify", "--repair")
    assert {path: path.read_bytes() for path in records} == records
