"""What the page's server says of a sweep."""

import json
import math

import pytest

import milepost
from milepost.analysis.pages.live.server import Site
from milepost.core.store.sweeps import Score
from tests.support.stored_sweeps import store, sweep_of


def scores_of(root, sweep, setting, **view):
    store(root, sweep)
    site = Site(milepost.open(root))
    query = {key: [value] for key, value in {"tab": "sweeps", "name": setting, **view}.items()}
    site.screen(query)
    chart = json.loads(site.scores(query)[0])
    points = sorted(chart["points"], key=lambda point: point["name"])
    return chart | {key: [point[key] for point in points] for key in ("x", "y", "is_best", "is_final")}


@pytest.mark.parametrize(
    ("typed", "values", "places", "is_log", "labels"),
    [
        ("1e-5..1e-2:log", ["2e-4", "3e-4"], [2e-4, 3e-4], True, None),
        ("0.001..1", ["0.002", "0.9"], [0.002, 0.9], False, None),
        ("0.1,0.001", ["0.1", "0.001"], [0.1, 0.001], True, ["0.1", "0.001"]),
        ("2,3", ["2", "3"], [2, 3], False, ["2", "3"]),
        ("1e-2,0,1e-4", ["1e-2", "0", "1e-4"], [2, 0, 1], False, ["0", "1e-4", "1e-2"]),
        ("adam,inf,../a", ["../a", "adam", "inf"], [2, 0, 1], False, ["adam", "inf", "../a"]),
    ],
)
def test_a_setting_gets_the_axis_that_suits_it(tmp_path, typed, values, places, is_log, labels):
    chart = scores_of(tmp_path, sweep_of({"a": typed}, *((value, 1.0) for value in values)), "a")
    assert (chart["x"], chart["x_log"]) == (places, is_log)
    assert (chart["labels"] and [text for _, text in chart["labels"]]) == labels
    if typed.endswith(":log"):  # All of the range shows, however little of it was tried.
        assert chart["x_range"][0] < 1e-5 and chart["x_range"][1] > 1e-2


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_trial_that_blew_up_or_failed_is_off_the_scale_unless_one_is_asked_for(tmp_path, mode, sign):
    failed = {"state": "failed", "score": Score(5, 0.0)}
    trials = [("1", sign * 0.6), ("2", sign * 0.5), ("3", sign * 1e12), ("4", math.nan), ("5", failed), ("6", {})]
    sweep = sweep_of({"a": "1..6"}, *trials, mode=mode)
    chart = scores_of(tmp_path, sweep, "a")
    assert chart["y"] == [sign * 0.6, sign * 0.5, None, None, None] and max(map(abs, chart["y_range"])) < 0.7
    assert chart["is_best"] == [False, True, False, False, False]
    assert scores_of(tmp_path, sweep, "a", scale="linear")["y"][2] == sign * 1e12


def test_only_scores_of_one_step_are_joined_and_a_rung_compares_all_at_its_step(tmp_path):
    paused = {"state": "paused", "step": 10, "score": Score(10, 4.0), "rungs": [Score(10, 4.0)]}
    done = {"state": "completed", "step": 30, "score": Score(30, 1.0), "rungs": [Score(10, 3.0)]}
    sweep = sweep_of({"a": "1,2", "b": "x,y"}, ("1", "x", paused), ("2", "x", done), ("1", "y", 2.0), ("2", "y", 1.5))
    chart = scores_of(tmp_path, sweep, "a")
    assert (chart["lines"], chart["is_final"]) == ([[[1, 2.0], [2, 1.5]]], [False, True, True, True])
    assert scores_of(tmp_path, sweep, "a", rung="1")["lines"] == [[[1, 4.0], [2, 3.0]]]


def test_a_damaged_or_missing_sweep_is_named_and_hides_no_run(tmp_path):
    with milepost.start("kept", root=tmp_path) as run:
        run.log({"loss": 1})
    site = Site(milepost.open(tmp_path))
    assert "Sweeps" not in site.screen({})[0] and "There is no sweep here" in site.screen({"tab": ["sweeps"]})[0]
    store(tmp_path, sweep_of({"a": "1"}, ("1", 1.0))).record_path.write_text("[]")
    assert "Cannot read the sweep s" in site.screen({"tab": ["sweeps"]})[0]
    assert "row-kept" in site.screen({})[0]
