"""The two ways in which the adapter reaches into Lightning: finding its classes, and wrapping an object's method."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

_ABSENT = object()


def part_of(trainer: Any, module: str = "") -> Any:
    """A module such as `callbacks`, from the one of Lightning's two packages that this trainer is of."""
    is_copy = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    package = "pytorch_lightning" if is_copy else "lightning.pytorch"
    return importlib.import_module(f"{package}.{module}".rstrip("."))


def callbacks_of_kind(trainer: Any, *kinds: str) -> list[Any]:
    """Those that derive from Lightning's callbacks of these names, which an older version need not have."""
    classes = tuple(getattr(part_of(trainer, "callbacks"), kind, ()) for kind in kinds)
    return [one for one in trainer.callbacks if isinstance(one, classes)]


class Wraps(ExitStack):
    """Wrappers on single objects, never on a class. Closing takes them off."""

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the plain method, and then its arguments."""
        plain = getattr(target, name)
        self.replace(target, name, update_wrapper(partial(wrapper, plain), plain, updated=()))

    def replace(self, target: Any, name: str, value: Any) -> None:
        before = vars(target).get(name, _ABSENT)
        vars(target)[name] = value
        if before is _ABSENT:
            self.callback(vars(target).pop, name, None)
        else:
            self.callback(vars(target).__setitem__, name, before)
