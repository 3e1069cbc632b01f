"""Curves reduced to the few thousand points that a panel shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from milepost.analysis.reading.bands import band
from milepost.analysis.reading.curves import Curve
from milepost.core.store.journal.blocks import Floats
from milepost.core.store.journal.thinning import thin

MAX_POINTS = 4000  # Several for each column of pixels in a panel.
LARGEST = 1e100  # Matplotlib's axis arithmetic overflows on what a diverging run can reach.
SCHEDULES = ("ema/", "ct_schedule/", "lr/")
FEW_POINTS = 25
_MAX_CROSSES = 100
_BAND_STRETCHES = 500


class Line(NamedTuple):
    x: np.ndarray
    y: Floats


class Envelope(NamedTuple):
    x: np.ndarray
    low: Floats
    high: Floats


@dataclass(frozen=True)
class Trace:
    """`points` has NaN where a value cannot be drawn. `trend` is drawn over them."""

    points: Line
    trend: Line | None = None
    envelope: Envelope | None = None
    tails: Sequence[Line] = ()


EMPTY = Trace(Line(np.empty(0), np.empty(0)))


def trace(curve: Curve, smooth: float | None, since: int = 0) -> Trace:
    """The curve from step `since` on. Without a weight to `smooth` by, a noisy one gets its local means."""
    start = int(np.searchsorted(curve.steps, since)) if since else 0
    x, values = curve.x[start:], curve.values[start:]
    trend = None
    if smooth and _smoothable(curve):
        trend = reduced(x, curve.smooth(smooth).values[start:])
    elif smooth is None and _smoothable(curve):
        good = _drawable(values)
        trend = _local_means(x[good], values[good]) if _is_noisy(values[good]) else None
    return Trace(reduced(x, values), trend)


def band_trace(curves: Sequence[Curve], smooth: float | None) -> Trace:
    """The curves' mean inside their range. A value that is not finite in any of them leaves a gap."""
    spread = band([one.smooth(smooth) if smooth and _smoothable(one) else one for one in curves])
    bad = np.concatenate([one.x[~np.isfinite(one.values)] for one in curves])
    x, mean = np.r_[spread.x, bad], np.r_[spread.mean, np.full(len(bad), np.nan)]
    order = np.argsort(x, kind="stable")
    starts = np.unique(np.linspace(0, len(spread) - 1, _BAND_STRETCHES).astype(int))
    low, high = np.fmin.reduceat(spread.low, starts), np.fmax.reduceat(spread.high, starts)
    envelope = Envelope(spread.x[starts], *(np.where(_drawable(edge), edge, np.nan) for edge in (low, high)))
    return Trace(reduced(x[order], mean[order]), envelope=envelope)


def reduced(x: np.ndarray, values: Floats) -> Line:
    drawable = _drawable(values)
    good, bad = np.flatnonzero(drawable), np.flatnonzero(~drawable)
    along = x[good] if (x[1:] >= x[:-1]).all() else good  # A curve as the axis may turn back.
    shown = np.union1d(good[thin(along, values[good], MAX_POINTS)], bad[sparse(x[bad], _MAX_CROSSES)])
    return Line(x[shown], np.where(drawable[shown], values[shown], np.nan))


def sparse(x: np.ndarray, count: int, width: float | None = None) -> np.ndarray:
    """The indices of the first place in each of `count` stretches of `width`, so that a lone place is always kept."""
    if len(x) <= (1 if width else count):
        return np.arange(len(x))
    stretches = np.floor((x - x.min()) * (count / (width or np.ptp(x) or 1)))
    return np.sort(np.unique(stretches, return_index=True)[1])


def _smoothable(curve: Curve) -> bool:
    """A schedule has no noise, and the mean of a few scores would lag far behind them."""
    return len(curve) > FEW_POINTS and not curve.name.startswith(SCHEDULES)


def _drawable(values: Floats) -> np.ndarray:
    return np.abs(values) <= LARGEST  # False for NaN too.


def _is_noisy(values: Floats) -> bool:
    """Whether neighbouring points differ so much that the line would be a band, and hide other runs."""
    if len(values) < 60:
        return False
    head = values[:100_000]
    low, high = np.percentile(head, [10, 90])
    return bool(np.median(np.abs(np.diff(head))) > 0.03 * (high - low))


def _local_means(x: np.ndarray, values: Floats) -> Line:
    starts = np.linspace(0, len(values), min(len(values) // 6, 100), endpoint=False).astype(int)
    counts = np.diff(starts, append=len(values))
    return Line(np.add.reduceat(x, starts) / counts, np.add.reduceat(values, starts) / counts)
