"""Several logged values on their way to becoming one point."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from milepost.core.errors import UsageError
from milepost.core.run.recording.values import Scalar

REDUCTIONS = ("mean", "sum", "min", "max", "last")


def reduction_name(metric: str, reduce_fx: Any) -> str:
    """The name of a reduction given as text or, as in Lightning, as `torch.max` and the like."""
    name = getattr(reduce_fx, "__name__", None)
    if isinstance(reduce_fx, str):
        name = reduce_fx.lower()
    if name == "avg":
        return "mean"
    if name not in REDUCTIONS:
        raise UsageError(f"cannot log {metric!r} with reduce_fx={reduce_fx!r}: use one of {', '.join(REDUCTIONS)}")
    return str(name)


class Reduction:
    """A running reduction in float64. Values and weights that are on a GPU stay there."""

    __slots__ = ("kind", "value", "weight")

    def __init__(self, kind: str, value: Scalar, weight: Scalar) -> None:
        self.kind = kind
        self.value = value
        self.weight = weight

    def add(self, value: Scalar, weight: Scalar) -> None:
        old = self.value
        total = self.weight + weight
        if self.kind == "mean":
            if isinstance(total, torch.Tensor):
                self.value = _mean_on_device(old, self.weight, value, weight, total)
            elif not self.weight:  # An empty batch's mean is NaN, and must count for nothing.
                self.value = value
            # A value that repeats, such as a learning rate, must come out with the same bits.
            elif weight and not (isinstance(old, float) and isinstance(value, float) and old == value):
                self.value = (old * self.weight + value * weight) / total
        elif self.kind == "sum":
            self.value = old + value
        elif self.kind == "last":
            self.value = value
        else:
            self.value = _extreme(self.kind, old, value)
        self.weight = total


def _mean_on_device(old: Scalar, old_weight: Scalar, new: Scalar, weight: Scalar, total: torch.Tensor) -> torch.Tensor:
    """What `Reduction.add` makes of a mean, without reading a weight."""

    def on_device(number: Scalar) -> torch.Tensor:
        if isinstance(number, torch.Tensor):
            return number
        return torch.full_like(total, number)

    old, old_weight, new, weight = map(on_device, (old, old_weight, new, weight))
    mean = (old * old_weight + new * weight) / total
    return new.where(old_weight == 0, old.where((weight == 0) | (old == new), mean))


def _extreme(kind: str, one: Scalar, other: Scalar) -> Scalar:
    """The minimum or maximum; NaN if either is, where Python's would depend on the order."""
    if isinstance(one, torch.Tensor):
        if kind == "min":
            return one.clamp(max=other)
        return one.clamp(min=other)
    if isinstance(other, torch.Tensor):
        return _extreme(kind, other, one)
    if math.isnan(one) or math.isnan(other):
        return math.nan
    if kind == "min":
        return min(one, other)
    return max(one, other)


def merged(parts: Iterable[Mapping[str, Reduction]]) -> dict[str, Reduction]:
    """Each name reduced over the parts that have it, in their order."""
    total: dict[str, Reduction] = {}
    for part in parts:
        for name, one in part.items():
            if name in total:
                total[name].add(one.value, one.weight)
            else:
                total[name] = Reduction(one.kind, one.value, one.weight)
    return total
