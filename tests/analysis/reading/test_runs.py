import pytest

import milepost
from milepost.analysis.reading.runs import open as open_runs
from milepost.core.errors import NotFoundError, UsageError


def test_runs_made_after_opening_are_seen(tmp_path, logged):
    runs = open_runs(tmp_path)
    (tmp_path / "no run").mkdir()
    assert len(runs) == 0
    logged("a", {"x": [1]})
    assert {name: run.step for name, run in runs.items()} == {"a": 1}


def test_unknown_run_gets_the_nearest_names(tmp_path, logged):
    logged("baseline", {"x": [1]})
    with pytest.raises(NotFoundError, match="Did you mean 'baseline'"):
        open_runs(tmp_path)["basline"]


def test_paths_are_no_keys(tmp_path, logged):
    logged("a", {"x": [1]})
    assert not any(key in open_runs(tmp_path) for key in ("./a", "a/", str(tmp_path / "a"), "", 1))


def test_a_runs_folder_holds_that_run_alone(tmp_path, logged):
    logged("a", {"x": [7]})
    logged("b", {"x": [8]})
    runs = open_runs(tmp_path / "a")
    assert (list(runs), "b" in runs, runs["a"].curve("x").values[0]) == (["a"], False, 7)


def test_the_environment_gives_the_default_root(tmp_path, logged, monkeypatch):
    logged("a", {"x": [1]})
    monkeypatch.setenv("MILEPOST_ROOT", str(tmp_path))
    assert list(open_runs()) == ["a"]


def test_roots_that_hold_no_runs_are_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotFoundError, match=r"no folder .*missing"):
        open_runs(tmp_path / "missing")
    with pytest.raises(UsageError, match="is a file"):
        open_runs(tmp_path / "file")
    with pytest.raises(UsageError, match=r"from other://\*\*\*@place: give a folder"):
        open_runs("other://me:hunter2@place")


def test_mirrored_runs_that_share_a_name_are_told_apart_by_id(tmp_path, mongo_url):
    runs = open_runs(mongo_url)
    for value, name in enumerate(["same", "same", "other"], 1):
        with milepost.start(name, root=tmp_path / str(value), mongo=mongo_url) as writer:
            for _ in writer.steps(1):
                writer.log({"x": value})
    values = {key: run.curve("x").values[0] for key, run in runs.items()}
    assert values == {"same#1": 1, "same#2": 2, "other": 3}
    assert [runs[key].curve("x").values[0] for key in ("same#1", 2, "3", "other")] == [1, 2, 3, 3]
    with pytest.raises(NotFoundError, match="Choose one of 'same#1', 'same#2'"):
        runs["same"]
