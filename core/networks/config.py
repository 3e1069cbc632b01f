"""The `model.net` group of the config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from milepost.core.errors import UsageError
from milepost.core.networks.diffusers_config import DiffusersConfig
from milepost.core.training.config import Count, Fraction, PositiveFloat, PositiveInt, Section


class NetConfig(Section):
    """The network inside a denoiser, and the images it works on."""

    type: Literal["unet", "edm2", "diffusers"] = "unet"
    img_resolution: PositiveInt = 8
    img_channels: PositiveInt = 1
    num_classes: Count = 10  # 0: unconditional.
    sigma_data: PositiveFloat = 0.5
    model_channels: PositiveInt = 16
    channel_mult: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 2, 4)
    num_blocks: Annotated[PositiveInt, Field(le=1000)] = 1  # Per resolution, on the way down and again on the way up.
    attn_resolutions: tuple[PositiveInt, ...] = ()
    dropout: Fraction = 0.0
    noise_embedding_scale: PositiveFloat = 1.0  # Of the frequencies. Less makes the network smoother in ln σ.
    diffusers: DiffusersConfig | None = None  # With that type, in place of the keys from `sigma_data` to the attention.

    @property
    def resolutions(self) -> list[int]:
        """The side of the feature maps at each level, from the image down."""
        return [self.img_resolution >> level for level in range(len(self.channel_mult))]

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        if (self.type == "diffusers") != (self.diffusers is not None):
            raise UsageError(
                "type='diffusers' and the group `diffusers` go together, and come from model.teacher",
                keys=["type", "diffusers"],
            )
        if self.diffusers is not None:
            return self
        halvings = len(self.channel_mult) - 1
        if self.img_resolution % 2**halvings:
            raise UsageError(
                f"channel_mult={list(self.channel_mult)} halves the image {halvings} times, "
                f"so img_resolution={self.img_resolution} must be a multiple of {2**halvings}",
                keys=["channel_mult", "img_resolution"],
            )
        unused = sorted(set(self.attn_resolutions) - set(self.resolutions))
        if unused:
            raise UsageError(
                f"attn_resolutions has {unused}, but the network's resolutions are {self.resolutions}",
                keys=["attn_resolutions"],
            )
        return self
