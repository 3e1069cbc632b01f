"""The batch that Lightning has read ahead from a loader without a length, in a form that a checkpoint can hold."""

import dataclasses
import sys
from collections import UserDict
from collections.abc import Mapping
from functools import reduce
from typing import Any

from milepost.core.errors import StateError

_CLASS = "class of a batch"


def taken_apart(batch: Any) -> Any:
    """Named tuples, dataclasses and the `UserDict` of a tokenizer become dicts that name their class."""
    kind = type(batch)
    if kind in (list, tuple):
        return kind(map(taken_apart, batch))
    if kind is dict:
        return {key: taken_apart(value) for key, value in batch.items()}
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        parts = batch._asdict()
    elif dataclasses.is_dataclass(kind):
        parts = {field.name: getattr(batch, field.name) for field in dataclasses.fields(kind)}
    elif issubclass(kind, UserDict):
        parts = batch.data
    else:
        return batch
    return {_CLASS: (kind.__module__, kind.__qualname__), "parts": taken_apart(dict(parts))}


def put_together(stored: Any) -> Any:
    if type(stored) in (list, tuple):
        return type(stored)(map(put_together, stored))
    if type(stored) is not dict:
        return stored
    if _CLASS not in stored:
        return {key: put_together(value) for key, value in stored.items()}
    module, name = stored[_CLASS]
    return _instance(module, name, put_together(stored["parts"]))


def _instance(module: str, name: str, parts: Mapping[str, Any]) -> Any:
    """Nothing is imported for it, and no class of another sort is made."""
    kind: Any = reduce(lambda holder, part: getattr(holder, part, None), name.split("."), sys.modules.get(module))
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind._make(parts.values())  # type: ignore[attr-defined]
    if isinstance(kind, type) and issubclass(kind, UserDict):
        return kind(parts)
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        raise StateError(f"the checkpoint has a batch of the class {module}.{name}, which this launch does not have")
    batch: Any = object.__new__(kind)
    for field, value in parts.items():
        object.__setattr__(batch, field, value)  # It may be frozen.
    return batch
