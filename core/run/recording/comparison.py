"""Comparing the points of re-executed steps with those on record."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milepost.core.errors import MilepostError
from milepost.core.run.recording.recorder import Recorder
from milepost.core.run.recording.values import Scalar
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.names import MACHINE_METRICS, check_metric_name
from milepost.core.store.records import JournalId


class DivergenceError(MilepostError):
    """A re-executed step did not give the recorded value."""


class Comparison:
    """Holds the steps after `base` to the points of `segments`. `causes` are what may explain a difference."""

    def __init__(
        self, folder: RunFolder, segments: Sequence[lineage.Segment], base: int, causes: Sequence[str]
    ) -> None:
        self.matched = 0
        self._folder = folder
        self._segments = [segment for segment in segments if segment.last > base]
        self._base = base
        self._causes = causes
        self._curves: dict[str, Points] = {}
        self._step = 0
        self._seen_in_step: Counter[str] = Counter()
        self._known_from: dict[str, int] = {}  # An observer that came with a resume is new to the steps before it.
        for segment in reversed(segments):
            for name in folder.names_in(JournalId(segment.attempt)):
                self._known_from[name] = segment.first

    def check(self, step: int, name: str, value: float) -> None:
        """Raise if the record has this point with another value. A step's n-th point is held to the n-th on record."""
        if not self._covers(step, name):
            return
        if step != self._step:
            self._step = step
            self._seen_in_step.clear()
        index = self._seen_in_step[name]
        self._seen_in_step[name] += 1
        on_record = self._on_record(step, name)
        if index >= len(on_record):  # For one, validation had another cadence then.
            return
        recorded = on_record[index]
        if recorded != value and not (math.isnan(recorded) and math.isnan(value)):
            causes = f" Possible causes: {'; '.join(self._causes)}." if self._causes else ""
            raise DivergenceError(
                f"run {self._folder.name!r} diverged from its record at step {step}: {name} was {recorded!r} "
                f"and is now {value!r}. Nothing was attached or saved.{causes}"
            )
        self.matched += 1

    def is_new(self, step: int, name: str) -> bool:
        """Whether the run did not have this metric yet at this step."""
        known_from = self._known_from.get(name, lineage.OPEN_END)
        return self._covers(step, name) and step <= known_from and not self._on_record(step, name)

    def _covers(self, step: int, name: str) -> bool:
        return step > self._base and not name.startswith(MACHINE_METRICS)

    def _on_record(self, step: int, name: str) -> list[float]:
        if step < self._known_from.get(name, lineage.OPEN_END):
            return []
        if name not in self._curves:
            parts = ((self._folder.points_in(JournalId(one.attempt), name), one) for one in self._segments)
            curve = lineage.join(parts)
            self._curves[name] = curve.take(np.argsort(curve.steps, kind="stable"))
        return lineage.cut(self._curves[name], step, step).values.tolist()


class ComparingRecorder:
    """Checks each point against the record, and then passes it on."""

    def __init__(self, comparison: Comparison, inner: Recorder) -> None:
        self._comparison = comparison
        self._inner = inner

    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        numbers = [float(value) for value in values]
        for name, number in zip(names, numbers, strict=True):
            self._comparison.check(step, check_metric_name(name), number)
        self._inner.record(step, names, numbers, True, when)

    def record_at(self, step: int, name: str, value: float, at: int | None) -> int | None:
        return self._inner.record_at(step, name, value, at)

    def add_artifact(self, step: int, name: str, content: bytes | Path, **details: Any) -> None:
        self._inner.add_artifact(step, name, content, **details)
