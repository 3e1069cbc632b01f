"""Images seen, training time and abandoned tails."""

import math
import time
from contextlib import suppress

import numpy as np
import pytest

import milepost
from milepost.analysis.reading.axes import axis_choices
from milepost.core.errors import NotFoundError, UsageError
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Position
from milepost.core.store.side_journals import SideJournals, attach_new


class Crash(Exception):
    pass


def train(root, name, last, *, crash_at=None, batch=4, **options):
    with suppress(Crash), milepost.start(name, {"batch_size": batch}, root=root, save_every=4, **options) as writer:
        for step in writer.steps(last):
            time.sleep(0.003)
            writer.log({"m": step + writer._attempt.view.number / 10})
            if step % 3 == 0:
                writer.log({"rare": step})
            if step == crash_at:
                raise Crash


@pytest.fixture(params=["folder", "mongo"])
def runs(request, tmp_path):
    """`a` crashed at step 7 and resumed from 4. `b` is its fork at 8 with a larger batch."""
    url = request.getfixturevalue("mongo_url") if request.param == "mongo" else None
    train(tmp_path, "a", 12, crash_at=7, mongo=url)
    train(tmp_path, "a", 12, mongo=url)
    train(tmp_path, "b", 10, batch=10, fork="a@8", mongo=url)
    return milepost.open(url or tmp_path)


def test_images_follow_the_batch_of_each_attempt(runs):
    assert runs["b"].curve("m", "images").x.tolist() == [4, 8, 12, 16, 20, 24, 28, 32, 42, 52]
    assert runs["b"].to_x([0, 8, 9], "images").tolist() == [0, 32, 42]


def test_time_leaves_out_downtime_and_abandoned_work(runs):
    run = runs["a"]
    first, second = run.attempts
    ends = np.array(run.curve("m").times)
    ends[2::3] = run.curve("rare").times
    expected = np.r_[ends[:4] - first.started, ends[3] - first.started + ends[4:] - second.started]
    np.testing.assert_allclose(run.curve("m", "time").x, expected, atol=1e-6)
    np.testing.assert_allclose(run.curve("rare", "time").x, expected[2::3], atol=1e-6)
    np.testing.assert_allclose(runs["b"].to_x(range(9), "time"), [0, *expected[:8]], atol=1e-6)


def test_a_tail_goes_on_from_where_the_branch_left_it(runs):
    run = runs["a"]
    (tail,) = run.tails("m", "images")
    assert (tail.attempt, tail.values.tolist(), tail.x.tolist()) == (1, [5.1, 6.1, 7.1], [20, 24, 28])
    assert run.curve("m").values[3:5].tolist() == [4.1, 5.2]
    assert run.tails("m", "time")[0].x[0] == pytest.approx(tail.times[0] - run.attempts[0].started, abs=1e-6)
    assert runs["b"].tails("m") == []
    with pytest.raises(NotFoundError, match="Did you mean 'rare'"):
        run.tails("rar")


def test_a_rewind_abandons_whole_attempts(tmp_path):
    train(tmp_path, "a", 8)
    train(tmp_path, "a", 10)
    train(tmp_path, "a", 5, rewind=4)
    tails = milepost.open(tmp_path)["a"].tails("m")
    assert [(tail.attempt, tail.steps.tolist()) for tail in tails] == [(1, [5, 6, 7, 8]), (2, [9, 10])]


def test_a_score_attached_later_lies_at_the_time_of_its_step(tmp_path):
    train(tmp_path, "a", 8)
    run = milepost.open(tmp_path)["a"]
    before = run.curve("m", "time").x
    attach_new(run._source, Position(1, 4), {"score": 1.0})
    assert run.curve("score", "time").x.tolist() == [before[3]]
    assert run.curve("m", "time").x.tolist() == before.tolist()


def test_points_with_a_count_of_their_own_are_timed_by_when_they_were_logged(tmp_path):
    with milepost.start("a", root=tmp_path) as writer:
        for step in writer.steps(2):
            writer._attempt.log_at("epoch", 0.5, 100 * step)
    run = milepost.open(tmp_path)["a"]
    curve = run.curve("epoch", "time")
    np.testing.assert_allclose(curve.x, curve.times - run.attempts[0].started)


def test_a_live_run_has_its_axes(tmp_path):
    with milepost.start("a", {"batch_size": 3}, root=tmp_path) as writer:
        run = milepost.open(tmp_path)["a"]
        for step in writer.steps(3):
            writer.log({"m": step})
            writer._attempt.view.flush()
            assert run.curve("m", "images").x[-1] == 3 * step
            assert run.curve("m", "time").x[-1] == run.curve("m").times[-1] - run.attempts[0].started


@pytest.mark.parametrize(
    ("trainer", "expected"), [({"batch_size_global": 32, "grad_accum_rounds": 2}, 32), ({"grad_accum_rounds": 3}, 24)]
)
def test_the_trainers_batch_is_the_global_one(logged, trainer, expected):
    run = logged("a", {"m": [1]}, config={"trainer": trainer, "dataloader_train": {"batch_size": 8}})
    assert run.curve("m", "images").x.tolist() == [expected]


@pytest.mark.parametrize(
    ("config", "x", "message"),
    [({}, "images", "`batch_size`"), ({"batch_size": "big"}, "images", "`batch_size`"), ({}, "epoch", "not 'epoch'")],
)
def test_an_axis_that_cannot_be_had_is_refused(logged, config, x, message):
    with pytest.raises(UsageError, match=message):
        logged("a", {"m": [1]}, config=config).curve("m", x)


def test_a_curve_is_the_axis_of_the_branch_and_each_tail_has_its_own(runs):
    run = runs["a"]
    assert run.curve("rare", x="m").x.tolist() == [3.1, 6.2, 9.2, 12.2]
    assert run.tails("rare", x="m")[0].x.tolist() == [6.1]
    assert run.to_x([4, 5], "m").tolist() == [4.1, 5.2]
    assert run.frame("rare", x="m")["m"].tolist() == [3.1, 6.2, 9.2, 12.2]


def test_an_axis_is_interpolated_between_its_finite_points_and_held_after_them(logged):
    run = logged("a", {"m": range(8), "tokens": [None, 10, None, 30, math.nan, 20, 20, None]})
    curve = run.curve("m", x="tokens")
    np.testing.assert_array_equal(curve.x, [math.nan, 10, 20, 30, 25, 20, 20, 20])
    assert curve.values.tolist() == list(range(8))
    assert curve.placed().values.tolist() == list(range(1, 8))


def test_points_of_one_step_are_paired_with_the_axis_in_order(tmp_path):
    with milepost.start("a", root=tmp_path) as writer:
        for step in writer.steps(2):
            for part in (1, 2):
                writer.log({"m": 0, "tokens": 10 * step + part})
            writer.log({"once": 0})
        writer.log({"m": 0})
    run = milepost.open(tmp_path)["a"]
    assert run.curve("m", "tokens").x.tolist() == [11, 12, 22, 22, 22]
    assert run.curve("once", "tokens").x.tolist() == [12, 22]


def test_a_curve_may_be_named_like_an_axis_or_a_column(logged, tmp_path):
    names = ["step", "time", "images", "value", "run", "a/b"]
    run = logged("a", {"m": [1, 2], **{name: [0.5, 1.5] for name in names}})
    assert run.curve("m").x.tolist() == [1, 2] and run.curve("m", "time").x.tolist() != [0.5, 1.5]
    assert run.curve("m", "images").x.tolist() == [0.5, 1.5]  # The config has no batch size.
    columns = ["curve:step", "curve:time", "images", "curve:value", "curve:run", "a/b"]
    for x, column in zip(axis_choices(names)[3:], columns, strict=True):
        table = milepost.open(tmp_path).frame("m", x)
        assert list(table) == ["run", "metric", "step", "value", "time", column]
        assert table[["step", "value", column]].to_numpy().tolist() == [[1, 1, 0.5], [2, 2, 1.5]]


def test_a_run_without_the_axis_is_left_out_of_many_and_named(logged, tmp_path, caplog):
    logged("a", {"m": [9, 1, 3], "tokens": [None, 10, 30]})
    logged("b", {"m": [3, 4, 5], "tokens": [10, 20, 30]})
    logged("c", {"m": [7, 7, 7]})
    runs = milepost.open(tmp_path)
    band = runs.band("m", "tokens")
    assert (band.x.tolist(), band.mean.tolist()) == ([10, 30], [2, 4])
    assert "lack of the axis 'tokens': 'c'" in caplog.text
    with pytest.raises(NotFoundError, match="Did you mean 'tokens'"):
        runs.frame("m", "token")


def test_a_tail_is_placed_by_earlier_attempts_too_where_the_axis_has_steps_of_its_own(tmp_path):
    train(tmp_path, "a", 12, crash_at=5)
    train(tmp_path, "a", 12, crash_at=7)
    train(tmp_path, "a", 12)
    side = SideJournals(RunFolder(tmp_path / "a"), "eval")
    side.append(Position(1, 4), {"tokens": 40.0})
    side.append(Position(2, 5), {"tokens": 0.0}, at=1)
    side.append(Position(2, 7), {"tokens": 70.0})
    side.commit()
    assert milepost.open(tmp_path)["a"].tails("m", "tokens")[1].x.tolist() == [50, 60, 70]
