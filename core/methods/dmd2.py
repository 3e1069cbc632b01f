"""DMD2 (Yin et al. 2024): distillation by matching the teacher's distribution, with a GAN term."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.func import functional_call
from torch.nn import functional as F

from milepost.core.checkpoint.module_copy import copy_of
from milepost.core.errors import UsageError
from milepost.core.methods.student import GuidedStudentConfig, StudentMethod
from milepost.core.networks.discriminator import Discriminator
from milepost.core.training.config import Int, NonNegativeFloat, OptimizerConfig, PositiveFloat
from milepost.core.training.evaluation import eval_mode
from milepost.core.training.method import StepResult


class DMD2Config(GuidedStudentConfig):
    fake_score_optimizer: OptimizerConfig = OptimizerConfig()
    discriminator_optimizer: OptimizerConfig = OptimizerConfig()
    student_update_freq: Annotated[Int, Field(ge=2)] = 5  # At 1 the fake score would never be trained.
    gan_loss_weight_gen: NonNegativeFloat = 0.001  # 0: no GAN term, and no discriminator.
    gan_r1_reg_weight: NonNegativeFloat = 0.0
    gan_r1_reg_alpha: PositiveFloat = 0.1  # The deviation of the nudge that R1 gives to real images.

    @model_validator(mode="after")
    def _r1_has_a_discriminator(self) -> Self:
        if self.gan_r1_reg_weight and not self.gan_loss_weight_gen:
            raise UsageError(
                "gan_r1_reg_weight regularises the discriminator, but there is none with gan_loss_weight_gen=0 "
                "or without real images",
                keys=["gan_r1_reg_weight", "gan_loss_weight_gen"],
            )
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
        self.fake_score = copy_of(self.net)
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
        if self.discriminator is None:
            return ("fake_score",)
        return ("fake_score", "discriminator")

    def training_step(self, data_batch: Any, iteration: int) -> StepResult:
        if self._is_student_step(iteration):
            x = self._generate(data_batch)
            return self._student_losses(x, data_batch), {"generated": x.detach()}
        # The student keeps its dropout: the critics must learn the very images that they will judge.
        with torch.no_grad():
            x = self._generate(data_batch)
        return self._critic_losses(x, data_batch), {"generated": x}

    def validation_step(self, data_batch: Any, iteration: int) -> StepResult:
        """The losses of both phases, so that a curve does not depend on where validation falls."""
        x = self._generate(data_batch)
        student = self._student_losses(x, data_batch)
        critic = self._critic_losses(x, data_batch)
        total = student["total_loss"] + critic["total_loss"]
        return {**student, **critic, "total_loss": total}, {"generated": x.detach()}

    def vsd_loss(self, x: Tensor, target: Tensor, sigma: Tensor, logits: Tensor | None) -> Tensor:
        """Draws the student's images to their targets. The discriminator gave them `logits` at the levels `sigma`."""
        return F.mse_loss(x, target) / 2

    def _is_student_step(self, iteration: int) -> bool:
        return (iteration + self.resume_iter) % self.config.student_update_freq == 0

    def _generate(self, data_batch: Any) -> Tensor:
        real = data_batch["real"].float()
        labels = data_batch.get("condition")
        noise = torch.randn_like(real)
        levels = self.sample_sigmas()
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
        # The fake score judges as the teacher does: without dropout, and by a batch norm's running statistics.
        with torch.no_grad(), eval_mode(self.fake_score):
            by_teacher = self.guided(by_teacher, noised, sigma, data_batch)
            scale = (x - by_teacher).abs().mean(dim=(1, 2, 3), keepdim=True).clamp_min(1e-8)
            target = x - (self.fake_score(noised, sigma, labels) - by_teacher) / scale
        if self.discriminator is None:
            vsd_loss = self.vsd_loss(x, target, sigma, None)
            return {"total_loss": vsd_loss, "vsd_loss": vsd_loss}
        # The gradient passes through the discriminator to `net`, and must leave nothing in it for its own next step.
        frozen = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        logits = functional_call(self.discriminator, frozen, features)
        vsd_loss = self.vsd_loss(x, target, sigma, logits)
        gan_loss = F.softplus(-logits).mean()
        total = vsd_loss + self.config.gan_loss_weight_gen * gan_loss
        return {"total_loss": total, "vsd_loss": vsd_loss, "gan_loss_gen": gan_loss}

    def _critic_losses(self, x: Tensor, data_batch: Any) -> dict[str, Tensor]:
        real = data_batch["real"].float()
        labels = data_batch.get("condition")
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
        losses = {"total_loss": score_loss + gan_loss, "fake_score_loss": score_loss, "gan_loss_disc": gan_loss}
        if self.config.gan_r1_reg_weight:
            # R1 without a second derivative (Lin et al. 2025): for a small α, this is α² times the squared gradient.
            nudged = real + noise + self.config.gan_r1_reg_alpha * torch.randn_like(real)
            on_nudged = self.discriminator(self.teacher(nudged, sigma, labels, features_only=True))
            losses["gan_loss_ar1"] = F.mse_loss(on_nudged, on_real)
            losses["total_loss"] = losses["total_loss"] + self.config.gan_r1_reg_weight * losses["gan_loss_ar1"]
        return losses
