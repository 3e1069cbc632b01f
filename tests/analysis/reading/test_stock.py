"""Runs written by Sacred's own observers."""

import collections
import dataclasses
import datetime
import decimal
import http
import json
import math
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacred
import torch
from pymongo import MongoClient
from sacred.observers import FileStorageObserver, MongoObserver
from sacred.serializer import flatten
from sacred.utils import TimeoutInterrupt

import milepost
from milepost.analysis.reading.stock.values import Decoder
from milepost.cli import main
from milepost.core.errors import DamageError
from milepost.observers.outlets.mongo.schema import create_indexes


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


@dataclasses.dataclass
class Box:
    sides: tuple


def record(shelf, main, **config):
    experiment = sacred.Experiment("old", save_git_info=False, interactive=True)
    experiment.add_config({"lr": 1, **config})
    if shelf.url:
        experiment.observers.append(MongoObserver(client=shelf.db.client, db_name=shelf.db.name))
    else:
        experiment.observers.append(FileStorageObserver(shelf.location, copy_sources=False))
    experiment.main(main)
    experiment.run(options={"--capture": "no"})
    return list(milepost.open(shelf.location).values())[-1]


def test_what_jsonpickle_wrote_is_read_as_its_values(shelf):
    grid = np.arange(20, dtype=">f4").reshape(4, 5)
    arrays = [grid[:2, :2], grid.copy().T, np.asfortranarray(grid), np.array(2.5), np.array([1, "a"] * 9, object)]
    table = torch.arange(6).reshape(2, 3)
    tensors = [table.T, table[1, 1:], torch.nn.Parameter(torch.ones(1)), torch.tensor(1.5).bfloat16(), table > 2]
    pairs = [
        *((one, one.tolist()) for one in (*arrays, np.arange(40.0)[::-2], *tensors)),
        ({1: "a", (1, 2): "b", None: {3}}, {"1": "a", "(1, 2)": "b", "None": [3]}),
        (collections.OrderedDict(a=collections.deque([1])), {"a": [1]}),
        (collections.defaultdict(list, a=frozenset([np.bool_(True)])), {"a": [True]}),
        ((Path("a/b"), torch.Size([2]), torch.device("cpu"), float), ["a/b", [2], "cpu", "builtins.float"]),
        (
            [datetime.date(2020, 1, 2), decimal.Decimal("1.5"), http.HTTPMethod.GET],
            ["2020-01-02", 1.5, "http.HTTPMethod('GET')"],
        ),
        (Box((1, 2)), {"py/object": f"{__name__}.Box", "sides": [1, 2]}),
        (pd.DataFrame({"fd": [0.5]}, index=[7]), {"fd": {"7": 0.5}}),
    ]

    def main(_run):
        _run.info["values"] = [written for written, _ in pairs]
        return {"score": torch.tensor(0.25), "api_key": "hunter2"}

    folder = Path("data")
    run = record(shelf, main, z=folder, sizes=[1, 2], same=(sizes := [3]), again=sizes, a={"path": folder})
    assert run.attempts[0].info["values"] == [expected for _, expected in pairs]
    assert run.result == {"score": 0.25, "api_key": "***"}
    assert [run.config[key] for key in ("z", "a", "same", "again")] == ["data", {"path": "data"}, [3], [3]]


def test_a_value_that_is_there_twice_is_followed_but_never_guessed(shelf):
    def main(_run):
        best = [1, 2]
        _run.info.update(z=best, m=[3], a=best)
        view = np.arange(6).reshape(2, 3)
        return [view, best, [4], best, view]

    run = record(shelf, main)
    assert run.attempts[0].info["a"] == ([1, 2] if shelf.url else {"py/id": 1})
    if shelf.url:
        assert run.result[3:] == [[1, 2], [[0, 1, 2], [3, 4, 5]]]


@pytest.mark.parametrize("heartbeats", [(), (1, 3, 4)])
def test_tensors_and_arrays_in_metrics_are_their_numbers(tmp_path, heartbeats):
    def main(_run):
        best = torch.tensor(0.5, requires_grad=True) * 1
        values = [best, best, np.array([2.0]), torch.tensor([[3]]), torch.ones(2), "text", 10**400]
        for step, value in enumerate(values):
            _run.log_scalar("z", value, torch.tensor(step * 2))
            _run.log_scalar("a", torch.tensor(7.0) if step else best)
            if step in heartbeats:  # Each one encodes again what the ones before have written.
                _run._emit_heartbeat()

    run = record(Shelf(tmp_path), main)
    np.testing.assert_equal(run.curve("z").values, [0.5, 0.5, 2, 3, math.nan, math.nan, math.nan])
    assert (run.curve("z").steps.tolist(), run.step) == ([0, 2, 4, 6, 8, 10, 12], 12)
    assert run.curve("a").values.tolist() == [0.5] + [7] * 6


def test_a_few_bytes_that_stand_for_too_much_or_reach_outside_stay_as_they_are():
    tensor = flatten(torch.ones(1))
    for shape, strides in (([10**9], [0]), ([2], [1]), ([5], [2**61])):
        tensor["py/reduce"][1]["py/tuple"][2:4] = {"py/tuple": shape}, {"py/tuple": strides}
        assert "py/reduce" in Decoder({}).plain(tensor)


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
