"""The state of an object that has no `state_dict`, such as a callback that counts or a module that collects outputs."""

import copy
import json
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_with_path

from milepost.core.checkpoint.digest import array_digests
from milepost.core.checkpoint.encode import check_storable, encode
from milepost.core.checkpoint.generators import is_generator
from milepost.core.checkpoint.reach import has_state
from milepost.core.checkpoint.state import capture_object, load_object
from milepost.core.checkpoint.values import refill
from milepost.core.errors import StateError
from milepost.core.store.volatile import is_clock_reading

MAX_ITEMS = 10_000  # A container that starts out with more holds data.
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_IN_PLACE = "_in place"  # No attribute has this name, and fingerprints leave it out.


class _Start(NamedTuple):
    identity: int
    digest: int | None  # None if no checkpoint can hold the value.
    tensors: dict[str, weakref.ref[Tensor]]

    def tensor_at(self, path: str) -> Tensor | None:
        return self.tensors[path]() if path in self.tensors else None


class _Starts:
    """An object's attributes as a launch has constructed them."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self.data = {name for name, value in attributes.items() if _is_data(value)}
        self.loadable = {name for name, value in attributes.items() if _can_load(value)}
        self.each: dict[str, _Start] = {}
        self.plain: dict[str, Any] = {}
        for name in attributes.keys() - self.data:
            value = attributes[name]
            tensors = {path: weakref.ref(tensor) for path, tensor in _tensors(value).items()}
            self.each[name] = _Start(id(value), _digest(self.capture(name, value)), tensors)
            if self.each[name].digest is not None and not tensors and name not in self.loadable:
                self.plain[name] = copy.deepcopy(value)

    def capture(self, name: str, value: Any) -> Any:
        if name in self.loadable and _can_load(value):
            return capture_object(value)
        return value


# By the object's id. A notebook may train one again after an interruption, when it is no longer as constructed.
_first_seen: dict[int, _Starts] = {}


class Attributes:
    """Those that differ from what they were when training began. The others are the script's to set, also in a fork.

    An attribute may be plain data with tensors, a generator, or an object with a `state_dict`, such as an averaged
    model. The names in `ignored` are left alone, and so are attributes that hold an object which is `saved` already.
    """

    def __init__(self, target: Any, *, ignored: Collection[str] = (), saved: Collection[Any] = ()) -> None:
        self._target = target
        self._saved = {id(one) for one in saved if one is not None}
        self._ignored = {*ignored, *(_OF_EVERY_MODULE if isinstance(target, nn.Module) else ())}
        if id(target) not in _first_seen:
            _first_seen[id(target)] = _Starts(self._attributes())
            weakref.finalize(target, _first_seen.pop, id(target), None)
        self._starts = _first_seen[id(target)]
        self._ignored |= self._starts.data
        self._large_and_changed: set[str] = set()  # Hashing an average of the weights would lengthen every save.

    def state_dict(self) -> dict[str, Any]:
        state = {}
        in_place = []
        has_opened_something = False
        for name, value in self._attributes().items():
            start = self._starts.each.get(name, _Start(0, None, {}))
            captured = self._starts.capture(name, value)
            if not _is_storable(captured):
                has_opened_something |= start.identity != id(value)
            elif not is_clock_reading(value) and self._has_changed(name, captured, start):
                state[name] = captured
                # A tensor that it has had all along may be another's too, as those of `model.state_dict()` are.
                in_place += [name + path for path, one in _tensors(value).items() if start.tensor_at(path) is one]
        if has_opened_something:  # Such as a file. A flag would tell a relaunch that it has done so too.
            state = {name: value for name, value in state.items() if type(value) is not bool}
        return {**state, _IN_PLACE: in_place} if in_place else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._large_and_changed.clear()
        changed_since = self.state_dict().keys() & self._starts.plain.keys()
        undone = {name: copy.deepcopy(self._starts.plain[name]) for name in changed_since}
        in_place = set(state_dict.get(_IN_PLACE, ()))
        for name, value in {**undone, **state_dict}.items():
            held = vars(self._target).get(name)
            if name in self._starts.loadable and _can_load(held):
                load_object(held, value)
            elif name != _IN_PLACE:
                if in_place and name in self._starts.each:
                    value = _into_kept_tensors(name, value, in_place, self._starts.each[name])
                if not (isinstance(value, list | dict | set) and refill(held, value)):  # Others may hold it too.
                    vars(self._target)[name] = value

    def _attributes(self) -> dict[str, Any]:
        found = vars(self._target).items()
        return {name: value for name, value in found if name not in self._ignored and id(value) not in self._saved}

    def _has_changed(self, name: str, captured: Any, start: _Start) -> bool:
        if name in self._large_and_changed or start.digest is None:
            return True
        if _digest(captured) == start.digest:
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
    """Each tensor is read where it lies, since one attribute may be a whole teacher on a GPU."""
    if not _is_storable(value):
        return None
    tree, leaves = encode({"": value})
    arrays = [leaf.value for leaf in leaves]
    return hash((json.dumps(tree), *(array.shape for array in arrays), *array_digests(arrays)))


def _tensors(value: Any) -> dict[str, Tensor]:
    if not _is_storable(value):  # It may contain itself.
        return {}
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(value)[0] if isinstance(leaf, Tensor)}


def _into_kept_tensors(name: str, value: Any, in_place: Collection[str], start: _Start) -> Any:
    def place(path: Any, leaf: Any) -> Any:
        kept = start.tensor_at(keystr(path)) if name + keystr(path) in in_place else None
        return kept if kept is not None and refill(kept, leaf) else leaf

    with torch.no_grad():
        return tree_map_with_path(place, value)
