"""Configs and Sacred's `info` as plain JSON data, and the differences between two such values."""

import argparse
import dataclasses
import enum
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from milepost.core.errors import UsageError
from milepost.core.store.redaction import redact_data

MAX_DEPTH = 32
MAX_BYTES = 4 * 2**20


class _Absent:
    def __repr__(self) -> str:
        return "(not set)"


ABSENT = _Absent()


class Difference(NamedTuple):
    key: str
    old: Any
    new: Any


def to_plain(value: Any, what: str) -> Any:
    """`value` as JSON data without secrets. An object that has no such form is stored as its text."""
    budget = MAX_BYTES

    def convert(item: Any, depth: int) -> Any:
        nonlocal budget
        budget -= len(item) if isinstance(item, str) else 4
        if depth > MAX_DEPTH or budget < 0:
            raise UsageError(f"{what} is larger than {MAX_BYTES >> 20} MiB or nested deeper than {MAX_DEPTH} levels")
        if isinstance(item, enum.Enum):
            return item.name
        if isinstance(item, type):
            return f"{item.__module__}.{item.__qualname__}"
        if isinstance(item, np.generic | np.ndarray) or type(item).__name__ == "Tensor":
            return convert(item.tolist(), depth + 1)
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, Mapping):
            return {str(key): convert(entry, depth + 1) for key, entry in item.items()}
        if isinstance(item, list | tuple | set | frozenset):
            entries = sorted(item, key=repr) if isinstance(item, set | frozenset) else item
            return [convert(entry, depth + 1) for entry in entries]
        if isinstance(item, argparse.Namespace) or type(item).__name__ == "SimpleNamespace":
            return convert(vars(item), depth)
        if dataclasses.is_dataclass(item):
            return convert({field.name: getattr(item, field.name) for field in dataclasses.fields(item)}, depth)
        if hasattr(item, "model_dump"):
            return convert(item.model_dump(), depth)
        # An address differs from launch to launch, and would read as a changed config.
        return os.fspath(item) if isinstance(item, os.PathLike) else re.sub(r" at 0x[0-9a-f]+", "", str(item))

    return redact_data(convert(value, 0))


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of a nested config, under dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            leaves.update(flatten(value, f"{prefix}{key}."))
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Difference]:
    before, after = flatten(old), flatten(new)
    pairs = (Difference(key, before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after)
    return [pair for pair in pairs if not _same(pair.old, pair.new)]


def _same(old: Any, new: Any) -> bool:
    # The second test lets NaN equal NaN.
    return bool(old == new) or (old is not ABSENT and new is not ABSENT and json.dumps(old) == json.dumps(new))
