"""What the methods that start from a teacher share: its weights, its guidance, and a sampler of few steps."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import model_validator
from torch import Tensor, nn

from milepost.core.checkpoint.module_copy import copy_of
from milepost.core.errors import UsageError
from milepost.core.methods.generative import GenerativeConfig, GenerativeMethod, load_weights
from milepost.core.networks.denoiser import Denoiser
from milepost.core.networks.sampling import ChosenSigmas, check_in_range, guide, student_sample, student_sigmas
from milepost.core.networks.span import with_own_span
from milepost.core.training.config import Count, NonNegativeFloat, SamplerSteps


class StudentConfig(GenerativeConfig):
    """The `model` group of a student, which adds the keys that choose its teacher and its sampling steps."""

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


class StudentMethod(GenerativeMethod):
    """A method that starts from a teacher's weights and samples in one step or a few."""

    Config: ClassVar[type[StudentConfig]] = StudentConfig
    _base_config = StudentConfig
    teacher: Denoiser
    _pretrained = ("teacher",)

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        if not isinstance(self.net, Denoiser):
            raise UsageError(
                f"{type(self).__name__} is a student, so its build_net must return a denoiser like its teacher"
            )
        check_in_range("model.student_sample_sigmas", self.config.student_sample_sigmas, self.sigma_range)

    def keep_teacher(self) -> None:
        """Add the frozen `teacher`. As a child module it is saved in checkpoints, so a resume needs no other file."""
        self.teacher = copy_of(self.net).requires_grad_(False).eval()

    def load_teacher(self, state_dict: Mapping[str, Tensor]) -> None:
        """Start every denoiser of this method from the teacher's weights."""
        for module in self.model_dict.values():
            if isinstance(module, Denoiser):
                load_weights(module, with_own_span(module, state_dict), "the teacher's weights")

    def _check_contract(self) -> None:
        if not any(isinstance(module, Denoiser) for module in self.model_dict.values()):
            raise UsageError(
                f"{type(self).__name__} has no denoiser to take the teacher's weights. Name its network in "
                "model.net._target_, or call self.keep_teacher() before you assign self.net"
            )
        super()._check_contract()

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
        return student_sigmas(steps, self.sigma_range, self.config.student_sample_sigmas)

    def guided(self, by_teacher: Tensor, x: Tensor, sigma: Tensor, data_batch: Any) -> Tensor:
        """The teacher's estimate at `x`, moved away from the one for `neg_condition`. It needs `guidance_scale`."""
        if self.config.guidance_scale == 1:
            return by_teacher
        negative = self.teacher(x, sigma, data_batch.get("neg_condition"))
        return guide(by_teacher, negative, self.config.guidance_scale)
