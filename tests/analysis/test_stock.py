"""Runs written by Sacred's own observers."""

import json
import math
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
import sacred
from pymongo import MongoClient
from sacred.observers import FileStorageObserver, MongoObserver
from sacred.utils import TimeoutInterrupt

import milepost
from milepost.cli import main
from milepost.core.errors import DamageError
from milepost.observers.mongo.schema import create_indexes


class Shelf:
    """A root or a database that stock runs and ours share."""

    def __init__(self, folder, url=None):
        self.folder, self.url, self.location = folder, url, url or str(folder / "runs")
        self.db = MongoClient(url).get_default_database() if url else None

    def stock(self, error=None, **options):
        experiment = sacred.Experiment("old", save_git_info=False, interactive=True)
        experiment.add_config({"lr": 0.5, "shape": (2, 3), "data": "s3://me:hunter2@bucket/a"})
        if self.url:
            experiment.observers.append(MongoObserver(client=self.db.client, db_name=self.db.name))
        else:
            experiment.observers.append(FileStorageObserver(self.location, copy_sources=False))

        @experiment.main
        def train(_run):
            for step, value in ((3, np.float32(0.25)), (1, 2), (np.int64(2), math.nan)):
                _run.log_scalar("loss", value, step)
            (self.folder / "note").write_bytes(b"hello")
            _run.add_artifact(self.folder / "note", "note.txt")
            if error:
                raise error
            return np.float32(0.75)

        with suppress(TimeoutInterrupt, RuntimeError):
            experiment.run(options={"--capture": "no", **options})

    def ours(self, name):
        if self.url:  # Beside busy tests, this alone can use up the mirror's wait at exit.
            create_indexes(self.db)
        with milepost.start(name, root=self.folder / "runs", mongo=self.url) as run:
            for step in run.steps(2):
                run.log({"loss": step})


@pytest.fixture(params=["folder", "mongo"])
def shelf(request, tmp_path):
    shelf = Shelf(tmp_path, request.getfixturevalue("mongo_url") if request.param == "mongo" else None)
    yield shelf
    if shelf.url:
        shelf.db.client.close()


def cli(capsys, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    assert stop.value.code == 0, capsys.readouterr()
    return capsys.readouterr().out


def test_stock_runs_are_read_beside_ours(shelf, tmp_path, capsys):
    shelf.stock()
    shelf.ours("a")
    shelf.stock()
    runs = milepost.open(shelf.location)
    assert list(runs) == (["old#1", "a", "old#3"] if shelf.url else ["1", "2", "a"])
    run = runs[1]
    assert (run.experiment, run.status, run.result, run.step, run.checkpoints) == ("old", "COMPLETED", 0.75, 3, [])
    assert (run.config["lr"], run.config["shape"], run.config["data"]) == (0.5, [2, 3], "s3://***@bucket/a")
    assert dict(run.artifacts) == {"note.txt": b"hello"}
    curve = run.curve("loss")
    np.testing.assert_equal([curve.steps, curve.values], [[1, 2, 3], [2, math.nan, 0.25]])
    assert (abs(curve.times - time.time()) < 600).all()
    assert runs["a"].curve("loss").values.tolist() == [1, 2]

    assert cli(capsys, "ls", "--root", shelf.location).count("COMPLETED") == 3
    assert "note.txt" in cli(capsys, "show", run.name, "--root", shelf.location)
    cli(capsys, "plot", run.name, "a", "--root", shelf.location, "-m", "loss", "-o", tmp_path / "loss.png")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_each_way_of_ending_has_a_status(shelf, capsys):
    shelf.stock(TimeoutInterrupt())
    shelf.stock(RuntimeError("broke"))
    shelf.stock(**{"--queue": True})
    timeout, failed, queued = milepost.open(shelf.location).values()
    assert (timeout.status, timeout.attempts[0].meta["status"]) == ("INTERRUPTED", "TIMEOUT")
    assert (failed.status, "broke" in failed.attempts[0].fail_trace[-1]) == ("FAILED", True)
    assert (queued.status, queued.step, queued.metrics) == ("QUEUED", 0, [])
    assert "QUEUED" in cli(capsys, "ls", "--root", shelf.location)
    assert "QUEUED" in cli(capsys, "show", queued.name, "--root", shelf.location)


def test_single_folder_is_read_as_data_and_only_from_inside(tmp_path):
    Shelf(tmp_path).stock()
    folder = tmp_path / "runs" / "1"
    called = {"py/reduce": [{"py/function": "os.mkdir"}, {"py/tuple": [str(tmp_path / "called")]}]}
    (folder / "config.json").write_text(json.dumps({"a": called, "b": {"py/object": "this.Thing"}}))
    changes = {"artifacts": ["../../note"], "status": "RUNNING", "heartbeat": "2020-01-01T00:00:00"}
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | changes))
    [run] = milepost.open(folder).values()
    assert (run.status, run.config["b"]) == ("DEAD", {"py/object": "this.Thing"})
    assert "this" not in sys.modules and not (tmp_path / "called").exists()
    with pytest.raises(DamageError, match="not in its folder"):
        run.artifacts["../../note"]


def test_malformed_documents_hide_no_other_run(tmp_path, mongo_url, capsys):
    shelf = Shelf(tmp_path, mongo_url)
    shelf.ours("a")
    shelf.stock()
    broken = [{"milepost": {"uid": "x", "format": 1, "manifest": "{"}}, {"milepost": {"format": 9}}, {"experiment": 3}]
    with shelf.db.client:
        shelf.db.runs.insert_many(broken)
    rows = json.loads(cli(capsys, "ls", "--json", "--root", mongo_url))
    assert sorted(row["status"] for row in rows) == ["COMPLETED"] * 2 + ["UNREADABLE"] * 3


def test_sync_passes_over_stock_folders(tmp_path, mongo_url, capsys):
    shelf = Shelf(tmp_path)
    shelf.stock()
    shelf.ours("a")
    assert "1 of 1 runs" in cli(capsys, "sync", mongo_url, "--root", shelf.location)
    assert list(milepost.open(mongo_url)) == ["a"]


def test_upkeep_passes_over_stock_folders_and_show_takes_their_path(tmp_path, capsys):
    shelf = Shelf(tmp_path)
    shelf.stock()
    shelf.ours("a")
    for words in (["verify"], ["gc"], ["show", str(tmp_path / "runs" / "1")]):
        with pytest.raises(SystemExit) as stop:
            main([*words, "--root", shelf.location])
        assert stop.value.code == 0
    assert "0.75" in capsys.readouterr().out
