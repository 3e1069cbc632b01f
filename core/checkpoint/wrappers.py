"""Translates a module's keys to and from those it would have without torch.compile, DataParallel or DDP around it."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from milepost.core.checkpoint.shards import spread_like
from milepost.core.errors import StateError

# Where torch.compile's wrapper and torch's activation checkpointing hold the real module.
_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def _wrapped_name(module: nn.Module) -> str | None:
    """The name under which a wrapper holds the real module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    # By name, because importing torch.compile's wrapper class takes seconds.
    return next((name for name in _WRAPPER_NAMES if name in module._modules), None)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any wrappers."""
    inner = module._modules.get(_wrapped_name(module) or "")
    return module if inner is None else unwrap(inner)


def without_wrappers(key: str) -> str:
    """As `plain_key`, without the module. DDP's name stays, since a real module may be called `module` too."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES)


def without_wrapper_names(weights: Any) -> Any:
    """A state dict that someone else saved, with each key as `without_wrappers` gives it."""
    if not any(f"{name}." in str(key) for key in weights for name in _WRAPPER_NAMES):
        return weights
    plain: Any = OrderedDict((without_wrappers(key), value) for key, value in weights.items())
    if hasattr(weights, "_metadata"):
        plain._metadata = OrderedDict((without_wrappers(key), value) for key, value in weights._metadata.items())
    return plain


def resolve(module: nn.Module, key: str) -> tuple[str, nn.Module]:
    """`key` without the wrappers' names, and the innermost module that it leads to."""
    parts = key.split(".")
    kept = []
    while parts:
        wrapped = _wrapped_name(module)
        child = module._modules.get(wrapped or parts[0])
        if child is None:
            break
        if wrapped is None:
            kept.append(parts.pop(0))
        elif parts[0] == wrapped:  # Some wrappers drop their name from the keys themselves.
            parts.pop(0)
        module = child
    return ".".join(kept + parts), module


def plain_key(module: nn.Module, key: str) -> str:
    """`key` without the wrappers' names. Most keys can have none, which spares every save a walk for each."""
    if "module" in key or "_orig_mod" in key:
        return resolve(module, key)[0]
    return key


def plain_state(module: nn.Module) -> dict[str, Any]:
    """The module's state dict, as if nothing in it were wrapped. What a lazy layer has yet to make is None."""
    own = module.state_dict()
    state: Any = OrderedDict()
    for key, value in own.items():
        state[plain_key(module, key)] = None if nn.parameter.is_lazy(value) else value
    if hasattr(own, "_metadata"):  # A wrapper's entry comes first, so the real module's replaces it.
        state._metadata = OrderedDict((plain_key(module, key), value) for key, value in own._metadata.items())
    return state


def load_plain_state(module: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load what `plain_state` gave, however either module is wrapped."""
    own = module.state_dict()
    state: Any = OrderedDict()
    for key, old in own.items():
        value = saved[plain_key(module, key)]
        owner, is_of_weight, _ = key.partition("weight.")
        if is_of_weight and f"{owner}weight" in own:
            # bitsandbytes lists the scales of a 4-bit weight under its name, and refuses to load them.
            if not torch.equal(old, value.to(old.device)):
                raise StateError(f"{key} differs from the checkpoint's, so this is another model or quantization")
            continue
        if value is None and nn.parameter.is_lazy(old):
            state[key] = old
        else:
            state[key] = spread_like(old, value)
    if hasattr(saved, "_metadata"):
        names = {name: plain_key(module, name) for name, _ in module.named_modules(remove_duplicate=False)}
        state._metadata = {name: saved._metadata[plain] for name, plain in names.items() if plain in saved._metadata}
    module.load_state_dict(state)
