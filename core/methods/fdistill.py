"""f-distill (Xu et al. 2025): DMD2 under any f-divergence, by weighing each image with its density ratio."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import torch
import torch.distributed as dist
from pydantic import Field, model_validator
from torch import Tensor

from milepost.core.errors import UsageError
from milepost.core.methods.dmd2 import DMD2, DMD2Config
from milepost.core.ranks.group import current_ranks
from milepost.core.training.config import Float, Fraction

Divergence = Literal[
    "reverse_kl", "forward_kl", "jensen_shannon", "squared_hellinger", "jeffreys", "softened_reverse_kl", "neyman"
]

# h(ρ) = ρ²f″(ρ), where ρ is the real density over the student's.
WEIGHTS: dict[Divergence, Callable[[Tensor], Tensor]] = {
    "reverse_kl": torch.ones_like,
    "forward_kl": lambda ratio: ratio,
    "jensen_shannon": lambda ratio: ratio / (1 + ratio),
    "squared_hellinger": lambda ratio: ratio.sqrt() / 4,
    "jeffreys": lambda ratio: 1 + ratio,
    "softened_reverse_kl": lambda ratio: 1 / (1 + ratio),
    "neyman": lambda ratio: 2 / ratio,
}
_BINS = 10
_Ratio = Annotated[Float, Field(ge=1e-12, le=1e12)]  # So that every weight is finite in float32.


class FDistillConfig(DMD2Config):
    divergence: Divergence = "jensen_shannon"
    ratio_lower: _Ratio = 0.1
    ratio_upper: _Ratio = 20.0
    ratio_ema_rate: Fraction = 0.0  # How much of a bin's mean ratio outlasts a batch.

    @model_validator(mode="after")
    def _has_ratios(self) -> Self:
        if not self.gan_loss_weight_gen:
            raise UsageError(
                "f-distill weighs images by the discriminator's verdict, so gan_loss_weight_gen must be above 0",
                keys=["gan_loss_weight_gen"],
            )
        if self.ratio_lower > self.ratio_upper:
            raise UsageError(
                f"ratio_lower={self.ratio_lower} is above ratio_upper={self.ratio_upper}",
                keys=["ratio_lower", "ratio_upper"],
            )
        return self


class FDistill(DMD2):
    """DMD2 with each image's `vsd_loss` multiplied by h(ρ). The discriminator's logit estimates ln ρ."""

    Config = FDistillConfig
    config: FDistillConfig
    ratio_means: Tensor

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        # A true ratio has a mean of 1 at every noise level. The discriminator's is divided by the mean that it has.
        self.register_buffer("ratio_means", torch.ones(_BINS))

    def vsd_loss(self, x: Tensor, target: Tensor, sigma: Tensor, logits: Tensor | None) -> Tensor:
        assert logits is not None
        weights = self.image_weights(logits.detach(), sigma.flatten())
        return (weights * (x - target).square().mean(dim=(1, 2, 3))).mean() / 2

    def image_weights(self, logits: Tensor, sigma: Tensor) -> Tensor:
        """h(ρ) for each image, with a mean of 1 over the batches of all ranks."""
        ratio = logits.float().exp().clamp(self.config.ratio_lower, self.config.ratio_upper)
        bins = self._bins(sigma)
        learns = self.net.training
        if learns:
            self._update_means(ratio, bins)
        weights = WEIGHTS[self.config.divergence](ratio / self.ratio_means[bins])
        if not learns:  # The ranks may validate on different numbers of batches, so none may wait for another.
            return weights / weights.mean()
        total, count = _sum_over_ranks(torch.stack([weights.sum(), torch.ones_like(weights).sum()]))
        weights = weights * (count / total)
        self.log("fdistill/min_weight", weights.min(), reduce_fx="min")
        self.log("fdistill/max_weight", weights.max(), reduce_fx="max")
        return weights

    def _bins(self, sigma: Tensor) -> Tensor:
        """They are even in ln σ. Most draws would share the first of bins that are even in σ."""
        bottom, top = self.net.sigma_range
        place = (sigma / bottom).log() / math.log(top / bottom)
        return (place * _BINS).long().clamp(0, _BINS - 1)

    def _update_means(self, ratio: Tensor, bins: Tensor) -> None:
        # Not by `bincount`, whose sums on a GPU depend on the order of its threads.
        members = bins[:, None] == torch.arange(_BINS, device=bins.device)
        sums, counts = _sum_over_ranks(torch.stack([(members * ratio[:, None]).sum(0), members.float().sum(0)]))
        means = torch.lerp(sums / counts, self.ratio_means.float(), self.config.ratio_ema_rate)
        # An empty bin keeps its mean. So do all after an overflow in float16, whose step is skipped.
        self.ratio_means.copy_(means.where(means.isfinite(), self.ratio_means))


def _sum_over_ranks(values: Tensor) -> Tensor:
    if current_ranks().size > 1:
        dist.all_reduce(values)
    return values
