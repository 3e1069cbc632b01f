"""The `model.net` group of the config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from milepost.core.errors import UsageError
from milepost.core.networks.diffusers_config import DiffusersConfig
from milepost.core.training.config import Count, Fraction, PositiveFloat, PositiveInt, Section


class DiTConfig(Section):
    patch_size: PositiveInt = 2
    width: PositiveInt = 64
    depth: Annotated[PositiveInt, Field(le=1000)] = 4
    heads: PositiveInt = 4

    def check_fit(self, resolution: int) -> None:
        if resolution % self.patch_size:
            raise UsageError(
                f"img_resolution={resolution} must be a multiple of dit.patch_size={self.patch_size}",
                keys=["dit.patch_size", "img_resolution"],
            )
        if self.width % self.heads:
            raise UsageError(
                f"dit.width={self.width} must be a multiple of dit.heads={self.heads}", keys=["dit.width", "dit.heads"]
            )


class ImageConfig(Section):
    """The images that a network works on, and its preconditioning."""

    img_resolution: PositiveInt = 8
    img_channels: PositiveInt = 1
    num_classes: Count = 10  # 0: unconditional.
    sigma_data: PositiveFloat = 0.5
    noise_level_scale: PositiveFloat = 1.0  # Of the input ln σ / 4. Less makes a network smoother in σ.


class NetConfig(ImageConfig):
    """A built-in network. For any other, see `OwnNetConfig`."""

    type: Literal["unet", "edm2", "dit", "diffusers", "method"] = "unet"  # "method": none, since it builds its own.
    model_channels: PositiveInt = 16
    channel_mult: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1, 2, 4)
    num_blocks: Annotated[PositiveInt, Field(le=1000)] = 1  # Per resolution, on the way down and again on the way up.
    attn_resolutions: tuple[PositiveInt, ...] = ()
    dropout: Fraction = 0.0
    dit: DiTConfig = DiTConfig()  # With that type, in place of the keys from `model_channels` to the attention.
    diffusers: DiffusersConfig | None = None  # With that type, in place of the keys from `sigma_data` to the attention.

    @property
    def resolutions(self) -> list[int]:
        """The side of the feature maps at each level, from the image down."""
        return [self.img_resolution >> level for level in range(len(self.channel_mult))]

    @model_validator(mode="after")
    def _levels_fit(self) -> Self:
        if self.diffusers is not None and self.type != "diffusers":
            raise UsageError(
                "the group `diffusers` needs type='diffusers', and comes from model.teacher",
                keys=["type", "diffusers"],
            )
        if self.diffusers is not None or self.type == "method":
            return self
        if self.type == "dit":
            self.dit.check_fit(self.img_resolution)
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
