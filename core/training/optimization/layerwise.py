"""LARS and LAMB: optimizers that scale each tensor's update by its own norm, for large batches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from milepost.core.checkpoint.shards import local, whole


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    """The 2-norm of each tensor, as one vector on their device."""
    return whole(torch.stack(torch._foreach_norm(list(tensors))))


def _scale(updates: list[Tensor], above: Tensor, below: Tensor) -> None:
    # A layer that starts at zero would never move, and one without a gradient would become NaN.
    ratios = torch.where((above > 0) & (below > 0), above / below, 1.0)
    torch._foreach_mul_([local(update) for update in updates], ratios.unbind())


class _Layerwise(torch.optim.Optimizer):
    """The tensors whose positions are in the group's `excluded` get neither weight decay nor a trust ratio."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                excluded = set(group["excluded"])
                for adapt in (True, False):
                    weights = [
                        weight
                        for index, weight in enumerate(group["params"])
                        if weight.grad is not None and (index not in excluded) == adapt
                    ]
                    if weights:
                        self._update(group, weights, [weight.grad for weight in weights], adapt)
        return loss

    def _update(self, group: dict[str, Any], weights: list[Tensor], grads: list[Tensor], adapt: bool) -> None:
        raise NotImplementedError

    def _buffers(self, name: str, weights: list[Tensor]) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


class LARS(_Layerwise):
    """You et al. 2017, algorithm 1: λ = η‖w‖ / (‖g‖ + β‖w‖), v ← m·v + lr·λ·(g + βw), w ← w − v."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        lr: float,
        momentum: float,
        weight_decay: float,
        trust_coefficient: float,
        excluded: list[int],
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(tensors, {**settings, "trust_coefficient": trust_coefficient, "excluded": excluded})

    def _update(self, group: dict[str, Any], weights: list[Tensor], grads: list[Tensor], adapt: bool) -> None:
        updates = grads
        if adapt:
            decay = group["weight_decay"]
            sizes = _norms(weights)
            updates = list(torch._foreach_add(grads, weights, alpha=decay))
            _scale(updates, group["trust_coefficient"] * sizes, _norms(grads) + decay * sizes)
        velocities = self._buffers("momentum_buffer", weights)
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, updates, alpha=group["lr"])
        torch._foreach_sub_(weights, velocities)


class LAMB(_Layerwise):
    """You et al. 2020, algorithm 2: u = m̂ / (√v̂ + ε) + λw, w ← w − lr·u·‖w‖ / ‖u‖."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        excluded: list[int],
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(tensors, {**settings, "excluded": excluded})

    def _update(self, group: dict[str, Any], weights: list[Tensor], grads: list[Tensor], adapt: bool) -> None:
        beta1, beta2 = group["betas"]
        means = self._buffers("exp_avg", weights)
        squares = self._buffers("exp_avg_sq", weights)
        for weight in weights:
            self.state[weight]["step"] = self.state[weight].get("step", 0) + 1
        steps = [self.state[weight]["step"] for weight in weights]
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)

        spreads = torch._foreach_div(squares, [1 - beta2**step for step in steps])
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, group["eps"])
        updates = list(torch._foreach_div(means, [1 - beta1**step for step in steps]))
        torch._foreach_div_(updates, spreads)
        if adapt:
            torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
            _scale(updates, _norms(weights), _norms(updates))
        torch._foreach_add_(weights, updates, alpha=-group["lr"])
