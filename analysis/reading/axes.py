"""Where a branch's steps lie in images seen and in training time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from milepost.core.errors import UsageError
from milepost.core.store import lineage
from milepost.core.store.journal.blocks import Floats, Integers, Points
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.records import AttemptRecord, JournalId, Position
from milepost.core.store.source import RunSource

AXES = ("step", "images", "time")
X_COLUMNS = {"images": "images", "time": "seconds"}  # In a table, `time` is the time of day.
_EVERY_STEP = "loss/total_loss"


def check_axis(x: str) -> None:
    if x not in AXES:
        raise UsageError(f"x must be 'step', 'images' or 'time', not {x!r}")


def place_steps(source: RunSource, steps: ArrayLike, x: str, end: Position | None = None) -> Integers | Floats:
    """Where these steps lie on the axis, along the branch that leads to `end`."""
    check_axis(x)
    steps = np.asarray(steps)
    if x == "step":
        return steps
    if x == "images":
        return sum(
            (np.clip(steps, segment.first, segment.last) - segment.first) * _global_batch(attempt.config, source.name)
            for attempt, segment in _shares(source, end)
        ) + np.zeros_like(steps)
    seconds = np.zeros(steps.shape)
    for attempt, segment in _shares(source, end):
        seconds += np.interp(np.minimum(steps, segment.last), *_clock(source, attempt, segment))
    return seconds


def place_points(source: RunSource, points: Points, x: str, end: Position | None = None) -> Integers | Floats:
    """As `place_steps`. A point counts at its step, however much later a replay or an evaluation attached it."""
    if x != "time" or points.at is None:
        return place_steps(source, points.drawn_at, x, end)
    # Sacred's `log_scalar` counts in any unit, epochs say, so such a point's own time is all that places it.
    shares = _shares(source, end)
    started = np.array([attempt.started for attempt, _ in shares])
    before = place_steps(source, [segment.first for _, segment in shares], x, end)
    before[0] = 0
    logged_by = np.maximum(np.searchsorted(started, points.times, "right") - 1, 0)
    return before[logged_by] + np.maximum(points.times - started[logged_by], 0)


def _shares(source: RunSource, end: Position | None) -> list[tuple[AttemptRecord, lineage.Segment]]:
    attempts = source.attempts()
    by_number = {attempt.number: attempt for attempt in attempts}
    return [(by_number[segment.attempt], segment) for segment in lineage.branch(attempts, end)]


def _global_batch(config: Mapping[str, Any], run: str) -> int:
    leaves = flatten(config)
    batch: Any = leaves.get("trainer.batch_size_global")
    rounds = 1
    if batch is None:
        batch = leaves.get("dataloader_train.batch_size", leaves.get("batch_size"))
        rounds = leaves.get("trainer.grad_accum_rounds") or 1
    if not all(type(number) in (int, float) and number > 0 and number % 1 == 0 for number in (batch, rounds)):
        raise UsageError(
            f"the config of run {run!r} does not say how many images a step takes. "
            "Give it a whole number as `batch_size`, or use x='step' or x='time'"
        )
    return int(batch * rounds)


def _clock(source: RunSource, attempt: AttemptRecord, segment: lineage.Segment) -> tuple[Integers, Floats]:
    """Steps of an attempt, from the one it started at, and the seconds it took to reach each."""
    journal = JournalId(attempt.number)
    names = source.names_in(journal) if journal in source.journals() else []
    steps, seconds = np.array([segment.first]), np.zeros(1)
    for name in [_EVERY_STEP] if _EVERY_STEP in names else names:
        points = source.points_in(journal, name)
        logged = points.steps if points.steps.any() else points.drawn_at  # Stock Sacred has no steps of its own.
        later = logged > segment.first
        steps, seconds = _latest(np.r_[steps, logged[later]], np.r_[seconds, points.times[later] - attempt.started])
    if attempt.stopped and attempt.step and attempt.step > steps[-1] and not attempt.inherited_from:
        steps, seconds = np.r_[steps, attempt.step], np.r_[seconds, attempt.stopped - attempt.started]
    elif steps[0] < steps[-1] < segment.last < lineage.OPEN_END:  # Nothing was logged since, so the pace is carried on.
        whole = seconds[-1] * (segment.last - steps[0]) / (steps[-1] - steps[0])
        steps, seconds = np.r_[steps, segment.last], np.r_[seconds, whole]
    return steps, np.maximum.accumulate(seconds)  # The machine's clock can be set back.


def _latest(steps: Integers, seconds: Floats) -> tuple[Integers, Floats]:
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    starts = np.flatnonzero(np.r_[True, steps[1:] != steps[:-1]])
    return steps[starts], np.maximum.reduceat(seconds[order], starts)
