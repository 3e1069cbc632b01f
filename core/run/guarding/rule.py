"""Whether a value is bad, given the values before it.

A spike lies several times as far above the median as any of those values has strayed from it. Unlike a count of
standard deviations, that does not take the noise to be Gaussian: what a curve has done before, it may do again.
"""

import math
from collections.abc import Sequence
from itertools import islice
from statistics import median_high
from typing import Literal, NamedTuple

WINDOW = 256

_FEWEST = 10  # With fewer values, nothing finite is a spike.
_RECENT = 20  # These give the level that the curve has now.
_LEAST_RISE = 0.2  # Over each recent value, as a share of the spike's own size.
_LEAST_FACTOR = 4
_GREATEST_FACTOR = 1000


class Finding(NamedTuple):
    cause: Literal["non-finite", "spike"]
    usual: float | None  # The median of the recent values, if there are any.


def judge(value: float, history: Sequence[float]) -> Finding | None:
    """What is wrong with `value`, if anything. `history` is up to `WINDOW` finite values before it, oldest first."""
    if not math.isfinite(value):
        usual = _level(history) if history else None
        return Finding("non-finite", usual)
    # Nearly every healthy value leaves here, after a comparison or two. This also spares a curve that is so smooth
    # that any small step would stand out.
    close = value - _LEAST_RISE * abs(value)
    for earlier in islice(reversed(history), _RECENT):
        if earlier >= close:
            return None
    if value > limit(history):
        return Finding("spike", _level(history))
    return None


def limit(history: Sequence[float]) -> float:
    """What a spike must exceed. It is infinite while the history is too short, or all zeros."""
    if len(history) < _FEWEST:
        return math.inf
    values = sorted(_after_descent(history))
    median = values[len(values) // 2]
    distances = sorted([abs(value - median) for value in values])
    farthest = distances[-1]
    if farthest == 0:
        if median == 0:
            return math.inf
        return median + _LEAST_FACTOR * abs(median)  # A constant has no scale but its own size.

    # Where the farthest value stands out from nine in ten, the tail is heavy, and the next record may be much greater.
    # For 256 values of Gaussian noise, this is about the least factor.
    heavy_tail = _ratio(farthest, distances[len(values) * 9 // 10 - 1]) ** 2
    # A few values have not shown their tail yet, least of all if they already lean upward. This adds 20 or more for
    # 10 values, and fades beyond 50.
    leaning = max(1, _ratio(values[-1] - median, median - values[0]))
    unseen_tail = 2000 * leaning / len(values) ** 2
    return median + farthest * min(max(_LEAST_FACTOR, heavy_tail) + unseen_tail, _GREATEST_FACTOR)


def _level(history: Sequence[float]) -> float:
    return median_high(islice(reversed(history), _RECENT))


def _after_descent(history: Sequence[float]) -> list[float]:
    """The values since the curve first came down to its level. The high ones at the start would hide a spike."""
    level = _level(history)
    start = next(index for index, value in enumerate(history) if value <= level)
    return list(history)[min(start, len(history) - _FEWEST) :]


def _ratio(distance: float, unit: float) -> float:
    if distance >= _GREATEST_FACTOR * unit:  # The unit may be zero.
        return _GREATEST_FACTOR
    return distance / unit
