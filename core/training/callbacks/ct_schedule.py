"""The stages of consistency tuning, which bring the two noise levels of its loss ever closer."""

from fractions import Fraction
from typing import Annotated, Any

from pydantic import Field

from milepost.core.training.callbacks.models import as_method
from milepost.core.training.config import Float, PositiveFloat, PositiveInt
from milepost.core.training.hooks.settings import ConfiguredCallback, checked


class CTScheduleCallback(ConfiguredCallback):
    """Sets `model.ratio` for consistency tuning, to min(1 − q^−(stage+1), `ratio_limit`).

    What is set after step n is used by step n+1, and is logged there as `ct_schedule/{stage,ratio,kimg}`.

    Args:
        q: The factor by which each stage shrinks 1 − ratio.
        ratio_limit: The greatest ratio.
        kimg_per_stage: How many thousands of images a stage lasts.
        batch_size: The global batch. It is used only when the config gives none.
    """

    @checked
    def __init__(
        self,
        q: Annotated[Float, Field(gt=1)] = 2.0,
        ratio_limit: Annotated[Float, Field(gt=0, le=1)] = 0.999,
        kimg_per_stage: PositiveFloat = 12500,
        batch_size: PositiveInt = 1,
    ) -> None:
        self.q = q
        self.ratio_limit = ratio_limit
        self.kimg_per_stage = kimg_per_stage
        self.batch_size = batch_size
        self.stage = 0
        self._images = 0
        # The decimal as it was written: in floats 1000 * 16.1 exceeds 16100, and a stage would start a step late.
        self._images_per_stage = 1000 * Fraction(str(kimg_per_stage))

    @property
    def ratio(self) -> float:
        exponent = min(self.stage + 1, 2**64)  # Beyond this the power is 0 for any q, and the int may not fit a float.
        return min(1 - self.q**-exponent, self.ratio_limit)

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        self._advance(model, iteration)

    def on_training_step_begin(self, model: Any, iteration: int = 0) -> None:
        self.log("ct_schedule/stage", self.stage)
        self.log("ct_schedule/ratio", self.ratio)
        self.log("ct_schedule/kimg", self._images / 1000)

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        self._advance(model, iteration)

    def _advance(self, model: Any, iteration: int) -> None:
        n = int(iteration + as_method(model).resume_iter)
        batch = self._settings.global_batch or self.batch_size
        self._images = n * batch
        self.stage = self._images // self._images_per_stage
        model.ratio = self.ratio
