"""The labels, media, verdicts, incidents, replays and sweeps that earlier releases stored still open, whole."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import milepost
from milepost.cli import main
from milepost.core.store.sweeps import SweepFolder
from tests.release.record import load_database, state_digest
from tests.release.record_tracking import LAST, RATE, RECORDED, described_in_full
from tests.release.tracked_loop import train


@pytest.fixture(params=RECORDED, ids=lambda path: path.parent.name)
def expected(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def test_the_folders_read_as_they_did_and_the_killed_run_trains_on(expected):
    runs = milepost.open("runs")
    found = {name: {"run": described_in_full(run), "state": state_digest(run)} for name, run in runs.items()}
    assert found == expected["runs"]
    assert dataclasses.asdict(SweepFolder(Path("runs"), "s").read()) == expected["sweep"]
    with pytest.raises(SystemExit, match="0"):
        main(["verify"])
    train(LAST, RATE)
    assert runs["tracked"].curve("loss/total_loss").values.tolist() == pytest.approx(expected["continued"], rel=1e-4)


def test_mongodb_documents_read_as_they_did(expected, mongo_url):
    load_database(Path("mongodb.json"), mongo_url)
    found = {name: described_in_full(run) for name, run in milepost.open(mongo_url).items()}
    assert found == {name: one["run"] for name, one in expected["runs"].items()}
