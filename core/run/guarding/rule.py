"""Whether a value is bad, given the values before it."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

WINDOW = 256
_FEWEST = 10


class Finding(NamedTuple):
    cause: Literal["non-finite", "spike"]
    usual: float | None  # The median of the values before, if there are any.


def judge(value: float, history: Sequence[float]) -> Finding | None:
    """What is wrong with `value`, if anything. `history` has up to `WINDOW` earlier finite values, oldest first."""
    if not math.isfinite(value):
        return Finding("non-finite", sorted(history)[len(history) // 2] if history else None)
    if len(history) < _FEWEST:
        return None
    for earlier in reversed(history):
        if value <= earlier:
            return None
    ordered = sorted(history)
    usual = ordered[len(ordered) // 2]
    top = ordered[-1]
    margin = max(10 * (top - usual), abs(top) / 2)
    if margin > 0 and value > top + margin:
        return Finding("spike", usual)
    return None
