"""Finding the first NaN or infinity of each curve, in the rows that the journal's thread has just written."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from milepost.core.store.journal.rows import Layout, Rows
from milepost.core.store.volatile import is_volatile

# A loss scaler finds its scale by overflowing. It starts at 2**16, and halves that each time.
GRADIENT_STREAK = 20
_GRADIENT = re.compile(r"grad(?!e|ua)|g_?norm|total_norm", re.IGNORECASE)
_RECORD_SO_FAR = re.compile(r"best|lowest|highest|(?<![a-z])(?:min|max)(?![a-z])", re.IGNORECASE)


class NonFinite(NamedTuple):
    step: int
    curve: str
    value: float


class NonFiniteWatch:
    """Calls `report` with the curves that have gone bad, the earliest first. Those in `reported` are passed over."""

    def __init__(self, reported: Iterable[str], report: Callable[[list[NonFinite]], None]) -> None:
        self._reported = set(reported)
        self._report = report
        self._was_finite: set[str] = set()
        self._streaks: Counter[str] = Counter()

    def __call__(self, layouts: Mapping[int, Layout], data: bytes) -> None:
        # Keys and steps, read as floats, are finite. So a healthy run's rows need not be taken apart.
        if not self._streaks and np.isfinite(np.frombuffer(data, "<f8")).all():
            for layout in layouts.values():
                self._was_finite.update(layout.names)
            return
        found = []
        for name, points in Rows(layouts, data).to_block(0, sealed=False).points():
            if name in self._reported or is_volatile(name):
                continue
            index = self._first_bad(name, points.values)
            if index is not None:
                found.append(NonFinite(int(points.steps[index]), name, float(points.values[index])))
                self._reported.add(name)
                del self._streaks[name]
        if found:
            self._report(sorted(found))

    def _first_bad(self, name: str, values: np.ndarray) -> int | None:
        if np.isfinite(values).all():
            values = values[:1]  # One says as much as all.
        needed = GRADIENT_STREAK if _GRADIENT.search(name) else 1
        for index, value in enumerate(values.tolist()):
            if math.isfinite(value):
                self._was_finite.add(name)
                del self._streaks[name]
            elif name in self._was_finite or not _is_starting_value(name, value):
                self._streaks[name] += 1
                if self._streaks[name] >= needed:
                    return index
        return None


def _is_starting_value(name: str, value: float) -> bool:
    """Whether a curve may begin so, as `best` does, or the perplexity of a new model."""
    if _RECORD_SO_FAR.search(name):
        return True
    return math.isinf(value) and "loss" not in name.lower() and not _GRADIENT.search(name)
