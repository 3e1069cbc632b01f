"""Choosing the few points of a long curve that draw the same picture, one-step spikes included."""

import numpy as np
from numpy.typing import NDArray

from milepost.core.errors import UsageError

Indices = NDArray[np.intp]


def thin(steps: np.ndarray, values: np.ndarray, max_points: int) -> Indices:
    """The ascending indices of at most `max_points` points of a curve that is sorted by step.

    A curve that is short enough stays whole. Otherwise it keeps `extremes` of equally wide ranges of steps.
    """
    if max_points < 5:
        raise UsageError(f"a curve cannot be thinned to fewer than 5 points, and {max_points} were asked for")
    if len(steps) <= max_points:
        return np.arange(len(steps))
    per_bucket = 2 if np.isfinite(values).all() else 3
    count = (max_points - 2) // per_bucket
    offsets = steps.astype(np.float64) - float(steps[0])
    buckets = np.minimum((offsets * (count / (offsets[-1] or 1))).astype(np.int64), count - 1)
    return extremes(buckets, values)


def extremes(buckets: np.ndarray, values: np.ndarray) -> Indices:
    """The ascending indices of both ends, and of each bucket's lowest, highest and first non-finite value.

    `buckets` gives each point's bucket, in ascending order. Of equal values the first is kept, so reducing a
    curve piece by piece gives the same points as reducing it at once.
    """
    if not len(values):
        return np.arange(0)
    starts = np.flatnonzero(np.r_[True, buckets[1:] != buckets[:-1]])
    lengths = np.diff(starts, append=len(values))
    finite = np.isfinite(values)
    usable = values if finite.all() else np.where(finite, values, np.nan)
    lowest, highest = (usable == np.repeat(pick.reduceat(usable, starts), lengths) for pick in (np.fmin, np.fmax))
    keep = np.zeros(len(values), bool)
    keep[[0, -1]] = True
    for wanted in (lowest, highest, ~finite):
        found = np.flatnonzero(wanted)
        if len(found):
            is_first_in_bucket = np.r_[True, buckets[found[1:]] != buckets[found[:-1]]]
            keep[found[is_first_in_bucket]] = True
    return np.flatnonzero(keep)
