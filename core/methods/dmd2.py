"""DMD2 (Yin et al. 2024): distillation by matching the teacher's distribution, with a GAN term."""

import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from milepost.core.methods.generative import StudentConfig, StudentMethod
from milepost.core.networks.discriminator import Discriminator
from milepost.core.networks.sampling import guide, student_sigmas
from milepost.core.training.config import Int, NonNegativeFloat, OptimizerConfig
from milepost.core.training.method import StepResult


class DMD2Config(StudentConfig):
    fake_score_optimizer: OptimizerConfig = OptimizerConfig()
    discriminator_optimizer: OptimizerConfig = OptimizerConfig()
    student_update_freq: Annotated[Int, Field(ge=2)] = 5  # At 1 the fake score would never be trained.
    gan_loss_weight_gen: NonNegativeFloat = 0.001  # 0: no GAN term, and no discriminator.
    guidance_scale: NonNegativeFloat = 1.0  # Of the teacher. 1: no guidance.

    @model_validator(mode="after")
    def _can_be_guided(self) -> Self:
        self.check_guidance(self.guidance_scale)
        return self


class DMD2(StudentMethod):
    """Every `student_update_freq`-th step trains `net`; the others train its critics, `fake_score` and `discriminator`.

    The discriminator reads the frozen teacher's inner features, so each loss reaches exactly one module.
    """

    Config = DMD2Config
    config: DMD2Config
    unsharded = ("discriminator",)  # It is small, and `functional_call` cannot swap sharded parameters.

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.fake_score = copy.deepcopy(self.net)
        self.discriminator = Discriminator(self.net.feature_channels) if self.config.gan_loss_weight_gen else None
        self.keep_teacher()

    def optimizer_configs(self) -> Mapping[str, OptimizerConfig]:
        configs = {"net": self.config.net_optimizer, "fake_score": self.config.fake_score_optimizer}
        if self.discriminator is not None:
            configs["discriminator"] = self.config.discriminator_optimizer
        return configs

    def updated_modules(self, iteration: int) -> Sequence[str]:
        if self._is_student_step(iteration):
            return ("net",)
        return ("fake_score",) if self.discriminator is None else ("fake_score", "discriminator")

    def training_step(self, data_batch: Any, iteration: int) -> StepResult:
        if self._is_student_step(iteration):
            x = self._generate(data_batch)
            return self._student_losses(x, data_batch), {"generated": x.detach()}
        with torch.no_grad():
            x = self._generate(data_batch)
        return self._critic_losses(x, data_batch), {"generated": x}

    def validation_step(self, data_batch: Any, iteration: int) -> StepResult:
        """The losses of both phases, so that a curve does not depend on where validation falls."""
        x = self._generate(data_batch)
        student, critic = self._student_losses(x, data_batch), self._critic_losses(x, data_batch)
        total = student["total_loss"] + critic["total_loss"]
        return {**student, **critic, "total_loss": total}, {"generated": x.detach()}

    def _is_student_step(self, iteration: int) -> bool:
        return (iteration + self.resume_iter) % self.config.student_update_freq == 0

    def _generate(self, data_batch: Any) -> Tensor:
        real, labels = data_batch["real"].float(), data_batch.get("condition")
        noise = torch.randn_like(real)
        levels = student_sigmas(self.config.student_sample_steps, self.net.sigma_range)
        if len(levels) == 1:
            return self.net(levels[0] * noise, levels[0], labels)
        # Each image trains one of the student's steps. Noised real images stand in for the later steps' inputs.
        step = torch.randint(len(levels), (len(real), 1, 1, 1), device=real.device)
        sigma = torch.tensor(levels).to(real.device, non_blocking=True)[step]
        return self.net(real * (step > 0) + sigma * noise, sigma, labels)

    def _student_losses(self, x: Tensor, data_batch: Any) -> dict[str, Tensor]:
        labels = data_batch.get("condition")
        sigma = self.draw_sigma(x)
        noised = x + sigma * torch.randn_like(x)
        teacher_input = noised.detach() if self.discriminator is None else noised
        by_teacher, features = self.teacher(teacher_input, sigma, labels, return_features=True)
        with torch.no_grad():
            if self.config.guidance_scale != 1:
                unconditional = self.teacher(noised, sigma, data_batch.get("neg_condition"))
                by_teacher = guide(by_teacher, unconditional, self.config.guidance_scale)
            scale = (x - by_teacher).abs().mean(dim=(1, 2, 3), keepdim=True).clamp_min(1e-8)
            target = x - (self.fake_score(noised, sigma, labels) - by_teacher) / scale
        vsd_loss = F.mse_loss(x, target) / 2
        if self.discriminator is None:
            return {"total_loss": vsd_loss, "vsd_loss": vsd_loss}
        # The gradient passes through the discriminator to `net`, and must leave nothing in it for its own next step.
        frozen = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        gan_loss = F.softplus(-functional_call(self.discriminator, frozen, features)).mean()
        total = vsd_loss + self.config.gan_loss_weight_gen * gan_loss
        return {"total_loss": total, "vsd_loss": vsd_loss, "gan_loss_gen": gan_loss}

    def _critic_losses(self, x: Tensor, data_batch: Any) -> dict[str, Tensor]:
        real, labels = data_batch["real"].float(), data_batch.get("condition")
        sigma = self.draw_sigma(x)
        noise = sigma * torch.randn_like(x)
        score_loss = self.denoising_loss(self.fake_score(x + noise, sigma, labels), x, sigma)
        if self.discriminator is None:
            return {"total_loss": score_loss, "fake_score_loss": score_loss}
        both = torch.cat([x + noise, real + noise])
        both_labels = None if labels is None else torch.cat([labels, labels])
        features = self.teacher(both, torch.cat([sigma, sigma]), both_labels, features_only=True)
        on_fake, on_real = self.discriminator(features).chunk(2)
        gan_loss = (F.softplus(on_fake) + F.softplus(-on_real)).mean()
        return {"total_loss": score_loss + gan_loss, "fake_score_loss": score_loss, "gan_loss_disc": gan_loss}
