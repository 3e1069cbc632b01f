"""Consistency tuning (ECT, Geng et al. 2024), and its distillation mode."""

from typing import Any, Literal

import torch
from torch import Tensor

from milepost.core.methods.generative import StudentConfig, StudentMethod
from milepost.core.training.config import NonNegativeFloat
from milepost.core.training.method import StepResult


class ConsistencyConfig(StudentConfig):
    mode: Literal["tuning", "distillation"] = "tuning"
    huber_constant: NonNegativeFloat = 0.0  # c in √(‖·‖² + c²) − c. 0: the plain norm.


def lower_sigma(t: Tensor, ratio: float) -> Tensor:
    """The noise level r < t whose output is the target at t. It closes in on t as `ratio` goes to 1."""
    return (t * (1 - (1 - ratio) * (1 + 8 * torch.sigmoid(-t)))).clamp_min(1e-6)


class Consistency(StudentMethod):
    """Trains `net` to give the same image at two noise levels of one trajectory. `CTScheduleCallback` sets `ratio`."""

    Config = ConsistencyConfig
    config: ConsistencyConfig

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.ratio = 0.5
        if self.config.mode == "distillation":
            self.keep_teacher()

    def training_step(self, data_batch: Any, iteration: int) -> StepResult:
        real, labels = data_batch["real"].float(), data_batch.get("condition")
        t = self.draw_sigma(real)
        r = lower_sigma(t, self.ratio)
        x_t = real + t * torch.randn_like(real)
        # The generator is put back, so that the target is computed under the same dropout mask.
        with torch.random.fork_rng(devices=[real.device] if real.is_cuda else []):
            denoised = self.net(x_t, t, labels)
        with torch.no_grad():
            # Towards the image itself this keeps ε; towards the teacher's estimate it is an Euler step of its ODE.
            origin = self.teacher(x_t, t, labels) if self.config.mode == "distillation" else real
            target = self.net(origin + (r / t) * (x_t - origin), r, labels)
        distance = self._distance(denoised - target)
        loss = (distance / (t - r).flatten()).mean()
        return {"total_loss": loss, "unweighted_loss": distance.mean().detach()}, {"denoised": denoised.detach()}

    def _distance(self, difference: Tensor) -> Tensor:
        c = self.config.huber_constant
        norm = torch.linalg.vector_norm(difference, dim=(1, 2, 3))  # Unlike √Σ, its gradient at 0 is finite.
        return (norm.square() + c**2).sqrt() - c if c else norm
