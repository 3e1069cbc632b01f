"""Loading an optimizer, or anything that wraps one, so that it comes back as it was saved."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from milepost.core.checkpoint.fit import holds
from milepost.core.checkpoint.reach import within


def optimizers_within(target: Any) -> dict[str, Optimizer]:
    """By their paths. Accelerate's wrapper, which has no parameter groups of its own, is passed through."""
    return {path: one for path, one in within(target) if isinstance(one, Optimizer) and "param_groups" in vars(one)}


@contextmanager
def loading_faithfully(target: Any) -> Iterator[None]:
    """Within this block, mend each load of an optimizer in `target`, by whatever way its state gets to it."""
    with ExitStack() as hooks:
        for optimizer in optimizers_within(target).values():
            if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):  # Some wrappers skip torch's constructor.
                load = _Load(optimizer)
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(load.before))
                hooks.enter_context(optimizer.register_load_state_dict_post_hook(load.after, prepend=True))
        yield


class _Load:
    def __init__(self, optimizer: Optimizer) -> None:
        self._groups = optimizer.param_groups
        self._state = optimizer.state
        self._saved: Mapping[str, Any] = {}
        self._held_by_state: dict[torch.Tensor, dict[str, Any]] = {}
        self._held_by_groups: list[dict[str, Any]] = []

    def before(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        self._saved = saved
        if _is_torchs(optimizer) or any(group.get("capturable") for group in optimizer.param_groups):
            self._held_by_state = {parameter: dict(state) for parameter, state in optimizer.state.items()}
            self._held_by_groups = [dict(group) for group in optimizer.param_groups]

    def after(self, optimizer: Optimizer) -> None:
        self._keep_containers(optimizer)
        self._undo_casts(optimizer)
        for parameter, held in self._held_by_state.items():
            _keep_tensors(held, optimizer.state.get(parameter, {}))
        for held, group in zip(self._held_by_groups, optimizer.param_groups, strict=False):
            _keep_tensors(held, group)

    def _keep_containers(self, optimizer: Optimizer) -> None:
        """torch loads into new ones. A wrapper that shares the old ones would go on to set rates that nobody reads."""
        pairs: list[Any] = [(self._state, optimizer.state), *zip(self._groups, optimizer.param_groups, strict=True)]
        for old, new in pairs:
            if old is not new:
                old.clear()
                old.update(new)
        optimizer.state = self._state
        optimizer.param_groups = self._groups

    def _undo_casts(self, optimizer: Optimizer) -> None:
        """torch casts all state to its parameter's dtype, whatever dtype the optimizer keeps it in."""
        is_torchs = _is_torchs(optimizer)
        for own, group in zip(optimizer.param_groups, self._saved["param_groups"], strict=True):
            for parameter, key in zip(own["params"], group["params"], strict=True):
                for name, value in self._saved["state"].get(key, {}).items():
                    loaded = optimizer.state[parameter].get(name)
                    if not (isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor)) or name == "step":
                        continue
                    # The moments of torch's own optimizers must follow a parameter that has been widened since.
                    follows = is_torchs and value.shape == parameter.shape and holds(loaded.dtype, value.dtype)
                    if loaded.dtype != value.dtype and not follows:
                        optimizer.state[parameter][name] = value.to(loaded.device, copy=True)


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _keep_tensors(held: Mapping[str, Any], loaded: dict[str, Any]) -> None:
    """Put the loaded values into the tensors that were there. A CUDA graph goes on using those, by their addresses."""
    for name, new in loaded.items():
        old = held.get(name)
        is_dense = all(type(one) is torch.Tensor and one.layout is torch.strided for one in (old, new))
        if old is not None and is_dense and _form(old) == _form(new):
            old.detach().copy_(new)
            loaded[name] = old


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
