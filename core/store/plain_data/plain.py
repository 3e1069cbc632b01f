"""Configs and Sacred's `info` as plain JSON data, and the differences between two such values."""

import argparse
import dataclasses
import enum
import inspect
import json
import math
import os
import re
import sys
from collections import UserList, UserString, deque
from collections.abc import ItemsView, KeysView, Mapping, Sequence, Set, ValuesView
from typing import Any, NamedTuple

import numpy as np

from milepost.core.errors import UsageError
from milepost.core.store.callback_names import stored_name
from milepost.core.store.plain_data import config_objects
from milepost.core.store.plain_data.redaction import HIDDEN, redact_data, remember_secrets

MAX_DEPTH = 32
MAX_BYTES = 4 * 2**20
_MAX_DIGITS = 4300  # Python writes and reads no longer number.
_TOO_MANY_DIGITS = 10**_MAX_DIGITS
_VALUE_BYTES = 4  # What a value counts for, at the least.
# An object in a config may lead to a vocabulary or to half the program. What is longer than this is data, not settings.
_MAX_ENTRIES = 1000
_MAX_OBJECTS = 1000

_CONTAINERS = (Mapping, list, tuple, set, frozenset)
_LEAF_TYPES = frozenset({str, int, float, bool, list, type(None)})

_Path = tuple[str, ...]


class _Absent:
    def __repr__(self) -> str:
        return "(not set)"


ABSENT = _Absent()


class Difference(NamedTuple):
    key: str
    old: Any
    new: Any


def to_plain(value: Any, what: str) -> Any:
    """`value` as JSON data without secrets. An object is stored as its settings, or as its text if it has none."""
    plain = _Conversion(what, opens_objects=True).convert(value, ())
    remember_secrets(plain)
    return redact_data(plain)


def config_to_plain(config: Any) -> dict[str, Any]:
    """As `to_plain`, for a whole config. Here a class or a module stands for its attributes, not for its name."""
    settings = config
    if config is None:
        settings = {}
    elif isinstance(config, type):
        settings = config_objects.class_settings(config) or config
    elif inspect.ismodule(config):
        settings = config_objects.module_settings(config)
    plain = to_plain(settings, "the config")
    if not isinstance(plain, dict):
        raise UsageError(
            "config must hold named settings, as a dict, a dataclass or an object with attributes does, "
            f"not be a {type(config).__name__}"
        )
    return plain


def to_format_1(value: Any, what: str) -> Any:
    """`value` as format 1 stored it, where most objects, and OmegaConf's lists, were their text."""
    return redact_data(_Conversion(what, opens_objects=False).convert(value, ()))


class _Conversion:
    """One walk through a value, within the limits of size and depth."""

    def __init__(self, what: str, *, opens_objects: bool) -> None:
        self._what = what
        self._opens_objects = opens_objects
        self._bytes_left = MAX_BYTES
        self._objects_left = _MAX_OBJECTS
        self._ancestors: set[int] = set()

    def convert(self, item: Any, path: _Path, in_object: bool = False) -> Any:
        """`in_object` says that a plain object within the value holds this item."""
        if len(path) > MAX_DEPTH:
            raise self._refusal(f"is nested deeper than {MAX_DEPTH} levels", path)
        if isinstance(item, enum.Enum):
            return item.name
        if isinstance(item, str):  # A class comes by here too, as its dotted name.
            item = stored_name(item)
        if item is None or (isinstance(item, int | float | str) and not isinstance(item, np.generic)):
            return self._counted(item, path)
        if id(item) in self._ancestors:
            return "<cycle>"
        if in_object and (len(path) == MAX_DEPTH or _length(item) > _MAX_ENTRIES):
            return self._counted(f"<{type(item).__name__}>", path)
        self._ancestors.add(id(item))
        plain = self._convert_compound(item, path, in_object)
        self._ancestors.remove(id(item))
        return plain

    def _convert_compound(self, item: Any, path: _Path, in_object: bool) -> Any:
        content = self._content(item, path)
        if content is item and self._opens_objects and self._objects_left and not isinstance(item, _CONTAINERS):
            settings = config_objects.object_settings(item)
            if settings and path:
                self._objects_left -= 1
                content = {**config_objects.class_entry(item), **settings}
                in_object = True
            elif settings:
                content = settings
        if isinstance(content, _CONTAINERS):
            return self._convert_container(content, path, in_object)
        if content is item:
            content = _text(item)
        return self.convert(content, path, in_object)

    def _content(self, item: Any, path: _Path) -> Any:
        """The container or value that `item` stands for, or `item` itself if it is of no known kind."""
        if type(item) in (dict, list, tuple):
            return item
        if self._opens_objects:
            content = _opened(item)
            if content is not item:
                return content
        if isinstance(item, type):
            return config_objects.dotted_name(item)
        if _is_array(item) and (self._opens_objects or _is_format_1_array(item)):
            self._require_room(_length(item) * _VALUE_BYTES, path)  # Its list would take 30 times the memory.
            return _array_values(item)
        if isinstance(item, _CONTAINERS):
            return item
        if isinstance(item, argparse.Namespace) or type(item).__name__ == "SimpleNamespace":
            return vars(item)
        if dataclasses.is_dataclass(item):
            return {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        if hasattr(type(item), "model_dump"):
            return item.model_dump()
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        return item

    def _convert_container(self, container: Any, path: _Path, in_object: bool) -> Any:
        self._require_room(len(container) * _VALUE_BYTES, path)
        self._bytes_left -= _VALUE_BYTES
        if isinstance(container, Mapping):
            named = ((_text(key), entry) for key, entry in container.items())
            return {key: self.convert(entry, (*path, key), in_object) for key, entry in named}
        is_set = isinstance(container, set | frozenset)
        if is_set and not self._opens_objects:
            container = sorted(container, key=repr)
        entries = [self.convert(entry, (*path, str(index)), in_object) for index, entry in enumerate(container)]
        if is_set and self._opens_objects:
            entries.sort(key=repr)  # Only now, since an object's own repr may hold its address.
        return entries

    def _counted(self, value: int | float | str | None, path: _Path) -> Any:
        size = _VALUE_BYTES
        if isinstance(value, str):
            size = len(value)
        elif isinstance(value, int) and value.bit_length() > 64:
            if abs(value) >= _TOO_MANY_DIGITS:
                raise self._refusal(f"has a number of more than {_MAX_DIGITS} digits", path)
            size = value.bit_length() // 3
        self._require_room(size, path)
        self._bytes_left -= size
        return value

    def _require_room(self, size: int, path: _Path) -> None:
        if size > self._bytes_left:
            raise self._refusal(f"is larger than {MAX_BYTES >> 20} MiB", path)

    def _refusal(self, problem: str, path: _Path) -> UsageError:
        if not path:
            return UsageError(f"{self._what} {problem}")
        return UsageError(f"{self._what} {problem} at the key {'.'.join(path)!r:.200}")


def _opened(item: Any) -> Any:
    """What format 1 left closed: the content of `item`, or `item` itself."""
    if isinstance(item, type):
        if config_objects.has_methods(item):
            return item
        return config_objects.class_settings(item) or item
    if inspect.ismodule(item):
        return item.__name__  # Its text says where it is installed.
    if inspect.isfunction(item) or inspect.isbuiltin(item) or inspect.ismethod(item):
        if hasattr(item, "__qualname__"):
            return config_objects.dotted_name(item)
        return item
    if hasattr(type(item), "get_secret_value"):  # Pydantic's SecretStr and its kin.
        remember_secrets({"secret": item.get_secret_value()})
        return HIDDEN
    content = config_objects.library_settings(item)
    if content is not item or isinstance(item, (*_CONTAINERS, np.generic, bytes, bytearray, memoryview, UserString)):
        return content
    if isinstance(item, deque | UserList | KeysView | ValuesView | ItemsView):
        return list(item)
    # Any other sequence may be a data set that loads what it is asked for, or a range without end.
    if isinstance(item, Sequence) and _length(item) <= _MAX_ENTRIES:
        return list(item)
    return item


def _is_array(item: Any) -> bool:
    return hasattr(type(item), "tolist") and hasattr(item, "shape")


def _is_format_1_array(item: Any) -> bool:
    return isinstance(item, np.generic | np.ndarray) or type(item).__name__ == "Tensor"


def _array_values(array: Any) -> Any:
    try:
        values = array.tolist()
    except (RuntimeError, ValueError):  # A sparse tensor, or one on the meta device.
        return _text(array)
    if isinstance(values, np.generic):  # Python has no number for a longdouble.
        return _text(values)
    return values


def _length(item: Any) -> int:
    """How many values an array or a container holds, without looking at any of them."""
    if _is_array(item):
        return math.prod(max(size, 1) for size in item.shape)
    if isinstance(item, range):
        return (item.stop - item.start) // item.step  # `len` overflows.
    if isinstance(item, Mapping | Sequence | Set):
        return len(item)
    return 0


def _text(item: Any) -> str:
    if type(item) is str:
        return item
    try:
        text = str(item)
    except Exception:  # The user's own `__str__` or `__repr__`, on an object that is not ready yet.
        return f"<{type(item).__name__}>"
    # An address differs from launch to launch, and would read as a changed config.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of a nested config, under dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in config.items():
        if type(value) not in _LEAF_TYPES and isinstance(value, Mapping):  # The second test alone is slow.
            leaves.update(flatten(value, f"{prefix}{key}."))
        else:
            leaves[sys.intern(f"{prefix}{key}")] = value  # Thousands of configs have the same keys.
    return leaves


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Difference]:
    before = flatten(old)
    after = flatten(new)
    pairs = (Difference(key, before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after)
    return [pair for pair in pairs if not _same(pair.old, pair.new)]


def _same(old: Any, new: Any) -> bool:
    # The second test lets NaN equal NaN.
    return bool(old == new) or (old is not ABSENT and new is not ABSENT and json.dumps(old) == json.dumps(new))
