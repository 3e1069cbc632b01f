"""What a `state_dict` leaves out, and training depends on all the same.

Most of it is stored as a change since the object was constructed, so what a fork constructs differently stands.
"""

import sys
from collections.abc import Collection, Mapping
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.encode import KeyPath, describe
from milepost.core.checkpoint.generators import generator_state, generators_within, set_generator_state
from milepost.core.checkpoint.optimizers import loading_faithfully, optimizers_within
from milepost.core.checkpoint.shards import spread_like
from milepost.core.checkpoint.state import objects_in
from milepost.core.checkpoint.values import Values
from milepost.core.checkpoint.wrappers import plain_key, plain_state
from milepost.core.errors import StateError


class Extras:
    """Those of one object of the state. `everything` is the whole state, where an optimizer's parameters are found."""

    def __init__(self, target: Any, everything: Mapping[Any, Any]) -> None:
        self.target = target
        self._everything = everything
        self._constructed = _switches(target)
        self._variables = set(vars(target)) if isinstance(target, Values) else set()
        self._is_ahead = False  # Whether the object has been trained beyond the state that it loads next.
        self._undrawn = {path: state_digest(generator_state(one)) for path, one in generators_within(target).items()}

    def capture(self, accumulating: Collection[Optimizer] = ()) -> dict[str, Any]:
        """Empty for most objects. It has the gradients of those of its optimizers that are `accumulating`."""
        target = self.target
        extras: dict[str, Any] = {}
        for kind, now in _switches(target).items():
            before = self._constructed[kind]
            extras[kind] = {key: value for key, value in now.items() if before.get(key) != value}
        if extras.pop("group sizes", None):
            extras["parameters"] = self._addresses()
        states = {path: generator_state(one) for path, one in generators_within(target).items()}
        extras["generators"] = {path: state for path, state in states.items() if path}
        # `milepost diff` leaves these out. Without a seed they differ, to no effect.
        extras["undrawn"] = [path for path, state in states.items() if state_digest(state) == self._undrawn.get(path)]
        extras["metrics"] = {name: accumulated(metric) for name, metric in _metrics(target).items()}
        extras["inner optimizers"] = {path: one.state_dict() for path, one in inner_optimizers(target).items()}
        if accumulating:
            held = {path: one for path, one in optimizers_within(target).items() if one in accumulating}
            extras["gradients"] = {path: [p.grad for p in parameters_of(one)] for path, one in held.items()}
        return {kind: values for kind, values in extras.items() if values}

    def prepare(self, extras: Mapping[str, Any], saved: Any) -> None:
        """Before the object loads `saved`: give it the form that it had."""
        if self._is_ahead:
            self._is_ahead = False
            self._take_back_form(saved)
        if isinstance(self.target, nn.Module):
            self._set_switches(extras)
            _resize_buffers(self.target, [key for key in extras.get("buffer shapes", ()) if key in saved], saved)
        elif isinstance(self.target, Optimizer):
            self.regroup(extras.get("parameters"))

    def restore(self, extras: Mapping[str, Any]) -> None:
        """After all objects are loaded, since loading one may draw from a generator that it shares with another."""
        target = self.target
        for path, optimizer in inner_optimizers(target).items():
            if path in extras.get("inner optimizers", ()):
                with loading_faithfully(optimizer):
                    optimizer.load_state_dict(extras["inner optimizers"][path])
        for name, metric in _metrics(target).items():
            sums = extras.get("metrics", {}).get(name)
            if sums is not None and sums["state"].keys() == metric.metric_state.keys():  # A fork may have another.
                restore_accumulated(metric, sums)
        self._undrawn = {}
        for path, generator in generators_within(target).items():
            if path in extras.get("generators", ()):
                set_generator_state(generator, extras["generators"][path])
            if path in extras.get("undrawn", ()):
                self._undrawn[path] = state_digest(generator_state(generator))
        if "gradients" in extras:
            for path, optimizer in optimizers_within(target).items():
                for parameter, gradient in zip(
                    parameters_of(optimizer), extras["gradients"].get(path, ()), strict=False
                ):
                    if gradient is not None:
                        gradient = spread_like(parameter, gradient).to(parameter.device, parameter.dtype, copy=True)
                    parameter.grad = gradient

    def forget_training(self) -> None:
        """Before an earlier state is loaded: drop the gradients, which a new process would not have."""
        self._is_ahead = True
        if isinstance(self.target, nn.Module):
            self.target.zero_grad()
        for optimizer in optimizers_within(self.target).values():
            for parameter in parameters_of(optimizer):
                parameter.grad = None

    def _take_back_form(self, saved: Any) -> None:
        """Of the variables and buffers that training has added or resized since `saved`."""
        target = self.target
        if isinstance(target, Values):
            for name in vars(target).keys() - self._variables - saved.keys():
                delattr(target, name)
        elif isinstance(target, nn.Module):
            buffers = _switches(target)["buffer shapes"].keys() & plain_state(target).keys()
            _resize_buffers(target, [key for key in buffers if isinstance(saved.get(key), Tensor)], saved)
            for key in buffers - saved.keys() - self._constructed["buffer shapes"].keys():
                path, _, name = key.rpartition(".")
                _layers(target)[path]._buffers[name] = None

    def _set_switches(self, extras: Mapping[str, Any]) -> None:
        module = self.target
        modes = self._constructed["training"] | extras.get("training", {})
        for name, layer in module.named_modules():
            mode = modes.get(plain_key(module, name), layer.training)
            if layer.training != mode:
                layer.train(mode)  # Before the weights are loaded, since some layers merge theirs at this call.
        trained = self._constructed["requires_grad"] | extras.get("requires_grad", {})
        for name, parameter in module.named_parameters():
            parameter.requires_grad = trained.get(plain_key(module, name), parameter.requires_grad)

    def _parameters(self) -> dict[tuple[KeyPath, str], Tensor]:
        return {
            (path, plain_key(module, name)): parameter
            for path, module in objects_in(self._everything)
            if isinstance(module, nn.Module)
            for name, parameter in module.named_parameters()
        }

    def _addresses(self) -> list[list[Any]]:
        """Each group's parameters: by their place in a module, or else by their number in the optimizer."""
        addresses = {id(parameter): address for address, parameter in self._parameters().items()}
        numbers = {id(parameter): number for number, parameter in enumerate(parameters_of(self.target))}
        return [[addresses.get(id(p), numbers[id(p)]) for p in group["params"]] for group in self.target.param_groups]

    def regroup(self, addresses: list[list[Any]] | None) -> None:
        """Give an optimizer these groups, or else those that it was constructed with."""
        before = parameters_of(self.target)
        if addresses is None:  # Set-up code, or training that the guard has left, may have run ahead.
            del self.target.param_groups[len(self._constructed["group sizes"]) :]
        else:
            self._set_groups(addresses)
        # The others keep their state's tensors to load into, since a CUDA graph knows those by their addresses.
        for parameter in set(before) - set(parameters_of(self.target)):
            self.target.state.pop(parameter, None)

    def _set_groups(self, addresses: list[list[Any]]) -> None:
        groups = self.target.param_groups
        known: dict[Any, Tensor] = {**self._parameters(), **dict(enumerate(parameters_of(self.target)))}
        if not all(address in known for group in addresses for address in group):
            path = next(path for path, one in objects_in(self._everything) if one is self.target)
            raise StateError(
                f"{describe(path)} had gained a parameter group, whose parameters are in no module of `state`. "
                "Add that group before the loop if `run.resumed`"
            )
        del groups[len(addresses) :]
        groups += [dict(groups[0]) for _ in addresses[len(groups) :]]  # The load gives them their own settings.
        for group, members in zip(groups, addresses, strict=True):
            group["params"] = [known[address] for address in members]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _switches(target: Any) -> dict[str, dict[Any, Any]]:
    if isinstance(target, Optimizer):
        return {"group sizes": {number: len(group["params"]) for number, group in enumerate(target.param_groups)}}
    if not isinstance(target, nn.Module):
        return {}
    modes = {}
    trained = {}
    shapes = {}
    for prefix, layer in target.named_modules():  # One walk, since every save pays for it.
        name = plain_key(target, prefix)
        modes[name] = layer.training
        for key, parameter in layer._parameters.items():
            if parameter is not None:
                trained[f"{name}.{key}".lstrip(".")] = parameter.requires_grad
        for key, buffer in layer._buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                shapes[f"{name}.{key}".lstrip(".")] = tuple(buffer.shape)
    return {"training": modes, "requires_grad": trained, "buffer shapes": shapes}


def _layers(module: nn.Module) -> dict[str, nn.Module]:
    return {plain_key(module, name): layer for name, layer in module.named_modules()}


def _resize_buffers(module: nn.Module, keys: list[str], saved: Mapping[str, Any]) -> None:
    if not keys:
        return
    layers = _layers(module)
    for key in keys:
        owner, _, name = key.rpartition(".")
        layer = layers.get(owner)
        if layer is None:
            continue
        old = layer._buffers.get(name)
        if old is None or (not nn.parameter.is_lazy(old) and old.shape != saved[key].shape):
            neighbour = old
            if neighbour is None:
                neighbour = next(module.parameters(), torch.empty(0))
            layer._buffers[name] = torch.empty(saved[key].shape, dtype=saved[key].dtype, device=neighbour.device)


def inner_optimizers(target: Any) -> dict[str, Optimizer]:
    """A wrapper may leave them out of its state. If it does not, a checkpoint still holds each tensor once."""
    if not isinstance(target, Optimizer):
        return {}
    shared = getattr(target, "state", None)
    return {path: one for path, one in optimizers_within(target).items() if path and one.state is not shared}


# torchmetrics is never imported here: whoever has one of its objects has it.


def is_torchmetrics(value: Any, class_name: str = "Metric") -> bool:
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), class_name, ()))


def _metrics(target: Any) -> dict[str, Any]:
    if not isinstance(target, nn.Module) or "torchmetrics" not in sys.modules:
        return {}
    return {plain_key(target, name): layer for name, layer in target.named_modules() if is_torchmetrics(layer)}


def accumulated(metric: Any) -> dict[str, Any]:
    """A copy of what a metric has seen."""
    state = tree_map_only(Tensor, lambda one: one.detach().clone(), metric.metric_state)
    return {"updates": metric.update_count, "state": state}


def restore_accumulated(metric: Any, saved: Mapping[str, Any]) -> None:
    # Not through `reset`, with which a wrapper would also empty the objects inside it.
    metric._update_count = saved["updates"]
    metric._computed = None
    metric._forward_cache = None
    for key, value in saved["state"].items():
        device = metric.device
        if metric.compute_on_cpu and isinstance(value, list):
            device = "cpu"
        setattr(metric, key, tree_map_only(Tensor, methodcaller("to", device, copy=True), value))
