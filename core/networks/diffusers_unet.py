"""A diffusers `UNet2DModel` as the network of a denoiser, and the noise levels of its timesteps.

Diffusers trains on √ᾱ·x + √(1 − ᾱ)·ε at whole timesteps. Divided by √ᾱ that is x + σ·ε, with σ² = (1 − ᾱ) / ᾱ.
"""

from typing import Any

import torch
from torch import Tensor, nn

from milepost.core.errors import UsageError, require_extra
from milepost.core.networks.diffusers_config import DiffusersConfig, NoiseSchedule
from milepost.core.networks.span import SpanEmbedding

_LEAST_SIGNAL = 2.0**-24  # What diffusers' own σ-based samplers put in place of ᾱ = 0.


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
        unet, dtype = self.unet, self.unet.conv_in.bias.dtype
        embedding = unet.time_embedding(unet.time_proj(timesteps).to(dtype))
        if unet.class_embedding is not None:
            embedding = embedding + self._class_rows(labels, x).to(dtype) @ unet.class_embedding.weight
        if span is not None:
            embedding = embedding + self.embed_span(span)
        x = unet.conv_in((2 * x - 1 if self.architecture.center_input_sample else x).to(dtype).contiguous())
        skips = (x,)
        for block in unet.down_blocks:
            x, more = block(x, embedding)
            skips += more
        features = x = x if unet.mid_block is None else unet.mid_block(x, embedding)
        if not decode:
            return None, features
        for block in unet.up_blocks:
            count = len(block.resnets)
            x, skips = block(x, skips[-count:], embedding), skips[:-count]
        return unet.conv_out(unet.conv_act(unet.conv_norm_out(x)))[:, : self.architecture.in_channels], features

    def _class_rows(self, labels: Tensor | None, x: Tensor) -> Tensor:
        """One-hot rows over all class embeddings. The classes are counted without the null class."""
        if (null := self.null_class) is None:
            if labels is None:
                raise UsageError("this network needs a label for every image, since it has no null class")
            return labels
        if labels is None:
            labels = x.new_zeros(len(x), self.unet.class_embedding.num_embeddings - 1)
        return torch.cat([labels[:, :null], 1 - labels.sum(dim=1, keepdim=True), labels[:, null:]], dim=1)
