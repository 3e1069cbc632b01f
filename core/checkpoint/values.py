"""`milepost.Values`: plain variables as state."""

import io
import pickle
from collections import deque
from collections.abc import Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch

from milepost.core.checkpoint.encode import is_storable
from milepost.core.checkpoint.generators import is_generator
from milepost.core.checkpoint.reach import has_state
from milepost.core.checkpoint.state import capture_object, load_object
from milepost.core.errors import StateError, UsageError

_HOW = "_restoring"  # The entry of the state that names the values which are not simply assigned.
_TAKEN = ("state_dict", "load_state_dict", _HOW)


class Values:
    """Variables that checkpoints hold, as attributes: `best = Values(loss=math.inf)`, and then `best.loss = loss`.

    Put it in the run's `state`. An object that an attribute has held from the beginning is restored in place, so other
    names for it stay good.

    Args:
        allow_pickle: Accept anything that can be pickled, such as an environment. Only a script that says so ever
            unpickles it.
        **values: The first values: numbers, tensors, arrays, containers of those, generators, or objects with a
            `state_dict`.
    """

    __slots__ = ("__allow_pickle", "__dict__", "__given")

    def __init__(self, *, allow_pickle: bool = False, **values: Any) -> None:
        self.__allow_pickle = allow_pickle
        self.__given: dict[str, Any] = {}  # What it held when it was first asked for its state, as `start` does.
        for name, value in values.items():
            if name in _TAKEN:
                raise UsageError(f"Values cannot hold a variable named {name!r}")
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"Values({', '.join(f'{name}={value!r:.80}' for name, value in vars(self).items())})"

    def state_dict(self) -> dict[str, Any]:
        """The variables, as a checkpoint holds them."""
        self.__given = self.__given or dict(vars(self))
        state: dict[str, Any] = {}
        how: dict[str, list[str]] = {"loaded": [], "pickled": [], "in place": []}
        for name, value in vars(self).items():
            if _can_load(value) and _can_load(self.__given.get(name)):  # Or a relaunch has nothing to load into.
                state[name] = capture_object(value)
                how["loaded"].append(name)
                continue
            is_in_graph = isinstance(value, torch.Tensor) and not value.is_leaf  # As a sum of losses is.
            state[name] = value.detach() if is_in_graph else value
            if self.__allow_pickle and not is_storable(value):
                state[name] = _pickled(name, value)
                how["pickled"].append(name)
            if value is self.__given.get(name) and _can_be_refilled(value):
                how["in place"].append(name)
        if any(how.values()):
            state[_HOW] = how
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self.__given = self.__given or dict(vars(self))
        how = state_dict.get(_HOW, {})
        for name, value in state_dict.items():
            if name == _HOW:
                continue
            if name in how.get("loaded", ()):
                load_object(self.__object(name), value)
                continue
            if name in how.get("pickled", ()):
                value = self.__unpickled(name, value)
            given = self.__given.get(name)
            if name in how.get("in place", ()) and refill(given, value):
                value = given
            setattr(self, name, value)

    def __object(self, name: str) -> Any:
        target = vars(self).get(name)
        if not _can_load(target):
            raise StateError(f"the checkpoint has the state of an object for {name!r}, so give Values one to load it")
        return target

    def __unpickled(self, name: str, data: bytes) -> Any:
        if not self.__allow_pickle:
            raise StateError(f"the checkpoint has {name!r} as a pickle. If you trust it, give Values allow_pickle=True")
        return pickle.loads(data)


class _Pickler(cloudpickle.Pickler):  # Environments are usually made by closures, which `pickle` refuses.
    def reducer_override(self, value: Any) -> Any:
        # By name, or the script's own classes would come back as copies, with the code that they had then.
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__" and "<" not in value.__qualname__:
            return NotImplemented
        return super().reducer_override(value)


def _pickled(name: str, value: Any) -> bytes:
    data = io.BytesIO()
    try:
        _Pickler(data).dump(value)
    except Exception as error:
        raise StateError(f"cannot pickle {name!r} of a Values, a {type(value).__name__}: {error}") from error
    return data.getvalue()


def _can_load(value: Any) -> bool:
    return has_state(value) or is_generator(value)


def _can_be_refilled(value: Any) -> bool:
    is_container = isinstance(value, torch.Tensor | np.ndarray | list | deque | dict | set)
    return is_container or (hasattr(value, "__dict__") and not isinstance(value, type | FunctionType))


def refill(target: Any, value: Any) -> bool:
    """Give `target` the content of `value`, if it can hold that. Returns whether."""
    if type(target) is not type(value):
        return False
    if isinstance(target, torch.Tensor | np.ndarray):
        is_dense = getattr(target, "layout", torch.strided) is getattr(value, "layout", torch.strided) is torch.strided
        if not is_dense or (target.shape, target.dtype) != (value.shape, value.dtype):
            return False
        with torch.no_grad():
            target[...] = value
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, SimpleNamespace):  # Its dict cannot be replaced.
        refill(vars(target), vars(value))
    else:
        target.__dict__ = value.__dict__  # The very dict, since its parts may refer back to `value`.
    return True
