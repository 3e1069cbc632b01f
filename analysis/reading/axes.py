"""Where a branch's steps lie in images seen, in training time, or on any curve that the run has logged."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from milepost.core.errors import NotFoundError, UsageError, suggest
from milepost.core.store import lineage
from milepost.core.store.journal.blocks import Floats, Integers, Points
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.records import AttemptRecord, JournalId, Position
from milepost.core.store.source import RunSource

AXES = ("step", "images", "time")  # Any other axis is a logged curve.
LOGGED = "curve:"  # Before a name, it means the logged curve, even if that is called `time`.
_COLUMNS = ("run", "metric", "step", "value", "time", "tail")
_EVERY_STEP = "loss/total_loss"


class MissingAxisError(NotFoundError):
    """A run lacks what it takes to place its points on an axis."""


def check_axis(x: str) -> None:
    if not isinstance(x, str) or not x.removeprefix(LOGGED):
        raise UsageError(f"x must be 'step', 'images', 'time' or the name of a logged curve, not {x!r}")


def axis_column(x: str) -> str | None:
    """The name of the column that an axis adds to a table of points, in which `time` is the time of day."""
    if x in AXES:
        return {"step": None, "images": "images", "time": "seconds"}[x]
    name = x.removeprefix(LOGGED)
    return LOGGED + name if name in _COLUMNS else name


def axis_choices(metrics: Iterable[str]) -> list[str]:
    """Each value of `x` for runs with these metrics."""
    return [*AXES, *(LOGGED + name if name in AXES or name.startswith(LOGGED) else name for name in metrics)]


def place_steps(source: RunSource, steps: ArrayLike, x: str, end: Position | None = None) -> Integers | Floats:
    """Where these steps lie on the axis, along the branch that leads to `end`."""
    check_axis(x)
    steps = np.asarray(steps)
    if x == "step":
        return steps
    if x == "images":
        return _images(source, steps, end)
    if x != "time":
        return _read_off(_axis_curve(source, x, end), steps)
    seconds = np.zeros(steps.shape)
    for attempt, segment in _shares(source, end):
        seconds += np.interp(np.minimum(steps, segment.last), *_clock(source, attempt, segment))
    return seconds


def place_points(source: RunSource, points: Points, x: str, end: Position | None = None) -> Integers | Floats:
    """As `place_steps`. A point counts at its step, however much later a replay or an evaluation attached it."""
    check_axis(x)
    if x not in AXES:
        return _pair(_axis_curve(source, x, end), points.drawn_at)
    if x != "time" or points.at is None:
        return place_steps(source, points.drawn_at, x, end)
    # Sacred's `log_scalar` counts in any unit, epochs say, so such a point's own time is all that places it.
    shares = _shares(source, end)
    started = np.array([attempt.started for attempt, _ in shares])
    before = place_steps(source, [segment.first for _, segment in shares], x, end)
    before[0] = 0
    logged_by = np.maximum(np.searchsorted(started, points.times, "right") - 1, 0)
    return before[logged_by] + np.maximum(points.times - started[logged_by], 0)


def logged_names(source: RunSource) -> set[str]:
    """Also of the curves that only abandoned tails have."""
    return {name for journal in source.journals() for name in source.names_in(journal)}


def _axis_curve(source: RunSource, x: str, end: Position | None) -> Points:
    """Its finite points."""
    name = x.removeprefix(LOGGED)
    axis = source.curve(name, end)
    if not len(axis.steps) and name not in logged_names(source):
        raise MissingAxisError(
            f"x must be 'step', 'images' or 'time', or else a curve of run {source.name!r}, not {name!r}."
            + suggest(name, {*AXES, *logged_names(source)})
        )
    finite = np.isfinite(axis.values)
    return axis if finite.all() else axis.take(finite)


def _read_off(axis: Points, steps: np.ndarray) -> Floats:
    """Interpolated between the curve's points. Its last value holds after them, and before them there is none."""
    if not len(axis.steps):
        return np.full(steps.shape, np.nan)
    last_of_step = np.r_[axis.drawn_at[1:] != axis.drawn_at[:-1], True]
    return np.asarray(np.interp(steps, axis.drawn_at[last_of_step], axis.values[last_of_step], left=np.nan))


def _pair(axis: Points, steps: Integers) -> Floats:
    """As `_read_off`, but where a step logged both curves equally often, their points go together in order."""
    if np.array_equal(axis.drawn_at, steps):
        return axis.values
    places = _read_off(axis, steps)
    if (steps[1:] == steps[:-1]).any():
        ours, our_end = (np.searchsorted(steps, steps, side) for side in ("left", "right"))
        theirs, their_end = (np.searchsorted(axis.drawn_at, steps, side) for side in ("left", "right"))
        paired = our_end - ours == their_end - theirs
        places[paired] = axis.values[(theirs + np.arange(len(steps)) - ours)[paired]]
    return places


def _images(source: RunSource, steps: np.ndarray, end: Position | None) -> Integers | Floats:
    """By the batch sizes in the config. A run that has none may have counted its images itself."""
    shares = _shares(source, end)
    try:
        batches = [_global_batch(attempt.config, source.name) for attempt, _ in shares]
    except MissingAxisError:
        if "images" not in logged_names(source):
            raise
        return _read_off(_axis_curve(source, "images", end), steps)
    images = np.zeros_like(steps)
    for (_, segment), batch in zip(shares, batches, strict=True):
        images = images + (np.clip(steps, segment.first, segment.last) - segment.first) * batch
    return images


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
        raise MissingAxisError(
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
