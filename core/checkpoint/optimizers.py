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

    def before(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        self._saved = saved

    def after(self, optimizer: Optimizer) -> None:
        self._keep_containers(optimizer)
        self._undo_casts(optimizer)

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
        is_torchs = type(optimizer).__module__.startswith("torch.optim")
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
