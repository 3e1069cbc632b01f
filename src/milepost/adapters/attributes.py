"""The state of an object that has no `state_dict`, such as a callback that counts or a module that collects outputs."""

import copy
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_with_path

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.encode import check_storable
from milepost.core.checkpoint.generators import is_generator
from milepost.core.checkpoint.reach import has_state
from milepost.core.checkpoint.state import capture_object, load_object
from milepost.core.checkpoint.values import refill
from milepost.core.errors import StateError
from milepost.core.store.volatile import is_clock_reading

MAX_ITEMS = 10_000  # A container that starts out with more holds data.
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_IN_PLACE = "in place"  # No attribute has this name.


class _Start(NamedTuple):
    identity: int
    digest: int | None  # None if no checkpoint can hold the value.
    tensors: dict[str, weakref.ref[Tensor]]


class Attributes:
    """Those that differ from what they were when this was made. The others are the script's to set, also in a fork.

    An attribute may be plain data with tensors, a generator, or an object with a `state_dict`, such as an averaged
    model. The names in `ignored` are left alone, and so are attributes that hold an object which is `saved` already.
    """

    def __init__(self, target: Any, *, ignored: Collection[str] = (), saved: Collection[Any] = ()) -> None:
        self._target = target
        self._saved = {id(one) for one in saved if one is not None}
        self._ignored = {*ignored, *(_OF_EVERY_MODULE if isinstance(target, nn.Module) else ())}
        self._ignored |= {name for name, value in self._attributes().items() if _is_data(value)}
        self._starts: dict[str, _Start] = {}
        self._plain_starts: dict[str, Any] = {}
        self._loadable = {name for name, value in self._attributes().items() if _can_load(value)}
        self._large_and_changed: set[str] = set()  # Hashing an average of the weights would lengthen every save.
        for name, value in self._attributes().items():
            tensors = {path: weakref.ref(tensor) for path, tensor in _tensors(value).items()}
            self._starts[name] = _Start(id(value), _digest(self._capture(name, value)), tensors)
            if self._starts[name].digest is not None and not tensors and name not in self._loadable:
                self._plain_starts[name] = copy.deepcopy(value)

    def state_dict(self) -> dict[str, Any]:
        state = {}
        in_place = {}
        has_opened_something = False
        for name, value in self._attributes().items():
            start = self._starts.get(name, _Start(0, None, {}))
            captured = self._capture(name, value)
            if not _is_storable(captured):
                has_opened_something |= start.identity != id(value)
            elif not is_clock_reading(value) and self._has_changed(name, captured, start):
                state[name] = captured
                # A tensor that it has had all along may be another's too, as those of `model.state_dict()` are.
                kept = [path for path, one in _tensors(value).items() if start.tensors.get(path, lambda: None)() is one]
                if kept:
                    in_place[name] = kept
        if has_opened_something:  # Such as a file. A flag would tell a relaunch that it has done so too.
            state = {name: value for name, value in state.items() if type(value) is not bool}
        return {**state, _IN_PLACE: in_place} if in_place else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._large_and_changed.clear()
        changed_since = self.state_dict().keys() & self._plain_starts.keys()
        undone = {name: copy.deepcopy(self._plain_starts[name]) for name in changed_since}
        in_place = state_dict.get(_IN_PLACE, {})
        for name, value in {**undone, **state_dict}.items():
            held = vars(self._target).get(name)
            if name in self._loadable and _can_load(held):
                load_object(held, value)
            elif name != _IN_PLACE:
                if name in in_place and name in self._starts:
                    value = _into_kept_tensors(value, in_place[name], self._starts[name])
                if not (isinstance(value, list | dict | set) and refill(held, value)):  # Others may hold it too.
                    vars(self._target)[name] = value

    def _attributes(self) -> dict[str, Any]:
        found = vars(self._target).items()
        return {name: value for name, value in found if name not in self._ignored and id(value) not in self._saved}

    def _capture(self, name: str, value: Any) -> Any:
        if name in self._loadable and _can_load(value):
            return capture_object(value)
        return value

    def _has_changed(self, name: str, captured: Any, start: _Start) -> bool:
        if name in self._large_and_changed or start.digest is None:
            return True
        if state_digest(captured) == start.digest:
            return False
        if sum(tensor.nbytes for tensor in _tensors(captured).values()) > 1 << 20:
            self._large_and_changed.add(name)
        return True


def _can_load(value: Any) -> bool:
    return has_state(value) or is_generator(value)


def _is_data(value: Any) -> bool:
    if not isinstance(value, list | tuple | dict | set):
        return False
    return len(value) > MAX_ITEMS or len(tree_leaves(value)) > MAX_ITEMS


def _is_storable(value: Any) -> bool:
    """Parameters are the model's. A copy in their place would cut the holder off from it."""
    try:
        check_storable({"": value})
    except StateError:
        return False
    return not any(isinstance(leaf, nn.Parameter) for leaf in tree_leaves(value))


def _digest(value: Any) -> int | None:
    return state_digest(value) if _is_storable(value) else None


def _tensors(value: Any) -> dict[str, Tensor]:
    if not _is_storable(value):  # It may contain itself.
        return {}
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(value)[0] if isinstance(leaf, Tensor)}


def _into_kept_tensors(value: Any, paths: Collection[str], start: _Start) -> Any:
    def place(path: Any, leaf: Any) -> Any:
        kept = start.tensors.get(keystr(path), lambda: None)() if keystr(path) in paths else None
        return kept if kept is not None and refill(kept, leaf) else leaf

    with torch.no_grad():
        return tree_map_with_path(place, value)
