"""Comparing the points of re-executed steps with those on record."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from milepost.core.errors import MilepostError
from milepost.core.media.media_writer import Logged
from milepost.core.run.recording.recorder import Recorder
from milepost.core.run.recording.values import Scalar
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Floats, Integers, Points, concatenate
from milepost.core.store.names import MACHINE_METRICS, check_metric_name
from milepost.core.store.records import JournalId
from milepost.core.store.volatile import is_compared, is_volatile


class DivergenceError(MilepostError):
    """A re-executed step did not give the recorded value."""


class Mismatch(NamedTuple):
    step: int
    name: str
    recorded: float
    repeated: float


def compare_points(
    name: str, recorded: Points, steps: Integers, nth: Integers, values: Floats
) -> tuple[Integers, Mismatch | None]:
    """The steps of the points that equal the record, and the first that does not.

    Each is the `nth` of its name in its step. One that the record lacks is neither: validation had another cadence.
    """
    places = np.searchsorted(recorded.steps, steps) + nth
    known = (nth >= 0) & (places < np.searchsorted(recorded.steps, steps, "right"))
    steps = steps[known]
    values = values[known]
    expected = recorded.values[places[known]]
    same = (expected == values) | (np.isnan(expected) & np.isnan(values))
    if same.all():
        return steps, None
    first = same.argmin()
    return steps[same], Mismatch(int(steps[first]), name, float(expected[first]), float(values[first]))


class Comparison:
    """Holds the steps after `base` to the points of `segments`. `causes` are what may explain a difference."""

    def __init__(
        self,
        folder: RunFolder,
        segments: Sequence[lineage.Segment],
        base: int,
        causes: Sequence[str],
        volatile: Sequence[str],
    ) -> None:
        self.matched = 0
        self.last_matched = 0  # The step of the last such point.
        self._folder = folder
        self._segments = [segment for segment in segments if segment.last > base]
        self._base = base
        self._causes = causes
        self._volatile = volatile
        self._curves: dict[str, Points] = {}
        self._step = 0
        self._seen_in_step: Counter[tuple[str, int]] = Counter()
        self._known_from: dict[str, int] = {}  # An observer that came with a resume is new to the steps before it.
        for segment in reversed(segments):
            for name in folder.names_in(JournalId(segment.attempt)):
                self._known_from[name] = segment.first

    def check(self, step: int, at: int, name: str, value: float) -> None:
        """Raise if the record has this point with another value. A step's n-th point is held to the n-th on record."""
        if step <= self._base or not is_compared(name, self._volatile):
            return
        if step != self._step:
            self._step = step
            self._seen_in_step.clear()
        index = self._seen_in_step[name, at]
        self._seen_in_step[name, at] += 1
        recorded = self._on_record(step, name)
        point = np.array([step]), np.array([index]), np.array([value])
        matched, mismatch = compare_points(name, recorded.take(recorded.drawn_at == at), *point)
        if len(matched):
            self.matched += 1
            self.last_matched = step
        if mismatch is not None:
            causes = ""
            if self._causes:
                causes = f" Possible causes: {'; '.join(self._causes)}."
            raise DivergenceError(
                f"run {self._folder.name!r} diverged from its record at step {step}: {name} was {mismatch.recorded!r} "
                f"and is now {value!r}. Nothing was attached or saved.{causes}"
            )

    def is_new(self, step: int, name: str) -> bool:
        """Whether the run's own journals lack this metric at this step. Its readings of the clock stay as they are."""
        if step <= self._base or name.startswith(MACHINE_METRICS):
            return False
        if name in self._known_from and is_volatile(name, self._volatile):
            return False
        return not len(self._on_record(step, name).steps)

    def _on_record(self, step: int, name: str) -> Points:
        if step < self._known_from.get(name, lineage.OPEN_END):
            return concatenate([])
        if name not in self._curves:
            parts = ((self._folder.points_in(JournalId(one.attempt), name), one) for one in self._segments)
            curve = lineage.join(parts)
            self._curves[name] = curve.take(np.argsort(curve.steps, kind="stable"))
        return lineage.cut(self._curves[name], step, step)


class ComparingRecorder:
    """Checks each point against the record, and then passes it on. `on_divergence` hears first of what it raises."""

    def __init__(
        self, comparison: Comparison, inner: Recorder, on_divergence: Callable[[DivergenceError], object] | None = None
    ) -> None:
        self._on_divergence = on_divergence
        self._comparison = comparison
        self._inner = inner

    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        self._inner.record(step, names, self._checked(step, step, names, values), True, when)

    def record_drawn(
        self, step: int, at: int, names: Sequence[str], values: Sequence[Scalar], when: float | None = None
    ) -> None:
        self._inner.record_drawn(step, at, names, self._checked(step, at, names, values), when)

    def record_at(self, step: int, name: str, value: float, at: int | None) -> int | None:
        return self._inner.record_at(step, name, value, at)

    def add_artifact(self, step: int, name: str, content: bytes | Path, **details: Any) -> None:
        self._inner.add_artifact(step, name, content, **details)

    def add_medium(self, logged: Logged) -> None:
        self._inner.add_medium(logged)

    def _checked(self, step: int, at: int, names: Sequence[str], values: Sequence[Scalar]) -> list[float]:
        numbers = [float(value) for value in values]
        try:
            for name, number in zip(names, numbers, strict=True):
                self._comparison.check(step, at, check_metric_name(name), number)
        except DivergenceError as error:
            if self._on_divergence is not None:
                self._on_divergence(error)
            raise
        return numbers
