"""What earlier releases stored still opens, whole, and trains on."""

import json
import shutil
from pathlib import Path

import pytest
from pymongo import MongoClient

import milepost
from milepost.cli import main
from tests.release.record import CONTINUED, described, load_database, own_loop, state_digest

EDM = "experiments/edm.py"


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def expected(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.fixture
def mirrored(expected, tmp_path, mongo_url):
    load_database(tmp_path / "mongodb.json", mongo_url)
    return milepost.open(mongo_url)


def assert_continued(run, expected):
    # Another processor rounds differently, but a generator or a moment that was lost would move the loss far more.
    assert run.curve("loss/total_loss").values.tolist() == pytest.approx(expected["continued"], rel=1e-4)
    assert len(run.attempts) == len(expected["run"]["attempts"]) + 1


def test_folders_and_the_exported_file_read_as_they_did(expected, tmp_path):
    runs = milepost.open(tmp_path / "runs")
    assert {name: described(run) for name, run in runs.items()} == {name: one["run"] for name, one in expected.items()}
    assert {name: state_digest(run) for name, run in runs.items()} == {
        name: one["state"] for name, one in expected.items()
    }
    exported = milepost.open(tmp_path / "b.h5")
    assert (described(exported)["curves"], state_digest(exported)) == (
        expected["b"]["run"]["curves"],
        expected["b"]["state"],
    )
    for words in (["verify"], ["ema", "a", "--sigma-rel", "0.1", "--out", str(tmp_path / "ema.h5")]):
        with pytest.raises(SystemExit) as stop:
            main([*words, "--root", str(tmp_path / "runs")])
        assert stop.value.code == 0


def test_mongodb_documents_read_as_they_did(expected, mirrored):
    assert {name: described(run) for name, run in mirrored.items()} == {
        name: one["run"] for name, one in expected.items()
    }


def test_a_changed_digit_in_a_mongodb_record_is_noticed(mirrored, mongo_url):
    with MongoClient(mongo_url) as client:
        changed = {"$replaceOne": {"input": "$json", "find": '"max_iter": 8', "replacement": '"max_iter": 9'}}
        client.get_default_database()["milepost.records"].update_many({}, [{"$set": {"json": changed}}])
    with pytest.raises(milepost.MilepostError, match="checksum"):
        mirrored["a"].config  # noqa: B018


def test_a_resumed_run_and_its_fork_train_on_into_the_same_documents(expected, mirrored, launch, tmp_path, mongo_url):
    for name in ("a", "b"):
        launch(EDM, "with", f"resume={name}", f"trainer.max_iter={CONTINUED[name]}", "-m", mongo_url).expect()
        assert_continued(milepost.open(tmp_path / "runs")[name], expected[name])
        assert_continued(mirrored[name], expected[name])
    assert sorted(mirrored) == sorted(expected)


def test_a_sharded_run_and_a_loop_train_on(expected, launch_ranks, tmp_path):
    launch_ranks(2, EDM, "with", "resume=sharded", f"trainer.max_iter={CONTINUED['sharded']}").expect()
    own_loop(tmp_path / "runs", 6)
    for name in ("sharded", "loop"):
        assert_continued(milepost.open(tmp_path / "runs")[name], expected[name])
