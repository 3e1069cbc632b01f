"""Keeping the run out of a copy of the trainer.

A data module holds its trainer. So whatever pickles one of its methods takes the trainer along: a loader for workers
that are not forked, or `datasets.map`. Each thing that we put on a trainer is pickled as what Lightning had there.
"""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from milepost.adapters import wraps


class Wraps(wraps.Wraps):
    def replace(self, target: Any, name: str, value: Any) -> None:
        if callable(value):
            value = _Method(target, name, value)
        super().replace(target, name, value)

    def __reduce__(self) -> Any:
        return Wraps, ()


class _Method:
    def __init__(self, target: Any, name: str, function: Callable[..., Any]) -> None:
        update_wrapper(self, getattr(target, name), updated=())
        self._place = target, name
        self._function = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> Any:
        return getattr, self._place  # The copy has no attributes of its own by then, so this finds its class's method.


def reduced_to(kind: type, target: Any, **changes: Any) -> Any:
    """For the `__reduce__` of a subclass that we have made of Lightning's `kind`."""
    return object.__new__, (kind,), vars(target) | changes
