"""MeanFlow (Geng et al. 2025): learn a flow's mean velocity between two times, so that one call goes the whole way."""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from milepost.core.methods.trajectories import TrajectoryConfig, TrajectoryMethod
from milepost.core.networks.sampling import euler_sample, flow_sigma, flow_time
from milepost.core.networks.tangents import draw_dropout_in_float32, tangent_of
from milepost.core.training.config import Float, NonNegativeFloat
from milepost.core.training.method import StepResult

_Share = Annotated[Float, Field(ge=0, le=1)]
_LEAST_ERROR = 0.001


class MeanFlowConfig(TrajectoryConfig):
    """The defaults are the paper's for ImageNet."""

    mode: Literal["training", "distillation"] = "training"
    log_sigma_mean: Float = -0.4
    log_sigma_std: NonNegativeFloat = 1.0
    equal_time_share: _Share = 0.75  # The images with r = t, on which this is flow matching.
    adaptive_power: _Share = 1.0  # p in e / (e + 0.001)^p. 0: the plain squared error.


def mean_velocity(net: Callable[..., Tensor], z: Tensor, r: Tensor, t: Tensor, labels: Tensor | None) -> Tensor:
    """u, for which z_r = z − (t − r)·u. It comes from D as the velocity of flow matching does."""
    return (z - net(z / (1 - t), flow_sigma(t), labels, span=t - r)) / t


class MeanFlow(TrajectoryMethod):
    """Trains u towards w − (t − r)·du/dt, where w is the velocity at z = (1 − t)·x + t·ε."""

    Config = MeanFlowConfig
    config: MeanFlowConfig

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.net.backbone.add_span_input()
        draw_dropout_in_float32(self.net)

    def training_step(self, data_batch: Any, iteration: int) -> StepResult:
        real = data_batch["real"].float()
        labels = data_batch.get("condition")
        r, t = self._draw_times(real)
        z = (1 - t) * real + t * torch.randn_like(real)
        velocity = (z - self.origin(z / (1 - t), flow_sigma(t), data_batch)) / t

        def u(net: Callable[..., Tensor], z: Tensor, t: Tensor) -> Tensor:
            return mean_velocity(net, z, r, t, labels)

        target = velocity - (t - r) * tangent_of(u, self.net, at=(z, t), along=(velocity, torch.ones_like(t)))
        predicted = u(self.net, z, t)
        error = (predicted - target).square().sum(dim=(1, 2, 3))
        loss = error / (error.detach() + _LEAST_ERROR) ** self.config.adaptive_power
        losses = {"total_loss": loss.mean(), "unweighted_loss": error.mean().detach()}
        return losses, {"denoised": z - t * predicted.detach()}

    def run_sampler(self, net: nn.Module, noise: Tensor, labels: Tensor | None, steps: int | None) -> Tensor:
        """An Euler step with the mean velocity is exact, so more steps need no fresh noise."""
        sigmas = self.sample_sigmas(steps)
        spans = {sigma: flow_time(sigma) - flow_time(lower) for sigma, lower in pairwise([*sigmas, 0.0])}
        return euler_sample(lambda x, sigma, labels: net(x, sigma, labels, span=spans[sigma]), noise, labels, sigmas)

    def _draw_times(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """r ≤ t. A draw above the sampler's start is moved there, since that jump is the one that counts."""
        start = self.sample_sigmas()[0]
        first = flow_time(self.draw_sigma(x).clamp_max(start))
        second = flow_time(self.draw_sigma(x).clamp_max(start))
        t = torch.maximum(first, second)
        is_equal = torch.rand_like(t) < self.config.equal_time_share
        return t.where(is_equal, torch.minimum(first, second)), t
