"""Curves reduced to the few thousand points that a panel shows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from milepost.analysis.reading.bands import band
from milepost.analysis.reading.curves import Curve
from milepost.analysis.reading.run import Run
from milepost.core.store.journal.blocks import Floats
from milepost.core.store.journal.thinning import thin

MAX_POINTS = 4000  # Several for each column of pixels in a panel.
LARGEST = 1e100  # Matplotlib's axis arithmetic overflows on what a diverging run can reach.
SCHEDULES = ("ema/", "ct_schedule/", "lr/")
COUNTS = ("ct_schedule/stage", "grad_clip/skipped_steps")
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


class Window(NamedTuple):
    """The stretch of the axis that is shown, and the most points that a line gets in it."""

    start: float = -math.inf
    stop: float = math.inf
    points: int = MAX_POINTS

    def around(self, x: np.ndarray) -> slice:
        """From the point before the window to the point after it, so that a line reaches its edges."""
        if (self.start, self.stop) == (-math.inf, math.inf):
            return slice(None)
        touches = (np.fmax(x[:-1], x[1:]) >= self.start) & (np.fmin(x[:-1], x[1:]) <= self.stop)
        lines = np.flatnonzero(touches)
        if not len(lines):
            return slice(int(len(x) == 1 and self.start <= x[0] <= self.stop))
        return slice(lines[0], lines[-1] + 2)


WHOLE = Window()


def trace_of_all(curves: Sequence[Curve], smooth: float | None, since: int = 0, window: Window = WHOLE) -> Trace:
    """A band for several curves, and a line for one."""
    if len(curves) > 1:
        return band_trace(curves, smooth, window)
    if curves:
        return trace(curves[0], smooth, since, window)
    return EMPTY


def trace(curve: Curve, smooth: float | None, since: int = 0, window: Window = WHOLE) -> Trace:
    """The curve from step `since` on. Without a weight to `smooth` by, a noisy one gets its local means."""
    start = int(np.searchsorted(curve.steps, since)) if since else 0
    x = curve.x[start:]
    values = curve.values[start:]
    trend = None
    if smooth and _smoothable(curve):
        trend = reduced(x, curve.smooth(smooth).values[start:], window)
    elif smooth is None and _smoothable(curve):
        shown = window.around(x)
        good = _only_drawable(x[shown], values[shown])
        if _is_noisy(good.y):
            trend = _local_means(*good)
    return Trace(reduced(x, values, window), trend)


def band_trace(curves: Sequence[Curve], smooth: float | None, window: Window = WHOLE) -> Trace:
    """The curves' mean inside their range. A value that is not finite in any of them leaves a gap."""
    smoothed = [_smoothed(one, smooth) for one in curves]
    spread = band(smoothed)
    bad = np.concatenate([one.x[~np.isfinite(one.values)] for one in curves])
    x = np.r_[spread.x, bad]
    mean = np.r_[spread.mean, np.full(len(bad), np.nan)]
    order = np.argsort(x, kind="stable")
    shown = window.around(spread.x)
    places = spread.x[shown]
    if not len(places):
        return EMPTY
    starts = np.unique(np.linspace(0, len(places) - 1, _BAND_STRETCHES).astype(int))
    low = np.fmin.reduceat(spread.low[shown], starts)
    high = np.fmax.reduceat(spread.high[shown], starts)
    borders = places[starts]
    for one in smoothed:
        if not np.array_equal(one.x, spread.x):  # The band is taken at the sparsest curve's points, and misses spikes.
            own = _only_drawable(*reduced(one.x, one.values, window))
            stretches = np.maximum(np.searchsorted(borders, own.x, "right") - 1, 0)
            np.fmin.at(low, stretches, own.y)
            np.fmax.at(high, stretches, own.y)
    envelope = Envelope(borders, *(np.where(_drawable(edge), edge, np.nan) for edge in (low, high)))
    return Trace(reduced(x[order], mean[order], window), envelope=envelope)


def tails_of(run: Run, curve: Curve) -> list[Curve]:
    """The abandoned tails of the run's `curve`. What made the guard go back is NaN where it would set the scale."""
    tails = [tail.placed() for tail in run.tails(curve.name, curve.axis)]
    sound_until = {one.number: one.goes_back_to for one in run.attempts if one.goes_back_to is not None}
    is_sound = [tail.steps <= sound_until.get(tail.attempt or 0, math.inf) for tail in tails]
    usual = np.concatenate([curve.values, *(tail.values[sound] for tail, sound in zip(tails, is_sound, strict=True))])
    usual = usual[_drawable(usual)]
    if not sound_until or not len(usual):
        return tails
    # There is room for a trend to go on, on a linear scale and on a logarithmic one.
    room = np.ptp(usual) / 2
    low = usual.min() - room
    if usual.min() > 0:
        low = max(low, usual.min() / 2)
    high = usual.max() + room
    return [
        replace(tail, values=np.where(sound | ((tail.values >= low) & (tail.values <= high)), tail.values, np.nan))
        for tail, sound in zip(tails, is_sound, strict=True)
    ]


def reduced(x: np.ndarray, values: Floats, window: Window = WHOLE) -> Line:
    inside = window.around(x)
    x = x[inside]
    values = values[inside]
    along = x
    if not (x[1:] >= x[:-1]).all():  # A curve as the axis may turn back.
        along = np.arange(len(x))
    drawable = _drawable(values)
    if drawable.all():
        shown = thin(along, values, window.points)
        return Line(x[shown], values[shown])
    good = np.flatnonzero(drawable)
    bad = np.flatnonzero(~drawable)
    shown = np.union1d(good[thin(along[good], values[good], window.points)], bad[sparse(x[bad], _MAX_CROSSES)])
    return Line(x[shown], np.where(drawable[shown], values[shown], np.nan))


def dotted(values: Floats) -> np.ndarray:
    """Which points get a dot: all of a few, and else those between two gaps, to which no line leads."""
    gaps = np.r_[True, np.isnan(values), True]
    return ~gaps[1:-1] & ((gaps[:-2] & gaps[2:]) | (len(values) <= FEW_POINTS))


def is_logarithmic(name: str, lines: Sequence[Floats], asked: bool | None) -> bool:
    """As `asked`, if there is anything to draw so. By default, where positive values span a factor of 20."""
    values = np.concatenate([np.empty(0), *lines])
    finite = values[np.isfinite(values)]
    if not len(finite) or finite.max() < 1 / LARGEST or name in COUNTS:
        return False
    if asked is not None:
        return asked
    is_counter = all(len(line) > FEW_POINTS and (np.diff(line) >= 0).all() for line in lines)
    if name.startswith(("ema/", "ct_schedule/")) or (is_counter and np.median(finite) > finite.max() / 20):
        return False
    return bool(finite.min() >= 1 / LARGEST and finite.max() > 20 * finite.min())


def sparse(x: np.ndarray, count: int, width: float | None = None) -> np.ndarray:
    """The indices of the first place in each of `count` stretches of `width`, so that a lone place is always kept."""
    if len(x) <= 1 or (not width and len(x) <= count):
        return np.arange(len(x))
    stretches = np.floor((x - x.min()) * (count / (width or np.ptp(x) or 1)))
    return np.sort(np.unique(stretches, return_index=True)[1])


def _smoothable(curve: Curve) -> bool:
    """A schedule has no noise, and the mean of a few scores would lag far behind them."""
    return len(curve) > FEW_POINTS and not curve.name.startswith(SCHEDULES)


def _smoothed(curve: Curve, weight: float | None) -> Curve:
    if weight and _smoothable(curve):
        return curve.smooth(weight)
    return curve


def _drawable(values: Floats) -> np.ndarray:
    return np.abs(values) <= LARGEST  # False for NaN too.


def _only_drawable(x: np.ndarray, values: Floats) -> Line:
    good = _drawable(values)
    if good.all():
        return Line(x, values)
    return Line(x[good], values[good])


def _is_noisy(values: Floats) -> bool:
    """Whether neighbouring points differ so much that the line would be a band, and hide other runs."""
    if len(values) < 60:
        return False
    sample = np.linspace(0, len(values) - 2, min(len(values) - 1, 1000)).astype(int)
    low, high = np.percentile(values[sample], [10, 90])
    return bool(np.median(np.abs(values[sample + 1] - values[sample])) > 0.03 * (high - low))


def _local_means(x: np.ndarray, values: Floats) -> Line:
    starts = np.linspace(0, len(values), min(len(values) // 6, 100), endpoint=False).astype(int)
    counts = np.diff(starts, append=len(values))
    return Line(np.add.reduceat(x, starts) / counts, np.add.reduceat(values, starts) / counts)
