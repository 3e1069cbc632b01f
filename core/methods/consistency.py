"""Consistency tuning (ECT, Geng et al. 2024), and its distillation mode."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from milepost.core.methods.trajectories import TrajectoryConfig, TrajectoryMethod
from milepost.core.training.config import NonNegativeFloat
from milepost.core.training.method import StepResult

_LOWEST_SIGMA = 1e-6
_FALLBACK_RATIO = 0.999


class ConsistencyConfig(TrajectoryConfig):
    mode: Literal["tuning", "distillation"] = "tuning"
    # c in √(‖·‖² + c²) − c, whose square must fit float32. 0: the plain norm.
    huber_constant: Annotated[NonNegativeFloat, Field(le=1e19)] = 0.0
    loss_weighting: Literal["gap", "sqrt_gap", "c_out", "c_out_sq", "sigma_sq", "one"] = "gap"  # What divides it.


def lower_sigma(t: Tensor, ratio: float) -> Tensor:
    """The noise level r < t whose output is the target at t. It closes in on t as `ratio` goes to 1."""
    r = (t * (1 - (1 - ratio) * (1 + 8 * torch.sigmoid(-t)))).clamp_min(_LOWEST_SIGMA)
    # Rounding or the floor may leave no gap to divide by. The next float below t would teach only rounding errors.
    return r.where(r < t, _FALLBACK_RATIO * t)


class Consistency(TrajectoryMethod):
    """Trains `net` to give the same image at two noise levels of one trajectory. `CTScheduleCallback` sets `ratio`."""

    Config = ConsistencyConfig
    config: ConsistencyConfig

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.ratio = 0.5

    def training_step(self, data_batch: Any, iteration: int) -> StepResult:
        real = data_batch["real"].float()
        labels = data_batch.get("condition")
        t = self.draw_sigma(real)
        r = lower_sigma(t, self.ratio)
        x_t = real + t * torch.randn_like(real)
        gpus = [real.device] if real.is_cuda else []
        # The generator is put back, so that the target is computed under the same dropout mask.
        with torch.random.fork_rng(devices=gpus):
            denoised = self.net(x_t, t, labels)
        with torch.no_grad():
            # Towards the image itself this keeps ε; towards the teacher's estimate it is an Euler step of its ODE.
            origin = self.origin(x_t, t, data_batch)
            target = self.net(origin + (r / t) * (x_t - origin), r, labels)
        distance = self._distance(denoised - target)
        loss = (distance / self._divisor(t, r).flatten()).mean()
        return {"total_loss": loss, "unweighted_loss": distance.mean().detach()}, {"denoised": denoised.detach()}

    def _divisor(self, t: Tensor, r: Tensor) -> Tensor:
        match self.config.loss_weighting:
            case "gap":
                return t - r
            case "sqrt_gap":
                return (t - r).sqrt()
            case "c_out":
                return self.net.loss_weight(t).rsqrt()
            case "c_out_sq":
                return 1 / self.net.loss_weight(t)
            case "sigma_sq":
                return t.square()
            case "one":
                return torch.ones_like(t)

    def _distance(self, difference: Tensor) -> Tensor:
        c = self.config.huber_constant
        norm = torch.linalg.vector_norm(difference, dim=(1, 2, 3))  # Unlike √Σ, its gradient at 0 is finite.
        if c == 0:
            return norm
        return (norm.square() + c**2).sqrt() - c
