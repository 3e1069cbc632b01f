"""Nested dicts as slashed names: `{"train": {"loss": 1}}` is logged as `train/loss`."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any

from milepost.core.errors import UsageError

MAX_DEPTH = 16

Complain = Callable[[str, UsageError], None]  # It is given the name of what cannot be logged, and why.


def refuse(name: str, error: UsageError) -> None:
    raise error


def is_nested(values: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, Mapping) for value in values.values())


def flat_metrics(values: Mapping[Any, Any], complain: Complain = refuse) -> dict[str, Any]:
    """If `complain` returns, what it was told of is left out. Of two values with one name, that is the second."""
    if not hasattr(values, "items"):
        raise UsageError(f"log() takes a dict of names and values, not a {type(values).__name__}")
    flat = {}
    for name, value in _leaves(values, "", (), complain):
        if name in flat:
            complain(name, UsageError(f"cannot log {name!r:.200} twice in one call: two of its keys give that name"))
        else:
            flat[name] = value
    return flat


def _leaves(
    values: Mapping[Any, Any], prefix: str, outer: tuple[int, ...], complain: Complain
) -> Iterator[tuple[str, Any]]:
    outer = (*outer, id(values))
    for key, value in values.items():
        problem = None
        if isinstance(key, str):
            name = prefix + key
        else:
            name = f"{prefix}{key}"
            if not (prefix and isinstance(key, Integral | float)):  # Such as the index of a class, or a threshold.
                problem = f"its key is a {type(key).__name__}, not text"
        if problem is None and not isinstance(value, Mapping):
            yield name, value
            continue
        if id(value) in outer:
            problem = "that dict holds itself"
        elif len(outer) >= MAX_DEPTH:
            problem = f"dicts may lie at most {MAX_DEPTH} deep"
        if problem is None:
            yield from _leaves(value, f"{name}/", outer, complain)
        else:
            complain(name, UsageError(f"cannot log {name!r:.200}: {problem}"))
