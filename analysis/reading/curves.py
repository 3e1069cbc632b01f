"""The points of one metric, and smoothing and thinning them."""

from dataclasses import dataclass, replace

import numpy as np

from milepost.core.errors import UsageError
from milepost.core.store.journal.blocks import Floats, Integers
from milepost.core.store.journal.thinning import thin


@dataclass(frozen=True, eq=False)
class Curve:
    """The points of one metric, in the order of their steps, as NumPy arrays.

    Attributes:
        steps: The step of each point.
        values: The value of each point, as float64.
        times: When each point was logged, in seconds since the epoch.
        x: Where each point lies on the axis that you asked for.
        attempt: In an abandoned tail, the number of the attempt that logged it. Otherwise None.
    """

    name: str
    steps: Integers
    values: Floats
    times: Floats
    x: Integers | Floats  # Where each point lies on `axis`.
    axis: str = "step"
    attempt: int | None = None  # Of an abandoned tail: the attempt that logged it.

    def __len__(self) -> int:
        return len(self.steps)

    def smooth(self, weight: float) -> "Curve":
        """The debiased exponential average, as in TensorBoard: a value that lies k points back counts `weight ** k`.

        `weight` is from 0 to just under 1. NaN and infinity stay where they are and do not enter the mean.
        """
        check_weight(weight)
        if not weight:
            return self
        import pandas as pd

        finite = np.isfinite(self.values)
        values = self.values.copy()
        values[finite] = pd.Series(values[finite]).ewm(alpha=1 - weight, adjust=True).mean().to_numpy()
        return replace(self, values=values)

    def thin(self, max_points: int | None) -> "Curve":
        """At most `max_points` of the points. To smooth too, smooth first.

        It keeps both ends, and the lowest, the highest and the first non-finite value of each range of steps.
        """
        if max_points is None:
            return self
        return self._take(thin(self.steps, self.values, max_points))

    def placed(self) -> "Curve":
        """Without the points that have no place on the axis, since its curve began after them."""
        has_place = np.isfinite(self.x)
        return self if has_place.all() else self._take(has_place)

    def _take(self, kept: np.ndarray) -> "Curve":
        return replace(self, steps=self.steps[kept], values=self.values[kept], times=self.times[kept], x=self.x[kept])


def check_weight(weight: float) -> None:
    if not 0 <= weight < 1:
        raise UsageError(f"a smoothing weight must be at least 0 and less than 1, such as 0.9, not {weight}")
