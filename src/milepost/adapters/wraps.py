"""Wrapping a method of one of a framework's objects, for a moment that it has no hook for."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

_ABSENT = object()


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
