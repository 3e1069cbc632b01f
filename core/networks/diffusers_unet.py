"""A diffusers `UNet2DModel` as the network of a denoiser, and the noise levels of its timesteps.

Diffusers trains on √ᾱ·x + √(1 − ᾱ)·ε at whole timesteps. Divided by √ᾱ that is x + σ·ε, with σ² = (1 − ᾱ) / ᾱ.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from milepost.core.errors import UsageError, require_extra
from milepost.core.networks.config import NetConfig
from milepost.core.networks.diffusers_config import Architecture, DiffusersConfig, NoiseSchedule
from milepost.core.networks.sampling import SIGMA_RANGE
from milepost.core.networks.span import SpanEmbedding

_LEAST_SIGNAL = 2.0**-24  # What diffusers' own σ-based samplers put in place of ᾱ = 0.
# Of a network that is trained here. With diffusers' usual 1,000, the embedding's waves would be so fast in σ that the
# derivatives which sCM and MeanFlow take of it were mostly noise.
_OWN_TIMESTEPS = 32
_HEAD_CHANNELS = 64


def _diffusers() -> Any:
    require_extra("diffusers", extra="diffusers", purpose="a diffusers network")
    import diffusers

    return diffusers


def timestep_sigmas(schedule: NoiseSchedule) -> Tensor:
    """The noise level of each timestep, rising."""
    signal = _diffusers().DDPMScheduler(**schedule.model_dump()).alphas_cumprod.double()
    signal[-1] = signal[-1] or min(_LEAST_SIGNAL, float(signal[-2]) / 4)  # It must stay the noisiest.
    sigmas: Tensor = ((1 - signal) / signal).sqrt().float()
    if not (sigmas.log().isfinite().all() and (sigmas.log().diff() > 0).all()):
        raise UsageError("the scheduler's betas do not give noise levels that are finite and rise at every timestep")
    return sigmas


def betas_for(sigmas: Tensor) -> list[float]:
    """The `trained_betas` of a schedule whose timesteps have these rising noise levels."""
    signal = 1 / (1 + sigmas.double().square())
    return (1 - signal / torch.cat([signal.new_ones(1), signal[:-1]])).tolist()


def described_by(config: NetConfig) -> DiffusersConfig:
    """A published teacher's own description, or else that of a new network with the sizes in `config`.

    A new one predicts v at levels that are even in ln σ, which is EDM's preconditioning at a `sigma_data` of 1.
    """
    if config.diffusers is not None:
        return config.diffusers
    widths = [config.model_channels * mult for mult in config.channel_mult]
    attends = [resolution in config.attn_resolutions for resolution in config.resolutions]
    most_groups = min(32, max(1, config.model_channels // 8))
    down_blocks: list[Any] = []
    up_blocks: list[Any] = []
    for has_attention in attends:
        prefix = "Attn" if has_attention else ""
        down_blocks.append(f"{prefix}DownBlock2D")
        up_blocks.append(f"{prefix}UpBlock2D")
    head_channels = None if config.model_channels % _HEAD_CHANNELS else _HEAD_CHANNELS
    class_embeddings = config.num_classes + 1 if config.num_classes else None
    unet = Architecture(
        sample_size=config.img_resolution,
        in_channels=config.img_channels,
        out_channels=config.img_channels,
        block_out_channels=tuple(widths),
        down_block_types=tuple(down_blocks),
        up_block_types=tuple(reversed(up_blocks)),
        add_attention=attends[-1],
        attention_head_dim=head_channels,
        layers_per_block=config.num_blocks,
        norm_num_groups=max(count for count in range(1, most_groups + 1) if config.model_channels % count == 0),
        resnet_time_scale_shift="scale_shift",
        num_class_embeds=class_embeddings,
    )
    low, high = SIGMA_RANGE
    sigmas = torch.linspace(math.log(low), math.log(high), _OWN_TIMESTEPS, dtype=torch.float64, device="cpu").exp()
    schedule = NoiseSchedule(
        num_train_timesteps=_OWN_TIMESTEPS, trained_betas=tuple(betas_for(sigmas)), prediction_type="v_prediction"
    )
    return DiffusersConfig(unet=unet, scheduler=schedule, null_class=config.num_classes or None)


class DiffusersUNet(nn.Module):
    """F(x, timestep, one-hot labels). Its inner features are the output of the middle block.

    It calls the model's parts itself, since `UNet2DModel.forward` neither returns those features nor stops at them.
    """

    recompute_blocks = ("ResnetBlock2D", "Attention")

    def __init__(self, config: DiffusersConfig, dropout: float) -> None:
        super().__init__()
        self.unet = _diffusers().UNet2DModel(**config.unet.model_dump(), dropout=dropout)
        self.architecture = config.unet
        self.null_class = config.null_class
        self.feature_channels = config.unet.block_out_channels[-1]

    def add_span_input(self) -> None:
        self.embed_span = SpanEmbedding(self.unet.time_embedding.linear_2.out_features)

    def forward(
        self, x: Tensor, timesteps: Tensor, labels: Tensor | None, decode: bool = True, span: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        """The output without any learned variance, or None without `decode`, and the inner features."""
        unet = self.unet
        dtype = unet.conv_in.bias.dtype
        embedding = unet.time_embedding(unet.time_proj(timesteps).to(dtype))
        if unet.class_embedding is not None:
            embedding = embedding + self._class_rows(labels, x).to(dtype) @ unet.class_embedding.weight
        if span is not None:
            embedding = embedding + self.embed_span(span)
        if self.architecture.center_input_sample:
            x = 2 * x - 1
        x = unet.conv_in(x.to(dtype).contiguous())
        skips = (x,)
        for block in unet.down_blocks:
            x, more = block(x, embedding)
            skips += more
        if unet.mid_block is not None:
            x = unet.mid_block(x, embedding)
        features = x
        if not decode:
            return None, features
        for block in unet.up_blocks:
            count = len(block.resnets)
            x = block(x, skips[-count:], embedding)
            skips = skips[:-count]
        return unet.conv_out(unet.conv_act(unet.conv_norm_out(x)))[:, : self.architecture.in_channels], features

    def _class_rows(self, labels: Tensor | None, x: Tensor) -> Tensor:
        """One-hot rows over all class embeddings. The classes are counted without the null class."""
        null = self.null_class
        if null is None:
            if labels is None:
                raise UsageError("this network needs a label for every image, since it has no null class")
            return labels
        if labels is None:
            labels = x.new_zeros(len(x), self.unet.class_embedding.num_embeddings - 1)
        return torch.cat([labels[:, :null], 1 - labels.sum(dim=1, keepdim=True), labels[:, null:]], dim=1)
