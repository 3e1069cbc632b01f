"""Activation checkpointing: chosen blocks keep only their inputs, and run again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from milepost.core.errors import UsageError, listed
from milepost.core.notices import logger

_MARK = "_milepost_recomputed"


def matching_blocks(module: nn.Module, blocks: bool | Sequence[str]) -> dict[str, nn.Module]:
    """The outermost submodules that `blocks` chooses, by name.

    `blocks` is a list of fnmatch patterns over names and class names, or True for the patterns that the module and its
    submodules declare as `recompute_blocks`, each relative to itself.
    """
    if blocks is not True:
        chosen = _matches(module, blocks or ())
    elif _declares(module):
        chosen = _declared(module)
    else:
        chosen = _guessed(module)
    found: dict[str, nn.Module] = {}
    covered: set[nn.Module] = set()
    for name, one in module.named_modules():
        if one in covered or one not in chosen:
            continue
        if _is_callable(one):
            found[name] = one
            covered.update(one.modules())
        else:  # A ModuleList is never called, so it stands for what it holds.
            chosen.update(one.children())
    return found


def apply_recompute(module: nn.Module, blocks: bool | Sequence[str]) -> None:
    found = matching_blocks(module, blocks)
    inside = {inner for one in module.modules() if hasattr(one, _MARK) for inner in one.modules()}
    new = {name: block for name, block in found.items() if block not in inside}
    if new and blocks is True and not _declares(module):
        names = listed([name or "the whole module" for name in new])
        logger.info(f"{type(module).__name__} declares no recompute_blocks, so strategy.recompute takes: {names}")
    for block in new.values():
        # No wrapper module, which would change the keys; and no closure, which a deep copy would share.
        block.forward = partial(_forward, block, block.forward)
        setattr(block, _MARK, True)


def _matches(module: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    if isinstance(patterns, str):
        patterns = [patterns]
    return {
        one
        for name, one in module.named_modules(remove_duplicate=False)
        if name and any(fnmatchcase(name, pattern) or fnmatchcase(type(one).__name__, pattern) for pattern in patterns)
    }


def _declares(module: nn.Module) -> bool:
    return any(hasattr(one, "recompute_blocks") for one in module.modules())


def _declared(module: nn.Module) -> set[nn.Module]:
    return {block for one in module.modules() for block in _matches(one, getattr(one, "recompute_blocks", ()))}


def _guessed(module: nn.Module) -> set[nn.Module]:
    """The members of its lists that have layers inside, or else its Sequentials. A lone layer has nothing to drop."""
    lists = [one for one in module.modules() if isinstance(one, nn.ModuleList | nn.ModuleDict | nn.Sequential)]
    members = {member for one in lists for member in one.children() if _has_layers(member)}
    members = {one for one in members if not isinstance(one, ParametrizationList)}  # It computes a weight.
    return members or {one for one in lists if isinstance(one, nn.Sequential)}


def _has_layers(module: nn.Module) -> bool:
    return any(_is_callable(one) for one in module.modules() if one is not module)


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _forward(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (block.training and torch.is_grad_enabled()):
        return forward(*args, **kwargs)
    first: _Conditions | None = None

    # The keywords go in as one argument, since `checkpoint` would take some names for its own.
    def run(keywords: dict[str, Any], *inputs: Any) -> Any:
        nonlocal first
        if first is None:
            first = _Conditions(block, copy_buffers=True)
            return forward(*inputs, **keywords)
        with first.restored():
            return forward(*inputs, **keywords)

    versions = _versions((args, kwargs))
    output = checkpoint(run, kwargs, *args, use_reentrant=False)
    if _versions((args, kwargs)) != versions:
        raise UsageError(
            f"strategy.recompute cannot repeat a {type(block).__name__} that changes its input in place. "
            "Set inplace=False in its first layer, or choose other blocks.",
            keys=["strategy.recompute"],
        )
    return output


def _versions(inputs: Any) -> list[int]:
    return [one._version for one in tree_leaves(inputs) if isinstance(one, torch.Tensor) and not one.is_inference()]


class _Conditions:
    """What a block's forward pass depends on, beside its inputs, that may change before the backward pass."""

    def __init__(self, block: nn.Module, copy_buffers: bool) -> None:
        self._block = block
        modules = list(block.modules())
        self._modes = [(one, one.training) for one in modules]
        # `functional_call` swaps parameters for one call. Sharded ones are left to FSDP, which swaps them itself.
        self._parameters = [
            (one, name, tensor, tensor.requires_grad)
            for one in modules
            for name, tensor in one._parameters.items()
            if tensor is not None and type(tensor) in (torch.Tensor, nn.Parameter)
        ]
        self._buffers = [
            (one, name, tensor) for one in modules for name, tensor in one._buffers.items() if tensor is not None
        ]
        if copy_buffers:
            self._buffers = [(one, name, tensor.clone()) for one, name, tensor in self._buffers]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The second pass updates copies of the buffers, so that BatchNorm counts each batch once."""
        present = _Conditions(self._block, copy_buffers=False)
        self._put(copy_buffers=True)
        try:
            yield
        finally:
            present._put(copy_buffers=False)

    def _put(self, copy_buffers: bool) -> None:
        for module, training in self._modes:
            if module.training != training:
                module.training = training
        for module, name, parameter, requires_grad in self._parameters:
            module._parameters[name] = parameter
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
        for module, name, buffer in self._buffers:
            module._buffers[name] = buffer.clone() if copy_buffers else buffer
