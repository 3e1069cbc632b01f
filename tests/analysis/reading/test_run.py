import math
import time
from contextlib import suppress

import numpy as np
import pytest

import milepost
from milepost.core.errors import NotFoundError
from milepost.core.store.journal.journal_reader import JournalReader


def test_curve_has_every_logged_value_with_its_step_and_time(logged):
    values = [0.1, math.nan, None, -math.inf, 1 / 3]
    before = time.time()
    curve = logged("a", {"loss": values, "other": [0] * 5}).curve("loss")
    assert curve.name == "loss"
    assert curve.steps.tolist() == [1, 2, 4, 5]
    np.testing.assert_array_equal(curve.values, [0.1, math.nan, -math.inf, 1 / 3])
    assert before <= curve.times[0] <= curve.times[-1] <= time.time()


def test_unknown_metric_gets_the_nearest_names(logged):
    with pytest.raises(NotFoundError, match="Did you mean 'loss/total'"):
        logged("a", {"loss/total": [1], "speed": [1]}).curve("loss/totl")


def test_one_run_object_follows_a_failure_and_the_resume_that_abandons_its_tail(tmp_path):
    with pytest.raises(ZeroDivisionError), milepost.start("a", root=tmp_path, save_every=2) as writer:
        run = milepost.open(tmp_path)["a"]
        assert (run.status, run.metrics) == ("RUNNING", [])
        for step in writer.steps(6):
            writer.log({"x": step})
            _ = 1 / (3 - step)
    assert (run.status, run.curve("x").values.tolist()) == ("FAILED", [1, 2, 3])
    with milepost.start("a", root=tmp_path, save_every=2) as writer:
        for step in writer.steps(6):
            writer.log({"x": 10 * step})
    assert (run.status, run.step, len(run.attempts)) == ("COMPLETED", 6, 2)
    assert run.curve("x").values.tolist() == [1, 2, 30, 40, 50, 60]
    assert [checkpoint.step for checkpoint in run.checkpoints] == [0, 2, 4, 6]


def test_a_frame_looks_at_each_journal_equally_often_for_any_number_of_curves(tmp_path, monkeypatch):
    names = [f"curve_{number}" for number in range(12)]
    for launch in (1, 2, 3):
        with suppress(ZeroDivisionError), milepost.start("a", root=tmp_path, save_every=2) as writer:
            for step in writer.steps(6):
                for number, name in enumerate(names):
                    if step > number % 3:
                        writer.log({name: 100 * launch + number})
                _ = 1 / (2 * launch + 1 - step)
    looks = []
    refresh = JournalReader.refresh
    monkeypatch.setattr(JournalReader, "refresh", lambda reader: looks.append(reader) or refresh(reader))
    frame = milepost.open(tmp_path)["a"].frame(names)
    assert len(looks) == 3
    for number, name in enumerate(names):
        expected = [100 * ((step + 1) // 2) + number if step > number % 3 else math.nan for step in range(1, 7)]
        np.testing.assert_array_equal(frame[name], expected)


def test_frame_aligns_metrics_by_step_and_takes_a_steps_last_point(tmp_path):
    with milepost.start("a", root=tmp_path) as writer:
        for step in writer.steps(3):
            writer.log({"twice": -1})
            writer.log({"twice": step})
            if step == 2:
                writer.log({"rare": 0.5})
    run = milepost.open(tmp_path)["a"]
    frame = run.frame()
    assert (frame.index.name, frame.index.tolist()) == ("step", [1, 2, 3])
    np.testing.assert_array_equal(frame[["rare", "twice"]], [[np.nan, 1], [0.5, 2], [np.nan, 3]])
    assert run.frame("rare").to_dict() == {"rare": {2: 0.5}}
    assert run.frame([]).empty


@pytest.mark.parametrize(("tags", "expected"), [(["x", "y"], ["x", "y"]), ("xy", [])])
def test_tags_come_from_a_list_in_the_config(logged, tags, expected):
    run = logged("a", {"x": [1]}, config={"tags": tags})
    assert (run.tags, run.config) == (expected, {"tags": tags})


def test_artifacts_are_read_by_name(tmp_path):
    with milepost.start("a", root=tmp_path) as writer:
        for _ in writer.steps(1):
            writer.add_artifact("note.txt", b"hello")
    artifacts = milepost.open(tmp_path)["a"].artifacts
    assert dict(artifacts) == {"note.txt": b"hello"}
    with pytest.raises(NotFoundError, match=r"Did you mean 'note\.txt'"):
        artifacts["notes.txt"]
