"""An attribute's value as data that a checkpoint can hold, and telling cheaply whether it has changed."""

import copy
import dataclasses
import math
import sys
import weakref
from collections import UserDict, deque
from collections.abc import Iterator
from functools import reduce
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_iter, tree_map, tree_map_only

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.encode import check_storable
from milepost.core.checkpoint.generators import is_generator
from milepost.core.checkpoint.reach import has_state
from milepost.core.checkpoint.shards import local
from milepost.core.checkpoint.state import capture_object
from milepost.core.errors import StateError

MAX_ITEMS = 10_000  # What starts out with more is data.
MAX_DEPTH = 3  # Of objects within objects.
_LARGE_BYTES = 1 << 20
_SAMPLED_TENSORS = 64
_SAMPLES = 256
_CLASS = "_is a"  # No attribute has this name.


def can_load(value: Any) -> bool:
    """Whether it is restored in place: a generator, or an object with a `state_dict`."""
    return has_state(value) or is_generator(value)


def opened(value: Any) -> Any:
    """`value` as data: its state, or itself with a dict for each simple object. A TypeError if that cannot be saved."""
    try:
        if can_load(value):
            plain = capture_object(value)
        else:
            plain = _open(value, MAX_DEPTH)
        check_storable({"": plain})
    except (StateError, RecursionError) as error:
        raise TypeError(str(error)) from error
    if any(isinstance(leaf, nn.Parameter) for leaf in tree_iter(plain)):
        raise TypeError("it has parameters")  # They are the model's, and copies would cut the holder off from it.
    return plain


def closed(plain: Any, held: Any = None) -> Any:
    """The inverse of `opened`. An object goes into `held`, if that is of its class."""
    if not _is_object(plain):
        return tree_map_only(_is_object, closed, plain, is_leaf=_is_object)
    is_held = _name_of(type(held)) == plain[_CLASS]
    kind: Any = type(held) if is_held else _find_class(plain[_CLASS])
    parts = {name: closed(one, getattr(held, name, None)) for name, one in plain.items() if name != _CLASS}
    if issubclass(kind, tuple):
        return kind._make(parts.values())
    if issubclass(kind, UserDict):
        return kind(parts["data"])
    made = held if is_held else kind.__new__(kind)
    for name, part in parts.items():
        object.__setattr__(made, name, part)  # It may be frozen.
    return made


def tensors_in(plain: Any) -> dict[str, Tensor]:
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(plain)[0] if isinstance(leaf, Tensor)}


class Start:
    """A value as training begins.

    Reading a teacher at every save would take too long. So what is large counts as unchanged while it has the same
    tensors, no operation has written to them, and a sample of them is the same, which a write through `.data` alters.
    Data counts as unchanged while its containers hold the same items, which a replay buffer's do not.
    """

    def __init__(self, value: Any) -> None:
        self.can_load = can_load(value)
        self.was_none = value is None
        self.plain: list[Any] = []  # A copy of it, if it has no tensors.
        self.small: list[Any] = []  # A copy of any other, unless it is large. Only a guard needs it.
        self._identity = id(value)
        self._tensors: dict[str, weakref.ref[Tensor]] = {}
        self._mark: object = None  # None if no checkpoint can hold it.
        self._is_large = False
        self._data: list[Any] | None = None
        if is_data(value):
            self._data = [copy.copy(one) for one in _containers(value)]
            return
        try:
            plain = opened(value)
        except TypeError:
            return
        if isinstance(value, nn.Module):
            tensors = tensors_in(value.state_dict(keep_vars=True))
        else:
            tensors = tensors_in(plain)
        self._tensors = {path: weakref.ref(tensor) for path, tensor in tensors.items()}
        self._is_large = len(tensors) > _SAMPLED_TENSORS or sum(one.nbytes for one in tensors.values()) > _LARGE_BYTES
        self._mark = self._glance(value) if self._is_large else state_digest(plain)
        if not (tensors or self.can_load):
            self.plain = [copy.deepcopy(plain)]
        elif not self._is_large:
            self.small = [copy.deepcopy(tree_map_only(Tensor, Tensor.detach, plain))]

    def tensor_at(self, path: str) -> Tensor | None:
        if path not in self._tensors:
            return None
        return self._tensors[path]()

    def still_holds(self, value: Any) -> bool:
        if self._data is not None:
            try:  # Python passes over identical items at once, so a million take a millisecond or so.
                return id(value) == self._identity and _containers(value) == self._data
            except (RuntimeError, TypeError, ValueError):  # An array was replaced, and its comparison has no truth.
                return False
        if self._mark is None:
            return id(value) == self._identity
        if self._is_large:
            return id(value) == self._identity and self._glance(value) == self._mark
        try:
            return state_digest(opened(value)) == self._mark
        except TypeError:
            return False

    def _glance(self, value: Any) -> object:
        referred = [reference() for reference in self._tensors.values()]
        tensors = [one for one in referred if one is not None]
        if len(tensors) < len(self._tensors):
            return object()
        versions = [one._version for one in tensors if not one.is_inference()]  # The others have no counter.
        stride = math.ceil(len(tensors) / _SAMPLED_TENSORS)
        chosen = [local(one).detach() for one in tensors[::stride]]
        flat = [one.reshape(-1) for one in chosen if one.layout is torch.strided and not one.is_quantized]
        samples = [one[:: len(one) // _SAMPLES | 1] for one in flat]
        # A small part of it may have changed by itself, such as a count beside an average.
        parts = getattr(value, "__dict__", value)
        scalars = []
        if isinstance(parts, dict):
            scalars = [one for one in parts.values() if type(one) in (int, float, bool)]
        length = len(parts) if isinstance(parts, list | dict) else 0
        return versions, state_digest([samples, scalars]), length


def is_data(value: Any) -> bool:
    """Whether it has more than `MAX_ITEMS` items."""
    try:
        beyond_limit = islice(_items(value, MAX_DEPTH), MAX_ITEMS, None)
        return any(True for _ in beyond_limit)
    except RecursionError:
        return True


def _containers(value: Any) -> list[Any]:
    """The value itself, or those among its attributes."""
    parts = _parts(value).values() if _is_simple(value) else [value]
    return [one for one in parts if isinstance(one, list | deque | dict | set)]


def _is_simple_class(kind: type) -> bool:
    """Whether its objects are all in their attributes."""
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    is_library = kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "torch", "milepost")
    return kind is SimpleNamespace or (kind.__new__ is object.__new__ and not is_library)


def _is_simple(value: Any) -> bool:
    has_parts = hasattr(value, "__dict__") or isinstance(value, tuple) or dataclasses.is_dataclass(value)
    return has_parts and _is_simple_class(type(value)) and not isinstance(value, nn.Module)


def _parts(simple: Any) -> dict[str, Any]:
    if isinstance(simple, UserDict):  # A tokenizer's also has its encodings, which no step needs.
        return {"data": simple.data}
    if isinstance(simple, tuple):
        return simple._asdict()  # type: ignore[attr-defined]
    if hasattr(simple, "__dict__"):
        return vars(simple)
    return {field.name: getattr(simple, field.name) for field in dataclasses.fields(simple)}


def _is_object(node: Any) -> bool:
    return type(node) is dict and _CLASS in node


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _find_class(stored: str) -> Any:
    """The name comes from a checkpoint, so nothing is imported for it, and only a simple class is accepted."""
    module, _, name = stored.partition(":")
    kind = reduce(lambda outer, part: getattr(outer, part, None), name.split("."), sys.modules.get(module))
    if not (isinstance(kind, type) and _is_simple_class(kind)):
        raise StateError(f"the checkpoint has a {name}, and {module} has no class of that name at its top")
    return kind


def _open(value: Any, depth: int) -> Any:
    def open_leaf(leaf: Any) -> Any:
        if depth and _is_simple(leaf):
            return {_CLASS: _name_of(type(leaf)), **_open(_parts(leaf), depth - 1)}
        return leaf

    return tree_map(open_leaf, value, is_leaf=_is_simple)


def _items(value: Any, depth: int) -> Iterator[Any]:
    for leaf in tree_iter(value, is_leaf=_is_simple):
        if depth and _is_simple(leaf):
            yield from _items(_parts(leaf), depth - 1)
        elif isinstance(leaf, set | frozenset):
            yield from leaf
        else:
            yield leaf
