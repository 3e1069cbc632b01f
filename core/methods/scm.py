"""sCM (Lu and Song 2025): a consistency model in continuous time, trained on the images or distilled."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from milepost.core.methods.trajectories import TrajectoryConfig, TrajectoryMethod
from milepost.core.networks.tangents import draw_dropout_in_float32, tangent_of
from milepost.core.training.config import Count, Float, NonNegativeFloat, OptimizerConfig, PositiveFloat
from milepost.core.training.method import StepResult

_FREQUENCIES = 16


class SCMConfig(TrajectoryConfig):
    """The noise levels, the warm-up and the constant are the paper's for CIFAR-10."""

    mode: Literal["training", "distillation"] = "training"
    log_sigma_mean: Float = -1.0
    log_sigma_std: NonNegativeFloat = 1.4
    tangent_warmup_iter: Count = 10_000
    tangent_constant: PositiveFloat = 0.1  # c in g / (RMS(g) + c).
    log_weight_optimizer: OptimizerConfig = OptimizerConfig()


class LogWeight(nn.Module):
    """a(σ), the learned logarithm of each noise level's weight in the loss. It starts at 0."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2 * _FREQUENCIES))

    def forward(self, sigma: Tensor) -> Tensor:
        frequencies = torch.logspace(-3, 2, _FREQUENCIES, base=2, device=sigma.device) * (math.pi / 2)
        angles = sigma.log()[:, None] * frequencies
        return (torch.cat([angles.cos(), angles.sin()], dim=1) * self.weight.float()).sum(dim=1)


class SCM(TrajectoryMethod):
    """Works in the time t = atan(σ / σ_d), at x_t = cos t·x + sin t·σ_d·ε.

    `log_weight` lies outside `net`, so that a teacher's weights fit and the EMA and exports hold only the denoiser.
    """

    Config = SCMConfig
    config: SCMConfig
    unsharded = ("log_weight",)

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.log_weight = LogWeight()
        draw_dropout_in_float32(self.net)

    def optimizer_configs(self) -> Mapping[str, OptimizerConfig]:
        return {"net": self.config.net_optimizer, "log_weight": self.config.log_weight_optimizer}

    def training_step(self, data_batch: Any, iteration: int) -> StepResult:
        real = data_batch["real"].float()
        sigma = self.draw_sigma(real)
        warmup = self.tangent_warmup(iteration)
        output, direction = self.output_and_direction(real + sigma * torch.randn_like(real), sigma, data_batch, warmup)
        rms = direction.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
        target = output.detach() + direction / (rms + self.config.tangent_constant)
        error = (output - target).square().mean(dim=(1, 2, 3))
        log_weight = self.log_weight(sigma.flatten())
        loss = log_weight.exp() * error / sigma.flatten() - log_weight
        if self.net.training:
            self.log("scm/tangent_warmup", warmup)
            self.log("scm/tangent_rms", rms.mean())
            self.log("scm/log_weight", log_weight.mean().detach())
        return {"total_loss": loss.mean(), "unweighted_loss": error.mean().detach()}, {}

    def tangent_warmup(self, iteration: int) -> float:
        """k, which brings in the unstable part of the direction slowly. At 0 this trains a diffusion model."""
        steps = self.config.tangent_warmup_iter
        if steps == 0:
            return 1.0
        return min(1.0, (iteration + self.resume_iter) / steps)

    def output_and_direction(
        self, noised: Tensor, sigma: Tensor, data_batch: Any, warmup: float
    ) -> tuple[Tensor, Tensor]:
        """F, with gradients, and the direction g in which it is to move, before that is normalised."""
        labels = data_batch.get("condition")
        sigma_data = self.config.net.sigma_data
        time = (sigma / sigma_data).atan()
        cos, sin = time.cos(), time.sin()
        x_t = cos * noised
        velocity = (cos * x_t - self.origin(noised, sigma, data_batch)) / sin

        def f(net: Callable[..., Tensor], x_t: Tensor, sigma: Tensor) -> Tensor:
            radius = (sigma.square() + sigma_data**2).sqrt()  # cos t is σ_d over it, and sin t is σ over it.
            denoised = net(x_t * radius / sigma_data, sigma, labels)
            return (x_t * sigma_data - denoised * radius) / (sigma_data * sigma)

        # By σ, since float32 tells large ones apart badly by their t. A change of cos t·sin t in t is one of σ in σ.
        tangent = tangent_of(f, self.net, at=(x_t, sigma), along=(cos * sin * velocity, sigma))
        output = f(self.net, x_t, sigma)
        towards_diffusion = -cos.square() * (sigma_data * output.detach() - velocity)
        return output, towards_diffusion - warmup * (cos * sin * x_t + sigma_data * tangent)
