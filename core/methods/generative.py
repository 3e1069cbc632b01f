"""What the image-generating methods share: a denoiser, noise levels, a sampler, and for students a teacher."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from milepost.core.errors import StateError, UsageError
from milepost.core.networks.config import NetConfig
from milepost.core.networks.denoiser import Denoiser, build_denoiser
from milepost.core.networks.noise_draws import SigmaDistribution, draw_sigmas
from milepost.core.networks.sampling import ChosenSigmas, check_in_range, guide, student_sample, student_sigmas
from milepost.core.training.config import Count, Float, MethodConfig, NonNegativeFloat, SamplerSteps
from milepost.core.training.method import Method


class GenerativeConfig(MethodConfig):
    """By default, training draws its noise levels as ln σ ~ N(`log_sigma_mean`, `log_sigma_std`²)."""

    net: NetConfig = NetConfig()
    sigma_distribution: SigmaDistribution = "lognormal"
    log_sigma_mean: Float = -1.2
    log_sigma_std: NonNegativeFloat = 1.2

    def check_guidance(self, scale: float) -> None:
        """Guidance compares the estimates with and without a label, so the network must be able to give both."""
        if scale == 1:
            return
        if not self.net.num_classes:
            raise UsageError(
                f"guidance_scale={scale} needs classes, but the network is unconditional. Leave it at 1",
                keys=["guidance_scale", "net.num_classes"],
            )
        if self.net.diffusers is not None and self.net.diffusers.null_class is None:
            raise UsageError(
                f"guidance_scale={scale} needs a teacher that can do without a label. "
                "If one of its class embeddings was trained for that, name it in model.teacher_null_class",
                keys=["guidance_scale"],
            )


class StudentConfig(GenerativeConfig):
    teacher: str | None = None  # A checkpoint, or a diffusers model. None: a teacher is trained first.
    teacher_null_class: Count | None = None  # The class embedding of a diffusers teacher that means "no label".
    student_sample_steps: SamplerSteps = 1
    student_sample_sigmas: ChosenSigmas = ()  # The levels of the first steps. There is a step for each.

    @property
    def student_steps(self) -> int:
        return max(self.student_sample_steps, len(self.student_sample_sigmas))

    @model_validator(mode="after")
    def _has_a_step_for_each_level(self) -> Self:
        if 1 < self.student_sample_steps < self.student_steps:
            raise UsageError(
                f"student_sample_sigmas has {self.student_steps} levels, which is more than "
                f"student_sample_steps={self.student_sample_steps}. Leave out the steps, or some levels",
                keys=["student_sample_sigmas", "student_sample_steps"],
            )
        return self


class GuidedStudentConfig(StudentConfig):
    guidance_scale: NonNegativeFloat = 1.0  # Of the teacher. 1: no guidance.

    @model_validator(mode="after")
    def _can_be_guided(self) -> Self:
        self.check_guidance(self.guidance_scale)
        return self


class GenerativeMethod(Method):
    """A method whose `net` is a denoiser. Its batches are dicts of `real`, `condition` and `neg_condition`."""

    Config: ClassVar[type[GenerativeConfig]] = GenerativeConfig
    config: Any
    net: Denoiser
    casts_inputs = True

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self.net = build_denoiser(self.config.net)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width. Like the classes it comes from the config, so `net` may be any module."""
        net = self.config.net
        return net.img_channels, net.img_resolution, net.img_resolution

    @property
    def num_classes(self) -> int:
        return int(self.config.net.num_classes)

    def sample(self, net: nn.Module, noise: Tensor, labels: Tensor | None, steps: int | None = None) -> Tensor:
        """Images in −1…1 from unit-normal noise, by this method's sampler with `net` (its own, or an EMA)."""
        with torch.no_grad():
            return self.run_sampler(net, noise.float(), labels, steps).clamp(-1, 1)

    def run_sampler(self, net: nn.Module, noise: Tensor, labels: Tensor | None, steps: int | None) -> Tensor:
        """The sampler behind `sample`. Without `steps` it takes as many as the config says."""
        raise NotImplementedError(f"{type(self).__name__} must define run_sampler")

    def draw_sigma(self, x: Tensor) -> Tensor:
        """A training noise level for each image of `x`."""
        config = self.config
        return draw_sigmas(
            x, config.sigma_distribution, self.net.sigma_range, config.log_sigma_mean, config.log_sigma_std
        )

    def denoising_loss(self, denoised: Tensor, clean: Tensor, sigma: Tensor) -> Tensor:
        """The mean of (D − x)² / c_out², which weighs every noise level alike at the start of training."""
        return (self.net.loss_weight(sigma) * (denoised - clean).square()).mean()


class StudentMethod(GenerativeMethod):
    """A method that starts from a teacher's weights and samples in one step or a few."""

    Config: ClassVar[type[StudentConfig]] = StudentConfig
    teacher: Denoiser
    _pretrained = ("teacher",)

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        check_in_range("model.student_sample_sigmas", self.config.student_sample_sigmas, self.net.sigma_range)

    def keep_teacher(self) -> None:
        """Add the frozen `teacher`. As a child module it is saved in checkpoints, so a resume needs no other file."""
        self.teacher = copy.deepcopy(self.net).requires_grad_(False).eval()

    def load_teacher(self, state_dict: Mapping[str, Tensor]) -> None:
        """Start every denoiser of this method from the teacher's weights."""
        for module in self.model_dict.values():
            if isinstance(module, Denoiser):
                load_weights(module, state_dict, "the teacher's weights")

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if "teacher" in self.model_dict:
            self.teacher.eval()
        return self

    def run_sampler(self, net: nn.Module, noise: Tensor, labels: Tensor | None, steps: int | None) -> Tensor:
        return student_sample(net, noise, labels, self.sample_sigmas(steps))

    def sample_sigmas(self, steps: int | None = None) -> list[float]:
        """The falling noise levels that the student is called at. Without `steps`, as many as the config says."""
        if steps is None:
            steps = self.config.student_steps
        return student_sigmas(steps, self.net.sigma_range, self.config.student_sample_sigmas)

    def guided(self, by_teacher: Tensor, x: Tensor, sigma: Tensor, data_batch: Any) -> Tensor:
        """The teacher's estimate at `x`, moved away from the one for `neg_condition`. It needs `guidance_scale`."""
        if self.config.guidance_scale == 1:
            return by_teacher
        negative = self.teacher(x, sigma, data_batch.get("neg_condition"))
        return guide(by_teacher, negative, self.config.guidance_scale)


def load_weights(net: nn.Module, weights: Mapping[str, Tensor], what: str) -> None:
    """Load all of `weights` or, if any name or shape differs from the network's, none of them."""
    own = net.state_dict()
    faults = [f"{name} is missing" for name in own if name not in weights]
    for name, value in weights.items():
        if name not in own:
            faults.append(f"{name} is not in the network")
        elif value.shape != own[name].shape:
            faults.append(f"{name} has shape {tuple(value.shape)}, not {tuple(own[name].shape)}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise StateError(
            f"{what} do not fit model.net: {'; '.join(faults[:3])}{more}. "
            "Give model.net the settings that they were trained with."
        )
    net.load_state_dict(weights)
