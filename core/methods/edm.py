"""EDM (Karras et al. 2022): the diffusion model that the students learn from."""

from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from milepost.core.methods.generative import GenerativeConfig, GenerativeMethod
from milepost.core.networks.denoiser import one_hot
from milepost.core.networks.sampling import ChosenSigmas, check_in_range, guide, heun_sample, sigma_ladder
from milepost.core.training.config import Fraction, NonNegativeFloat, SamplerSteps
from milepost.core.training.method import StepResult


class EDMConfig(GenerativeConfig):
    label_dropout: Fraction = 0.0  # Guidance needs a network that has also learned to do without the label.
    guidance_scale: NonNegativeFloat = 1.0  # For sampling. 1: no guidance.
    sample_steps: SamplerSteps = 10
    sample_sigmas: ChosenSigmas = ()  # In place of the ladder of `sample_steps`.

    @model_validator(mode="after")
    def _can_be_guided(self) -> Self:
        self.check_guidance(self.guidance_scale)
        return self


class EDM(GenerativeMethod):
    """Trains `net` to denoise at every noise level, and samples with Heun's method."""

    Config = EDMConfig
    config: EDMConfig
    solver = staticmethod(heun_sample)

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        check_in_range("model.sample_sigmas", self.config.sample_sigmas, self.sigma_range)

    def training_step(self, data_batch: Any, iteration: int) -> StepResult:
        real = data_batch["real"].float()
        labels = one_hot(data_batch.get("condition"), self.config.net.num_classes)
        if labels is not None and self.config.label_dropout and self.net.training:
            labels = labels * (torch.rand(len(labels), 1, device=labels.device) >= self.config.label_dropout)
        sigma = self.draw_sigma(real)
        denoised = self.net(real + sigma * torch.randn_like(real), sigma, labels)
        return {"total_loss": self.denoising_loss(denoised, real, sigma)}, {"denoised": denoised.detach()}

    def run_sampler(self, net: nn.Module, noise: Tensor, labels: Tensor | None, steps: int | None) -> Tensor:
        scale = self.config.guidance_scale

        def guided(x: Tensor, sigma: float, labels: Tensor | None) -> Tensor:
            return guide(net(x, sigma, labels), net(x, sigma, None), scale)

        denoise = net if scale == 1 else guided
        return self.solver(denoise, noise, labels, self.sample_sigmas(steps))

    def sample_sigmas(self, steps: int | None = None) -> list[float]:
        """The sampler's noise levels: the chosen ones, unless `steps` asks for another number."""
        chosen = self.config.sample_sigmas
        if chosen and steps in (None, len(chosen)):
            return list(chosen)
        if steps is None:
            steps = self.config.sample_steps
        return self.ladder(steps)

    def ladder(self, steps: int) -> list[float]:
        return sigma_ladder(steps, self.sigma_range)
