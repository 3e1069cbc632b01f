"""The state of an object that has no `state_dict`, such as a callback that counts or a module that collects outputs."""

import copy
import re
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import keystr, tree_map_with_path

from milepost.adapters.plain_values import Start, can_load, closed, is_data, opened, tensors_in
from milepost.core.checkpoint.reach import within
from milepost.core.checkpoint.state import load_object
from milepost.core.checkpoint.values import refill
from milepost.core.notices import logger
from milepost.core.store.volatile import is_clock_reading

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ARRAYS = (torch.Tensor, np.ndarray)
_SAYS_IT_IS_OPEN = re.compile(r"init|set_?up|open|ready|started|connected")
# No attribute has these names, and fingerprints leave them out.
_IN_PLACE = "_in place"
_LOADED = "_to load"

_first_seen: dict[tuple[int, str], Any] = {}
_lost: set[str] = set()
_in_use: "weakref.WeakSet[Attributes]" = weakref.WeakSet()


def take_lost() -> list[str]:
    """The attributes whose state a checkpoint has had, with no object there to load it, or that cannot be put back."""
    lost = sorted(_lost)
    _lost.clear()
    return lost


def expect_earlier_state() -> None:
    """The guard is going back, so the next load meets objects that training has added to."""
    for one in _in_use:
        one.is_ahead = True


def as_first_seen(target: Any, aspect: str, look: Callable[[], Any]) -> Any:
    """What `look` gave the first time. A notebook may train again with objects that training has changed."""
    key = id(target), aspect
    if key not in _first_seen:
        _first_seen[key] = look()
        weakref.finalize(target, _first_seen.pop, key, None)
    return _first_seen[key]


class Attributes:
    """Those that differ from what they were when training began. The others are the script's to set, also in a fork.

    An attribute may be plain data with tensors and simple objects, a generator, or an object with a `state_dict`.
    The names in `ignored` are left alone, and so are attributes that hold an object which is `saved` already.
    A target that `saves_itself` too is trusted with the objects that it makes during training.
    """

    def __init__(
        self, target: Any, *, ignored: Collection[str] = (), saved: Collection[Any] = (), saves_itself: bool = False
    ) -> None:
        self._target = target
        self._saves_itself = saves_itself
        self._saved = {id(one) for one in saved if one is not None}
        self._ignored = set(ignored)
        if isinstance(target, nn.Module):
            self._ignored |= _OF_EVERY_MODULE
        self._starts: dict[str, Start] = as_first_seen(target, "attributes", self._look)
        self._named: set[str] = set()
        self.is_ahead = False  # Whether the target has been trained beyond the state that it loads next.
        _in_use.add(self)

    def ignore(self, names: Collection[str]) -> None:
        self._ignored.update(names)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        how: dict[str, list[str]] = {_IN_PLACE: [], _LOADED: []}
        has_opened_something = False
        for name, value in self._attributes().items():
            start = self._starts.get(name)
            if is_clock_reading(value) or (start is not None and start.still_holds(value)):
                continue
            is_made_late = can_load(value) and (start is None or not start.can_load)
            if self._saves_itself and is_made_late:
                has_opened_something = True
                continue
            was_unset = start is None or start.was_none
            if was_unset and not isinstance(value, Collection) and is_data(value):
                continue  # It now refers to a huge object, such as the trainer, which is no state of its own.
            try:
                state[name] = opened(value)
            except TypeError:
                has_opened_something = True
                if isinstance(value, Sized) and any(type(part) in _ARRAYS for _, part in within(value)):
                    self._name_once(name, "no checkpoint can hold it. Give its holder a state_dict")
                continue
            if can_load(value):
                how[_LOADED].append(name)
                if is_made_late:
                    self._name_once(name, "it was made during training. Make it before, or as training begins")
            elif start is not None:
                # A tensor that it has had all along may be another's too, as those of `model.state_dict()` are.
                tensors = tensors_in(state[name]).items()
                how[_IN_PLACE] += [name + path for path, one in tensors if start.tensor_at(path) is one]
        if has_opened_something:  # A relaunch must open that file again, so a flag such as `is_open` is left out.
            state = {name: one for name, one in state.items() if not (one is True and _SAYS_IT_IS_OPEN.search(name))}
        return state | {key: names for key, names in how.items() if names}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        attributes = vars(self._target)
        if self.is_ahead:
            self.is_ahead = False
            state_dict = self._completed(state_dict)
        in_place = set(state_dict.get(_IN_PLACE, ()))
        undone = {}  # What set-up code has changed, and the checkpoint has as it began.
        for name, start in self._starts.items():
            if start.plain and name in self._attributes() and not start.still_holds(attributes[name]):
                undone[name] = copy.deepcopy(start.plain[0])
        for name, value in {**undone, **state_dict}.items():
            held = attributes.get(name)
            if name in (_IN_PLACE, _LOADED) or (name not in state_dict and is_clock_reading(held)):
                continue
            if name in state_dict.get(_LOADED, ()):
                _lost.add(self._describe(name))
                if can_load(held):  # It may be so only at the second load, after the hooks for the epoch's start.
                    load_object(held, value)
                    _lost.remove(self._describe(name))
                continue
            if in_place and name in self._starts:
                value = _into_kept_tensors(name, value, in_place, self._starts[name])
            value = closed(value, held)
            if not (isinstance(value, list | dict | set) and refill(held, value)):  # Others may hold it too.
                attributes[name] = value

    def _completed(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """An earlier state leaves out what was still as it began. Add that, and take away what was not there yet.

        An open file or the like stays, and so does its flag.
        """
        now = self.state_dict()
        completed = dict(earlier)
        for name, value in self._attributes().items():
            start = self._starts.get(name)
            was_unset = start is None or start.was_none
            has_changed = name in now or (was_unset and can_load(value))
            if name in earlier or not has_changed:
                continue
            if start is None:
                del vars(self._target)[name]
            elif start.was_none:
                vars(self._target)[name] = None
            elif start.small:
                completed[name] = copy.deepcopy(start.small[0])
                for how in (_IN_PLACE, _LOADED):
                    own = [path for path in now.get(how, ()) if path.partition("[")[0] == name]
                    completed[how] = [*completed.get(how, ()), *own]
            elif not start.plain:
                _lost.add(self._describe(name))
        return completed

    def _look(self) -> dict[str, Start]:
        return {name: Start(value) for name, value in self._attributes().items()}

    def _attributes(self) -> dict[str, Any]:
        found = vars(self._target).items()
        return {name: value for name, value in found if name not in self._ignored and id(value) not in self._saved}

    def _name_once(self, name: str, cause: str) -> None:
        if name not in self._named:
            self._named.add(name)
            logger.warning(f"a resume will not bring back {self._describe(name)}, since {cause}")

    def _describe(self, name: str) -> str:
        return f"{type(self._target).__name__}.{name}"


def _into_kept_tensors(name: str, value: Any, in_place: Collection[str], start: Start) -> Any:
    def place(path: Any, leaf: Any) -> Any:
        if name + keystr(path) not in in_place:
            return leaf
        kept = start.tensor_at(keystr(path))
        if kept is not None and refill(kept, leaf):
            return kept
        return leaf

    return tree_map_with_path(place, value)


def by_class_name(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Named by class and not by position, so that a resume may add some, drop some, or change their order."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        seen[name] += 1
        if seen[name] > 1:
            name = f"{name} {seen[name]}"
        named[name] = callback
    return named
