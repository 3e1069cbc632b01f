"""What consistency tuning, sCM and MeanFlow share: they learn long jumps from the slope of a trajectory."""

from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor

from milepost.core.errors import UsageError
from milepost.core.methods.student import GuidedStudentConfig, StudentMethod


class TrajectoryConfig(GuidedStudentConfig):
    mode: str  # "distillation", or a subclass's word for learning from the images alone.

    @model_validator(mode="after")
    def _guides_a_teacher(self) -> Self:
        if self.guidance_scale != 1 and self.mode != "distillation":
            raise UsageError(
                f"guidance_scale={self.guidance_scale} guides the teacher, which only mode='distillation' asks",
                keys=["guidance_scale", "mode"],
            )
        return self


class TrajectoryMethod(StudentMethod):
    """It starts from a teacher's weights in either mode, and keeps the teacher only to distil it."""

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        if self.config.mode == "distillation":
            self.keep_teacher()

    @torch.no_grad()
    def origin(self, noised: Tensor, sigma: Tensor, data_batch: Any) -> Tensor:
        """The image that the trajectory through `noised` points to: the real one, or the teacher's estimate."""
        if self.config.mode != "distillation":
            real: Tensor = data_batch["real"]
            return real.float()
        return self.guided(self.teacher(noised, sigma, data_batch.get("condition")), noised, sigma, data_batch)
