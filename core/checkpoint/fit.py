"""Finds the reasons why saved state does not fit a live object, without changing the object."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from milepost.core.checkpoint.encode import short_name
from milepost.core.checkpoint.generators import Generator, is_generator, set_generator_state
from milepost.core.checkpoint.wrappers import plain_state, resolve

# Optimizer state that has its parameter's shape. Other state, such as Adafactor's factors, may have any.
_MOMENTS = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "grad_avg"),
    *("acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}
_ADDED_TO_GROUPS = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}


def misfits(target: Any, saved: Any) -> Iterator[str]:
    """What can be seen to be wrong before loading `saved` into `target`."""
    if is_generator(target):
        yield from _generator(target, saved)
    elif isinstance(target, nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        if not isinstance(saved, Mapping):
            yield f"the checkpoint has a {type(saved).__name__} here, not a state dict"
        elif isinstance(target, nn.Module):
            yield from _module(target, saved)
        elif isinstance(target, torch.optim.Optimizer):
            yield from _optimizer(target, saved)
        else:  # A scheduler loads any dict without complaint. Its private keys vary with torch's version.
            public = [key for key in target.state_dict() if not key.startswith("_")]
            yield from key_misfits(public, [key for key in public if key in saved])
    elif isinstance(target, torch.amp.GradScaler):
        keys = saved if isinstance(saved, Mapping) else ()
        yield from key_misfits(target.state_dict(), keys)


def key_misfits(wanted: Collection[Any], saved: Collection[Any]) -> Iterator[str]:
    """The keys that only one side has."""
    for what, keys in (
        ("missing from the checkpoint", [key for key in wanted if key not in saved]),
        ("extra in the checkpoint", [key for key in saved if key not in wanted]),
    ):
        if keys:
            more = f" and {len(keys) - 20} more" if len(keys) > 20 else ""
            yield f"{what}: {', '.join(map(repr, keys[:20]))}{more}"


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` can represent every value of `narrow`."""
    if wide == narrow:
        return True
    if (wide.is_floating_point, wide.is_complex) != (narrow.is_floating_point, narrow.is_complex):
        return False
    try:
        return torch.promote_types(wide, narrow) == wide
    except RuntimeError:  # torch promotes neither float8 nor the wider unsigned integers.
        return wide.is_floating_point and wide.itemsize >= 4


def _module(module: nn.Module, saved: Mapping[str, Any]) -> Iterator[str]:
    own = plain_state(module)
    yield from key_misfits(own, saved)
    first_keys: dict[object, str] = {}
    for key, tensor in own.items():
        if key not in saved or not isinstance(tensor, torch.Tensor):
            continue
        value = saved[key]
        if not isinstance(value, torch.Tensor):
            yield f"{key!r} is a {type(value).__name__} in the checkpoint, but a tensor here"
        elif value.shape != tensor.shape:
            _, owner = resolve(module, key)
            if not _takes_any_shape(owner):
                yield f"{key!r} has shape {tuple(value.shape)} in the checkpoint, but {tuple(tensor.shape)} here"
        elif not holds(tensor.dtype, value.dtype):
            yield f"{key!r} is {short_name(value.dtype)} in the checkpoint; {short_name(tensor.dtype)} would lose bits"
        elif type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.data_ptr():
            first = first_keys.setdefault((tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()), key)
            if saved[first] is not value and not torch.equal(saved[first], value):
                yield f"{first!r} and {key!r} are tied here, but differ in the checkpoint"


def _takes_any_shape(module: nn.Module) -> bool:
    """Quantization's observers take their buffers' shapes from what they load."""
    # torch means to remove this package, and a checkpoint that fits must load without it.
    from torch.ao.quantization import FakeQuantize, UniformQuantizationObserverBase

    return isinstance(module, FakeQuantize | UniformQuantizationObserverBase)


def _optimizer(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> Iterator[str]:
    if "state" not in saved or "param_groups" not in saved:
        own = optimizer.state_dict()
        if "param_groups" in own and "state" in own:
            yield "the checkpoint has no optimizer's state here"
        else:  # A wrapper with a layout of its own.
            yield from key_misfits(own, saved)
        return
    groups = saved["param_groups"]
    if len(groups) != len(optimizer.param_groups):
        yield f"the checkpoint has {len(groups)} parameter groups, but the optimizer {len(optimizer.param_groups)}"
        return
    for number, (own, group) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        ours = own.keys() - _ADDED_TO_GROUPS
        theirs = group.keys() - _ADDED_TO_GROUPS
        if ours - theirs and theirs - ours:  # A one-sided difference is only another version of torch.
            settings = "; ".join(key_misfits(sorted(ours), sorted(theirs)))
            yield f"group {number} is another kind of optimizer's: {settings}"
        if len(own["params"]) != len(group["params"]):
            theirs_count = len(group["params"])
            our_count = len(own["params"])
            yield f"group {number} has {theirs_count} parameters in the checkpoint, but {our_count} here"
            continue
        for parameter, key in zip(own["params"], group["params"], strict=True):
            for name, value in saved["state"].get(key, {}).items():
                is_moment = name in _MOMENTS and isinstance(value, torch.Tensor) and value.ndim
                if is_moment and not nn.parameter.is_lazy(parameter) and value.shape != parameter.shape:
                    yield (
                        f"{name!r} of parameter {key} has shape {tuple(value.shape)} in the checkpoint, "
                        f"but the parameter has {tuple(parameter.shape)}"
                    )


def _generator(generator: Generator, saved: Any) -> Iterator[str]:
    try:
        if isinstance(generator, torch.Generator):
            torch.Generator(generator.device).set_state(saved)
        else:
            set_generator_state(copy.deepcopy(generator), saved)
    except (TypeError, ValueError, KeyError, AttributeError, RuntimeError) as error:
        yield f"the checkpoint has no state for this kind of generator ({error})"
