"""Selecting runs, and tables over them."""

import math

import pytest

import milepost
from milepost.core.errors import DamageWarning, NotFoundError, UsageError


@pytest.fixture
def runs(logged, tmp_path):
    logged("s1", {"loss": [3, 1, 2]}, config={"opt": {"lr": 1e-4}, "ema": True, "tags": ["x", "y"], "batch_size": 2})
    logged("s2", {"loss": [5, math.nan]}, config={"opt": {"lr": 0.5}, "ema": 1, "tags": ["x"], "batch_size": 2})
    logged("other", {"score": [7]}, config={"opt": {"lr": 0.5}, "dims": [1, 2], "batch_size": 2})
    return milepost.open(tmp_path)


def test_runs_are_selected_by_name_tag_status_and_config(runs):
    for criteria, expected in [
        ({"name": "s*"}, ["s1", "s2"]),
        ({"name": ["s2", "other"]}, ["other", "s2"]),
        ({"tag": ["x", "y"]}, ["s1"]),
        ({"status": ["completed", "dead"], "tag": "x"}, ["s1", "s2"]),
        ({"status": "FAILED"}, []),
        ({"config": {"opt.lr": 0.5}}, ["other", "s2"]),
        ({"config": {"opt": {"lr": "1e-4"}}}, ["s1"]),
        ({"config": {"ema": True}}, ["s1"]),
        ({"config": {"dims": (1, 2)}}, ["other"]),
    ]:
        assert list(runs.select(**criteria)) == expected, criteria
    chained = runs.select("s*").select(config={"opt.lr": 0.5})
    assert list(chained) == ["s2"] and "s2" in chained and "s1" not in chained


def test_a_selection_follows_the_runs(runs, tmp_path):
    running = runs.select(status="running")
    with milepost.start("live", root=tmp_path):
        assert list(running) == ["live"]
    assert not running


def test_slips_of_the_pen_get_the_nearest_names(runs):
    for call, hint in [
        (lambda: runs.select("othr"), "'other'"),
        (lambda: runs.select(config={"lr": 0.5}), "'opt.lr'"),
        (lambda: runs.select(status="complete"), "'COMPLETED'"),
        (lambda: runs.table("los:min"), "'loss'"),
        (lambda: runs.frame("scor"), "'score'"),
        (lambda: runs.band("los"), "'loss'"),
    ]:
        with pytest.raises(UsageError, match=f"Did you mean {hint}"):
            call()


def test_the_table_shows_the_config_keys_that_differ(runs):
    table = runs.table()
    assert table["step"].to_dict() == {"s1": 3, "s2": 2, "other": 1}
    assert table.loc["s1", "opt.lr"] == 1e-4 and "batch_size" not in table
    assert table.loc["s1", "created"].timestamp() == pytest.approx(runs["s1"]._source.manifest().created, abs=1e-3)


def test_the_table_has_statistics_of_metrics_and_sorts_blanks_last(runs):
    table = runs.table(["loss", "loss:min", "loss:max"], sort="-loss:min")
    assert list(table.index) == ["s2", "s1", "other"]
    assert table.fillna(-1).to_numpy().tolist() == [[-1, 5, 5], [2, 1, 3], [-1, -1, -1]]


def test_the_tidy_frame_has_a_row_per_point(runs):
    frame = runs.select(["s1", "other"]).frame(x="images")
    assert list(frame) == ["run", "metric", "step", "value", "time", "images"]
    assert frame.drop(columns="time").to_numpy().tolist() == [
        ["other", "score", 1, 7, 2],
        ["s1", "loss", 1, 3, 2],
        ["s1", "loss", 2, 1, 4],
        ["s1", "loss", 3, 2, 6],
    ]
    assert frame["time"][1:].tolist() == runs["s1"].curve("loss").times.tolist()


def test_an_empty_selection_gives_empty_tables(runs):
    nothing = runs.select(tag="none")
    assert nothing.table().empty and nothing.table("loss").empty and nothing.frame("loss").empty


def test_a_band_is_of_the_runs_that_have_the_metric(runs):
    found = runs.band("loss", "images")
    assert (found.x.tolist(), found.mean.tolist(), found.count.tolist()) == ([2, 4, 6], [4, 1, 2], [2, 1, 1])
    with pytest.raises(UsageError, match="matches loss, score"):
        runs.band("*")


@pytest.mark.parametrize("file", ["run.json", "attempts/0001/attempt.json"])
def test_a_damaged_run_is_named_and_hides_no_other(runs, tmp_path, file):
    (tmp_path / "s2" / file).write_text("{")
    with pytest.warns(DamageWarning, match="cannot read run 's2'"):
        assert list(runs.select(tag="x")) == ["s1"]
    with pytest.warns(DamageWarning, match="cannot read run 's2'"):
        table = runs.table(["status", "loss"])
    assert (table.loc["s2", "status"], table.loc["s1", "loss"]) == ("UNREADABLE", 2)
    assert list(runs.select(status="unreadable")) == ["s2"]


def test_a_frame_passes_over_a_damaged_run(runs, tmp_path):
    (tmp_path / "s2/attempts/0001/attempt.json").write_text("{")
    with pytest.warns(DamageWarning, match="cannot read run 's2'"):
        assert runs.frame("loss")["value"].tolist() == [3, 1, 2]
    with pytest.raises(NotFoundError):
        runs.select("s1")["other"]
