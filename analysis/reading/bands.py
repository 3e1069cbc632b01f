"""The mean and the spread of several runs' curves, such as those of different seeds."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from milepost.analysis.reading.curves import Curve
from milepost.core.errors import UsageError
from milepost.core.store.journal.blocks import Floats, Integers


@dataclass(frozen=True, eq=False)
class Band:
    """A metric's mean and spread over several runs, as NumPy arrays.

    Attributes:
        x: The places on the axis: the points of the sparsest run. Denser runs are interpolated there.
        mean: The mean of the runs that have a finite value there.
        std: Their sample standard deviation, which is NaN where fewer than two runs count.
        low: The least of their values.
        high: The greatest of their values.
        count: How many runs count there. A mean can improve just because the worst run has ended.
    """

    x: Integers | Floats
    mean: Floats
    std: Floats
    low: Floats
    high: Floats
    count: Integers

    def __len__(self) -> int:
        return len(self.x)


def band(curves: Iterable[Curve]) -> Band:
    """Taken at the points of the sparsest curve that covers each stretch, where denser ones are interpolated.

    No curve is carried beyond its ends or across a value that is not finite: `count` falls there.
    """
    filled = [curve for curve in map(Curve.placed, curves) if len(curve)]
    if not filled:
        raise UsageError("a band needs at least one curve with points")
    axes = {curve.axis for curve in filled}
    if len(axes) > 1:
        raise UsageError(f"the curves of a band must share their axis, but these have {' and '.join(sorted(axes))}")
    lines = [_line(curve) for curve in filled]
    x = _grid([places for places, _ in lines])
    values = np.array([np.interp(x, *line, left=np.nan, right=np.nan) for line in lines])
    count = np.isfinite(values).sum(0)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.nansum(values, 0) / count
        std = np.sqrt(np.nansum((values - mean) ** 2, 0) / np.where(count > 1, count - 1, np.nan))
    return Band(x, mean, std, np.fmin.reduce(values), np.fmax.reduce(values), count)


def _line(curve: Curve) -> tuple[np.ndarray, Floats]:
    """Ascending places, each with its last value."""
    order = np.argsort(curve.x, kind="stable")
    x = curve.x[order]
    values = curve.values[order]
    last = np.r_[x[1:] != x[:-1], True]
    return x[last], np.where(np.isfinite(values), values, np.nan)[last]


def _sparsest_first(x: np.ndarray) -> tuple[float, float, float]:
    if len(x) == 1:
        return -np.inf, x[0], x[-1]
    return -np.median(np.diff(x)), x[0], x[-1]


def _grid(places: list[np.ndarray]) -> np.ndarray:
    sparsest_first = sorted(places, key=_sparsest_first)
    parts = []
    for index, x in enumerate(sparsest_first):
        for sparser in sparsest_first[:index]:
            x = x[(x < sparser[0]) | (x > sparser[-1])]
        parts.append(x)
    return np.sort(np.concatenate(parts))
