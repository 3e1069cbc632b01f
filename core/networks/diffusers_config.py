"""A diffusers `UNet2DModel` and its noise schedule as plain data. The keys and defaults are those of diffusers."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from milepost.core.training.config import Count, Float, PositiveFloat, PositiveInt, Section

_Beta = Annotated[Float, Field(gt=0, le=1)]
_Down = Literal["DownBlock2D", "AttnDownBlock2D", "ResnetDownsampleBlock2D"]
_Up = Literal["UpBlock2D", "AttnUpBlock2D", "ResnetUpsampleBlock2D"]


class Architecture(Section):
    """The arguments of `UNet2DModel`, with the values that leave it a function of a continuous noise level."""

    sample_size: PositiveInt
    in_channels: PositiveInt = 3
    out_channels: PositiveInt = 3
    center_input_sample: bool = False
    time_embedding_type: Literal["positional"] = "positional"
    time_embedding_dim: PositiveInt | None = None
    freq_shift: Float = 0
    flip_sin_to_cos: bool = True
    down_block_types: tuple[_Down, ...] = ("DownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D", "AttnDownBlock2D")
    mid_block_type: Literal["UNetMidBlock2D"] | None = "UNetMidBlock2D"
    up_block_types: tuple[_Up, ...] = ("AttnUpBlock2D", "AttnUpBlock2D", "AttnUpBlock2D", "UpBlock2D")
    block_out_channels: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (224, 448, 672, 896)
    layers_per_block: PositiveInt = 2
    mid_block_scale_factor: PositiveFloat = 1
    downsample_padding: Count = 1
    downsample_type: Literal["conv", "resnet"] = "conv"
    upsample_type: Literal["conv", "resnet"] = "conv"
    act_fn: Literal["silu", "swish", "mish", "gelu", "relu"] = "silu"
    attention_head_dim: PositiveInt | None = 8
    norm_num_groups: PositiveInt = 32
    attn_norm_num_groups: PositiveInt | None = None
    norm_eps: PositiveFloat = 1e-5
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"
    add_attention: bool = True
    class_embed_type: None = None
    num_class_embeds: PositiveInt | None = None

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        levels = len(self.block_out_channels)
        if not len(self.down_block_types) == len(self.up_block_types) == levels:
            raise ValueError("down_block_types, up_block_types and block_out_channels must be of one length")
        if self.sample_size % 2 ** (levels - 1):
            raise ValueError(f"sample_size={self.sample_size} cannot be halved {levels - 1} times")
        if any(channels % self.norm_num_groups for channels in self.block_out_channels):
            raise ValueError(f"block_out_channels must be multiples of norm_num_groups={self.norm_num_groups}")
        if self.out_channels not in (self.in_channels, 2 * self.in_channels):
            raise ValueError(
                f"out_channels={self.out_channels} must be in_channels={self.in_channels}, "
                "or twice that with a learned variance"
            )
        return self


class NoiseSchedule(Section):
    """What a scheduler's config says about training. Its other keys only steer diffusers' own samplers."""

    num_train_timesteps: Annotated[PositiveInt, Field(ge=2)] = 1000
    beta_start: _Beta = 0.0001
    beta_end: _Beta = 0.02
    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"] = "linear"
    trained_betas: Annotated[tuple[_Beta, ...], Field(min_length=2)] | None = None
    rescale_betas_zero_snr: bool = False
    prediction_type: Literal["epsilon", "v_prediction", "sample"] = "epsilon"

    @model_validator(mode="after")
    def _predicts_the_image(self) -> Self:
        if self.rescale_betas_zero_snr and self.prediction_type == "epsilon":
            raise ValueError(
                "with rescale_betas_zero_snr the last step is pure noise, "
                "where prediction_type='epsilon' says nothing about the image"
            )
        return self


class DiffusersConfig(Section):
    """The `model.net.diffusers` group, which a diffusers teacher fills in."""

    unet: Architecture
    scheduler: NoiseSchedule
    null_class: Count | None = None  # The class embedding that was trained to mean "no label".

    @property
    def num_classes(self) -> int:
        return (self.unet.num_class_embeds or 0) - (self.null_class is not None)

    @model_validator(mode="after")
    def _has_the_null_class(self) -> Self:
        embeddings = self.unet.num_class_embeds or 0
        if self.null_class is not None and self.null_class >= embeddings:
            raise ValueError(f"the null class cannot be {self.null_class}: there are {embeddings} class embeddings")
        return self
