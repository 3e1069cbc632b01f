"""Where a branch's steps lie in images seen, in training time, or on any curve that the run has logged."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from milepost.core.errors import NotFoundError, UsageError, suggest
from milepost.core.store import lineage
from milepost.core.store.journal.blocks import Floats, Integers, Points
from milepost.core.store.plain_data.plain import flatten
from milepost.core.store.records import AttemptRecord, JournalId, Position
from milepost.core.store.source import CurveReader, RunSource

AXES = ("step", "images", "time")  # Any other axis is a logged curve.
LOGGED = "curve:"  # Before a name, it means the logged curve, even if that is called `time`.
_COLUMNS = ("run", "metric", "step", "value", "time", "tail")
_EVERY_STEP = "loss/total_loss"
_CLOCK_PARTS = 16  # The times of so many curves are in memory at once.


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
    choices = list(AXES)
    for name in metrics:
        if name in AXES or name.startswith(LOGGED):
            choices.append(LOGGED + name)
        else:
            choices.append(name)
    return choices


class Axis:
    """Places steps and points on the axis `x`, along the branch that leads to `end`.

    What that takes is read once, for all of a run's curves and tails.
    """

    def __init__(self, reader: CurveReader, x: str) -> None:
        check_axis(x)
        self.x = x
        self._reader = reader
        self._source = reader.source
        self._name = x.removeprefix(LOGGED)
        self._logged_in = cache(partial(reader.points_in, name=self._name))
        self._batches: dict[int, int] = {}
        self._beginnings: dict[int, float] = {}
        self._clocks: dict[lineage.Segment, _Clock] = {}

    def place_steps(self, steps: ArrayLike, end: Position | None = None) -> Integers | Floats:
        steps = np.asarray(steps)
        if self.x == "step":
            return steps
        if self.x == "images":
            return self._images(steps, end)
        if self.x == "time":
            return self._seconds(steps, end)
        return _read_off(self._logged_curve(steps, end), steps)

    def place_points(self, points: Points, end: Position | None = None) -> Integers | Floats:
        """A point counts at its step, however much later a replay or an evaluation attached it."""
        if self.x not in AXES:
            return _pair(self._logged_curve(points.drawn_at, end), points.drawn_at)
        if self.x != "time" or points.at is None:
            return self.place_steps(points.drawn_at, end)
        # Sacred's `log_scalar` counts in any unit, epochs say, so such a point's own time is all that places it.
        segments = self._reader.branch(end)
        started = np.array([self._attempts[segment.attempt].started for segment in segments])
        before = self._beginnings_of(segments)
        logged_by = np.maximum(np.searchsorted(started, points.times, "right") - 1, 0)
        return before[logged_by] + np.maximum(points.times - started[logged_by], 0)

    @cached_property
    def _attempts(self) -> dict[int, AttemptRecord]:
        return {attempt.number: attempt for attempt in self._source.attempts()}

    def _segments_for(self, steps: np.ndarray, end: Position | None) -> list[lineage.Segment]:
        """The branch. A tail mostly needs only its own segment, however many attempts lie before it."""
        if end is not None:
            own = lineage.segment_of(self._attempts[end.attempt], end.step)
            if (steps > own.first).all():
                return [own]
        return self._reader.branch(end)

    def _logged_curve(self, steps: np.ndarray, end: Position | None) -> Points:
        """Its finite points, as far as it takes to place these steps."""
        if end is None:
            return self._main_curve
        axis = _finite(self._reader.along(self._segments_for(steps, end), self._logged_in))
        # Points that were logged with steps of their own may lie among those of earlier attempts.
        if len(axis.steps) and axis.at is None and (steps >= axis.drawn_at[0]).all():
            return axis
        return self._required(self._reader.along(self._reader.branch(end), self._logged_in))

    @cached_property
    def _main_curve(self) -> Points:
        return self._required(self._reader.curve(self._name))

    def _required(self, axis: Points) -> Points:
        if not len(axis.steps) and self._name not in self._logged_names:
            raise MissingAxisError(
                f"x must be 'step', 'images' or 'time', or else a curve of run {self._source.name!r}, "
                f"not {self._name!r}.{suggest(self._name, {*AXES, *self._logged_names})}"
            )
        return _finite(axis)

    @cached_property
    def _logged_names(self) -> set[str]:
        return logged_names(self._source)

    def _images(self, steps: np.ndarray, end: Position | None) -> Integers | Floats:
        """By the batch sizes in the config. A run that has none may have counted its images itself."""
        segments = self._segments_for(steps, end)
        try:
            batches = np.array([self._batch(segment.attempt) for segment in segments])
            before = self._beginnings_of(segments)
        except MissingAxisError:
            if "images" not in self._logged_names:
                raise
            return _read_off(self._logged_curve(steps, end), steps)
        _, firsts, lasts = np.array(segments).T
        which = _executed_in(steps, segments)
        return before[which] + (np.clip(steps, firsts[which], lasts[which]) - firsts[which]) * batches[which]

    def _batch(self, attempt: int) -> int:
        if attempt not in self._batches:
            self._batches[attempt] = _global_batch(self._attempts[attempt].config, self._source.name)
        return self._batches[attempt]

    def _seconds(self, steps: np.ndarray, end: Position | None) -> Floats:
        segments = self._segments_for(steps, end)
        flat = steps.ravel()
        which = _executed_in(flat, segments)
        seconds = self._beginnings_of(segments)[which].astype(float)
        order = np.argsort(which, kind="stable")
        bounds = np.searchsorted(which[order], np.arange(len(segments) + 1))
        for index in np.flatnonzero(np.diff(bounds)).tolist():
            own = order[bounds[index] : bounds[index + 1]]
            clock = self._clock(segments[index])
            seconds[own] += np.interp(np.minimum(flat[own], segments[index].last), clock.steps, clock.seconds)
        return seconds.reshape(steps.shape)

    def _beginnings_of(self, segments: Sequence[lineage.Segment]) -> np.ndarray:
        """The images or seconds that lie before each."""
        last = segments[-1].attempt
        if last not in self._beginnings:
            base = self._attempts[last].base
            if base is not None and base.attempt in self._beginnings:  # As from one tail to the next.
                path = [lineage.segment_of(self._attempts[base.attempt], base.step), segments[-1]]
            else:
                path = self._reader.branch(Position(last, lineage.OPEN_END))
                self._beginnings[path[0].attempt] = 0
            for earlier, later in pairwise(path):
                self._beginnings[later.attempt] = self._beginnings[earlier.attempt] + self._length(earlier)
        return np.array([self._beginnings[segment.attempt] for segment in segments])

    def _length(self, segment: lineage.Segment) -> float:
        if self.x == "images":
            return (segment.last - segment.first) * self._batch(segment.attempt)
        return self._clock(segment).whole

    def _clock(self, segment: lineage.Segment) -> "_Clock":
        if segment not in self._clocks:
            attempt = self._attempts[segment.attempt]
            self._clocks[segment] = _clock_of(self._reader, attempt, segment)
        return self._clocks[segment]


def _finite(points: Points) -> Points:
    finite = np.isfinite(points.values)
    return points if finite.all() else points.take(finite)


def _executed_in(steps: np.ndarray, segments: Sequence[lineage.Segment]) -> Integers:
    """The index of the segment that executed each step."""
    return np.searchsorted([segment.last for segment in segments[:-1]], steps)


def logged_names(source: RunSource) -> set[str]:
    """Also of the curves that only abandoned tails have."""
    return {name for journal in source.journals() for name in source.names_in(journal)}


def _read_off(axis: Points, steps: np.ndarray) -> Floats:
    """Interpolated between the curve's points. Its last value holds after them, and before them there is none."""
    if not len(axis.steps):
        return np.full(steps.shape, np.nan)
    last_of_step = np.r_[axis.drawn_at[1:] != axis.drawn_at[:-1], True]
    return np.asarray(np.interp(steps, axis.drawn_at[last_of_step], axis.values[last_of_step], left=np.nan))


def _pair(axis: Points, steps: Integers) -> Floats:
    """As `_read_off`, but where a step logged both curves equally often, their points go together in order."""
    if np.array_equal(axis.drawn_at, steps):
        return axis.values.copy()  # Each curve gets its own.
    places = _read_off(axis, steps)
    if (steps[1:] == steps[:-1]).any():
        ours, our_end = (np.searchsorted(steps, steps, side) for side in ("left", "right"))
        theirs, their_end = (np.searchsorted(axis.drawn_at, steps, side) for side in ("left", "right"))
        paired = our_end - ours == their_end - theirs
        places[paired] = axis.values[(theirs + np.arange(len(steps)) - ours)[paired]]
    return places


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


class _Clock(NamedTuple):
    """Steps of an attempt, from the one it started at, and the seconds it took to reach each."""

    steps: Integers
    seconds: Floats
    whole: float  # Up to the last step of its segment.


def _clock_of(reader: CurveReader, attempt: AttemptRecord, segment: lineage.Segment) -> _Clock:
    journal = JournalId(attempt.number)
    names = []
    if journal in reader.journals_of(attempt.number):
        names = reader.source.names_in(journal)
    if _EVERY_STEP in names:
        names = [_EVERY_STEP]
    parts = [(np.array([segment.first]), np.zeros(1))]
    for name in names:
        points = reader.points_in(journal, name)
        logged = points.steps
        if not logged.any():  # Stock Sacred has no steps of its own.
            logged = points.drawn_at
        later = logged > segment.first
        parts.append((logged[later], points.times[later] - attempt.started))
        if len(parts) > _CLOCK_PARTS:
            parts = [_latest(parts)]
    steps, seconds = _latest(parts)
    if attempt.stopped and attempt.step and attempt.step > steps[-1] and not attempt.inherited_from:
        steps = np.r_[steps, attempt.step]
        seconds = np.r_[seconds, attempt.stopped - attempt.started]
    elif steps[0] < steps[-1] < segment.last < lineage.OPEN_END:  # Nothing was logged since, so the pace is carried on.
        whole = seconds[-1] * (segment.last - steps[0]) / (steps[-1] - steps[0])
        steps = np.r_[steps, segment.last]
        seconds = np.r_[seconds, whole]
    seconds = np.maximum.accumulate(seconds)  # The machine's clock can be set back.
    return _Clock(steps, seconds, float(np.interp(segment.last, steps, seconds)))


def _latest(parts: Sequence[tuple[Integers, Floats]]) -> tuple[Integers, Floats]:
    """Each step once, with the most seconds that it has."""
    steps, seconds = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    starts = np.flatnonzero(np.r_[True, steps[1:] != steps[:-1]])
    return steps[starts], np.maximum.reduceat(seconds[order], starts)
