"""`wandb.watch`: histograms of a model's gradients and parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from milepost.adapters.wandb.unsupported import omissions
from milepost.core.errors import UsageError
from milepost.core.media.histogram import Histogram


class _Every:
    """A hook that acts at every n-th call. A copy of the model, or its pickle, gets one that never does."""

    def __init__(self, calls: int = 0, action: Callable[..., None] | None = None) -> None:
        self._calls = calls
        self._action = action
        self._count = 0

    @torch._disable_dynamo
    def __call__(self, *arguments: Any) -> None:
        self._count += 1
        if self._action is not None and self._count >= self._calls:
            self._count = 0
            self._action(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Every, ()


class Watcher:
    """`log` adds to the open row."""

    def __init__(self, log: Callable[[dict[str, Any]], None]) -> None:
        self._log = log
        self._hooks: dict[nn.Module, list[RemovableHandle]] = {}

    def watch(self, models: Any, kind: str | None, every: int, index: int | None) -> None:
        if kind not in ("gradients", "parameters", "all", None):
            raise UsageError(f"watch takes log='gradients', 'parameters', 'all' or None, not {kind!r}")
        if index is None:
            index = len(self._hooks)
        for number, model in enumerate(_listed(models), index):
            if not isinstance(model, nn.Module):
                raise UsageError(f"watch takes a torch.nn.Module, not a {type(model).__name__}")
            self.unwatch(model)
            prefix = f"graph_{number}" if number else ""
            hooks = self._hooks[model] = []
            with omissions.storing("what wandb.watch sees"):  # A scripted or lazy module takes no hooks.
                if kind in ("parameters", "all"):
                    hooks.append(model.register_forward_hook(_Every(every, partial(self._log_parameters, prefix))))
                for name, parameter in model.named_parameters():
                    if kind in ("gradients", "all") and parameter.requires_grad:
                        hook = _Every(every, partial(self._log_values, f"gradients/{prefix}{name}"))
                        hooks.append(parameter.register_hook(unserializable_hook(hook)))

    def unwatch(self, models: Any = None) -> None:
        if models is None:
            models = list(self._hooks)
        for model in _listed(models):
            for hook in self._hooks.pop(model, ()):
                hook.remove()

    def _log_parameters(self, prefix: str, model: nn.Module, *unused: Any) -> None:
        for name, parameter in model.named_parameters():
            self._log_values(f"parameters/{prefix}{name}", parameter)

    def _log_values(self, name: str, values: Tensor) -> None:
        with omissions.storing(repr(name)):
            if hasattr(values, "to_local"):  # The other ranks have no run, and would not join a collective.
                values = values.to_local()
            self._log({name: Histogram(values.detach())})


def _listed(models: Any) -> list[Any]:
    return list(models) if isinstance(models, list | tuple) else [models]
