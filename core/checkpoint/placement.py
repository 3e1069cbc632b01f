"""Giving loaded tensors back on the devices that this process uses for them.

A GPU's index may differ from launch to launch, so GPUs are matched by role: first those that the state lies on, in its
order, then the current one, and then the rest.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from milepost.core.checkpoint.deferred import Deferred
from milepost.core.checkpoint.encode import KeyPath, describe
from milepost.core.checkpoint.reach import has_state
from milepost.core.checkpoint.shards import is_sharded
from milepost.core.checkpoint.state import RESERVED, entries_of, objects_in
from milepost.core.checkpoint.wrappers import plain_key

_CPU = torch.device("cpu")


class Placement:
    """Where the tensors of `objects` lie. `state` is what `capture` gives for them now."""

    def __init__(self, objects: Mapping[Any, Any], state: Mapping[Any, Any]) -> None:
        self._objects = objects
        self._constructed = _devices(state)
        self._live = self._constructed

    def update(self, state: Mapping[Any, Any]) -> None:
        """The script may have moved tensors since."""
        self._live = _devices(state)

    def in_use(self) -> list[torch.device]:
        """A tensor that only training makes does not count, since a relaunch lacks it. A module may move, though."""
        if not self._constructed and not _visible_gpus():
            return []
        modules = [target for _, target in objects_in(self._objects) if isinstance(target, nn.Module)]
        of_modules = [one.device for module in modules for one in module.parameters() if not one.is_cpu]
        return list(dict.fromkeys([*of_modules, *self._constructed.values()]))

    def roles(self) -> list[torch.device]:
        return list(dict.fromkeys([*self.in_use(), *_visible_gpus()]))

    def cuda_order(self) -> list[int]:
        """The indices of CUDA's devices by role, or none if there is nothing to choose."""
        if torch.cuda.device_count() < 2:
            return []
        return [device.index for device in self.roles() if device.type == "cuda"]

    def to_store(self) -> dict[str, list[str]]:
        on_gpu = [describe(owner) for owner, _ in self._owners() if _home(self._constructed, owner) is not None]
        return {"roles": list(map(str, self.roles())), "in use": list(map(str, self.in_use())), "objects": on_gpu}

    def place(self, saved: dict[Any, Any], stored: Mapping[KeyPath, str], then: Mapping[str, list[str]] | None) -> None:
        """Move the tensors within `saved`. `stored` has the device of each that was not on the CPU.

        `then` is what `to_store` gave, if the checkpoint has that.
        """
        if not stored and not self._live:
            return
        if then is None:
            used = list(dict.fromkeys(stored.values()))
            then = {"roles": used, "in use": used, "objects": []}
        roles = self.roles()
        if not roles or (then["in use"] and not self.in_use()):  # The whole run has moved to the CPU.
            return
        successors = dict(zip(then["roles"], roles, strict=False))
        moved: dict[int, tuple[Tensor, Tensor]] = {}  # Tensors that were one stay one.

        def place_object(owner: KeyPath, left_alone: Callable[[KeyPath], bool]) -> None:
            home = _home(self._live, owner)
            began_on_gpu = describe(owner) in then["objects"]
            was_on_gpu = began_on_gpu or any(path[: len(owner)] == owner for path in stored)

            def device_for(path: KeyPath, tensor: Tensor) -> torch.device:
                if left_alone(path[len(owner) :]) or (began_on_gpu and home is None):
                    return _CPU
                if path in stored:
                    return self._live.get(path) or successors.get(stored[path], roles[0])
                if was_on_gpu or home is None:
                    return _CPU
                # The object is new to the GPU. Its counters and the states of its generators stay behind.
                if path in self._live:
                    return self._live[path]
                if tensor.is_floating_point() and tensor.ndim:
                    return home
                return _CPU

            def move(path: KeyPath, tensor: Tensor) -> Tensor:
                device = device_for(path, tensor)
                if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):  # It has neither.
                    return tensor
                if device == _CPU or is_sharded(tensor) or isinstance(tensor, Deferred):
                    return tensor
                if id(tensor) not in moved:
                    moved[id(tensor)] = (tensor, _copy_on(device, tensor))
                return moved[id(tensor)][1]

            _replace_at(saved, owner, move)

        for owner, target in self._owners():
            place_object(owner, _placed_by_loading(target))
        place_object((RESERVED, "place"), lambda keys: False)  # It has the state of a stream of batches.

    def _owners(self) -> Iterator[tuple[KeyPath, Any]]:
        """The objects. One that is a mapping of others, as the trainer's callbacks are, counts as those."""
        for path, target in objects_in(self._objects):
            if isinstance(target, Mapping) and target and all(map(has_state, target.values())):
                yield from (((*path, name), one) for name, one in target.items())
            else:
                yield path, target


def _devices(state: Mapping[Any, Any]) -> dict[KeyPath, torch.device]:
    return {path: tensor.device for path, tensor in _tensors(state, ()) if not tensor.is_cpu}


def _home(devices: Mapping[KeyPath, torch.device], owner: KeyPath) -> torch.device | None:
    return next((device for path, device in devices.items() if path[: len(owner)] == owner), None)


def _visible_gpus() -> list[torch.device]:
    if torch.backends.mps.is_available():
        return [torch.device("mps", 0)]
    indices = range(torch.cuda.device_count())
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return [torch.device("cuda", index) for index in sorted(indices, key=lambda index: index != current)]


def _placed_by_loading(target: Any) -> Callable[[KeyPath], bool]:
    """Whether torch takes the tensor at these keys to its device itself. Doing it before would hold it there twice."""
    if isinstance(target, nn.Module):
        named = [*target.named_parameters(remove_duplicate=False), *target.named_buffers(remove_duplicate=False)]
        own = {(plain_key(target, name),) for name, _ in named}
        return own.__contains__
    if getattr(type(target), "load_state_dict", None) is Optimizer.load_state_dict:
        return lambda keys: keys[:1] == ("state",)
    return lambda keys: False


def _copy_on(device: torch.device, tensor: Tensor) -> Tensor:
    copy = tensor.detach().to(device)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)


def _tensors(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple | deque):
        for key, item in entries_of(value):
            yield from _tensors(item, (*path, key))


def _replace_at(saved: Any, owner: KeyPath, convert: Callable[[KeyPath, Tensor], Tensor]) -> None:
    """Nothing happens if `saved` lacks that place, which `restore` will report."""
    for key in owner[:-1]:
        if not isinstance(saved, dict):
            return
        saved = saved.get(key)
    if isinstance(saved, dict) and owner[-1] in saved:
        saved[owner[-1]] = _replaced(saved[owner[-1]], owner, convert)


def _replaced(value: Any, path: KeyPath, convert: Callable[[KeyPath, Tensor], Tensor]) -> Any:
    """Containers are changed in place, since a copy would lose what a module's state has beside its items."""
    if isinstance(value, Tensor):
        return convert(path, value)
    if type(value) is tuple:
        return tuple(_replaced(list(value), path, convert))
    if isinstance(value, dict | list | deque):
        for key, item in list(entries_of(value)):
            value[key] = _replaced(item, (*path, key), convert)
    return value
