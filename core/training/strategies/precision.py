"""Half-precision forward passes or parameters, float32 master weights, and loss scaling."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import get_total_norm

from milepost.core.checkpoint.shards import is_sharded, local, spread_like, whole
from milepost.core.training.devices import map_leaves
from milepost.core.training.method import Method

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    """One of `fp32`, `amp_bf16`, `amp_fp16`, `pure_bf16` and `pure_fp16`."""

    def __init__(self, name: str, device: torch.device) -> None:
        kind, _, half = name.partition("_")
        self.dtype = _HALVES.get(half)
        self.pure = kind == "pure"
        self.scaler = torch.amp.GradScaler(device.type) if half == "fp16" else None
        self._device = device

    def prepare(self, model: Method, averages: Collection[str]) -> None:
        """With pure precision, keep float32 masters of what is trained, and halve every module but the EMAs."""
        if not self.pure:
            return
        trained = model.optimizer_configs()
        for name, module in model.model_dict.items():
            if name in trained and name not in model.master_weights:
                named = [(key, one) for key, one in module.named_parameters() if one.requires_grad]
                model.master_weights[name] = {key: one.detach().to(torch.float32, copy=True) for key, one in named}
            if name in averages:
                continue
            if model.casts_inputs:  # Then it also decides in which precision its buffers are used.
                for parameter in module.parameters():
                    parameter.data = parameter.data.to(self.dtype)
                for layer in module.modules():
                    if isinstance(layer, _BatchNorm):  # Its kernel takes weights and statistics of one type only.
                        layer.to(self.dtype)
            elif self.dtype is torch.float16:  # Unlike `to`, these two leave the sums of torchmetrics in float32.
                module.half()
            else:
                module.bfloat16()

    def cast(self, model: Method, batch: Any) -> Any:
        if not self.pure or model.casts_inputs:
            return batch
        return map_leaves(self._halved, batch)

    def _halved(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return leaf.to(self.dtype)
        return leaf

    def forward_pass(self) -> AbstractContextManager[Any]:
        if self.dtype is None or self.pure:
            return nullcontext()
        # A cached cast from a pass without gradients would cut a later pass of the same net off from them.
        return torch.autocast(self._device.type, self.dtype, cache_enabled=False)


class Unscaling:
    """Shows a GradScaler all of a step's gradients as one optimizer, so they are checked once and skip together."""

    _step_supports_amp_scaling = True  # The scaler then hands over its verdict, without reading it on the host.
    found_inf: Tensor

    def __init__(self, grads: list[Tensor]) -> None:
        checked = []
        for grad in grads:
            if grad.is_sparse:
                checked.append(grad._values())
            else:
                checked.append(local(grad))
        sharded = [grad for grad in grads if is_sharded(grad)]
        if sharded:
            checked.append(whole(get_total_norm(sharded)))  # Not finite on every rank, if any rank's shard is not.
        holders = [grad.detach() for grad in checked]
        for holder, grad in zip(holders, checked, strict=True):
            holder.grad = grad
        self.param_groups = [{"params": holders}]
        self.overflowed = checked[0].new_zeros((), dtype=torch.bool)

    def step(self) -> None:
        self.overflowed = self.found_inf > 0


def take_gradient(half: Tensor, master: Tensor) -> None:
    if half.grad is None:
        return
    if master.grad is None:
        master.grad = half.grad.float()
    elif master.grad.is_sparse:  # Nothing dense or of another dtype can be added to it.
        master.grad = half.grad.float() + master.grad
    else:
        master.grad.add_(half.grad)
    half.grad = None


class MasterWeights:
    """One module's float32 masters: the tensors that its optimizer steps."""

    _only_copies_state = True  # A resume can then read the masters straight from the file.

    def __init__(self, model: Method, name: str) -> None:
        self.masters = model.master_weights[name]
        parameters = dict(model.model_dict[name].named_parameters())
        self._halves = [parameters[key] for key in self.masters]

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each half-precision parameter, with its master."""
        return zip(self._halves, self.masters.values(), strict=True)

    def take_gradients(self) -> None:
        """Called after each backward pass, so that micro-batches add up in float32."""
        for half, master in self.pairs():
            take_gradient(half, master)

    def drop_gradients(self) -> None:
        for half in self._halves:
            half.grad = None

    @torch.no_grad()
    def take_changes(self) -> None:
        """Keep what has been written to the halves, which the next `publish` would undo."""
        for half, master in zip(map(local, self._halves), map(local, self.masters.values()), strict=True):
            master.copy_(master.where(master.to(half.dtype) == half, half))

    def publish(self) -> None:
        with torch.no_grad():
            torch._foreach_copy_(list(map(local, self._halves)), list(map(local, self.masters.values())))

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.masters)

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        if state_dict.keys() != self.masters.keys():
            raise ValueError(f"only one side has the master weights {sorted(state_dict.keys() ^ self.masters.keys())}")
        for key, master in self.masters.items():
            master.copy_(spread_like(master, state_dict[key]))
