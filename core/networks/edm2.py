"""The magnitude-preserving U-Net of EDM2 (Karras et al. 2024)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from milepost.core.checkpoint.shards import local
from milepost.core.networks.config import NetConfig
from milepost.core.networks.span import SpanEmbedding
from milepost.core.networks.unet import attend

_EPSILON = 1e-4
_FREQUENCIES = 16
_HEAD_CHANNELS = 64
_BRANCH_SHARE = 0.3
_LARGEST_ACTIVATION = 256  # Rare spikes would overflow float16.


def unit_rms(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """`x` over its RMS along `dims`, in float32."""
    x = x.float()
    norm = torch.linalg.vector_norm(x, dim=dims, keepdim=True)  # Unlike √Σ, its gradient at 0 is finite.
    return x / (norm / math.sqrt(math.prod([x.shape[dim] for dim in dims])) + _EPSILON)


def mp_silu(x: Tensor) -> Tensor:
    return F.silu(x) / 0.596


def mp_sum(a: Tensor, b: Tensor, t: float) -> Tensor:
    return ((1 - t) * a + t * b) / math.hypot(1 - t, t)


def mp_cat(a: Tensor, b: Tensor) -> Tensor:
    """The channels of both, scaled so that each contributes half, however many it has."""
    half = (a.shape[1] + b.shape[1]) / 2
    return torch.cat([part * math.sqrt(half / part.shape[1]) for part in (a, b)], dim=1)


class MPLayer(nn.Module):
    """A convolution, or without `kernel` a linear layer, whose weight vectors are used at unit length."""

    def __init__(self, inputs: int, outputs: int, kernel: int | None = None) -> None:
        super().__init__()
        window = (kernel, kernel) if kernel else ()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *window))

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.weight.dtype
        weight = (_unit_rows(self.weight) / math.sqrt(self.weight.shape[1:].numel())).to(dtype)
        if weight.ndim == 2:
            return F.linear(x.to(dtype), weight)
        return F.conv2d(x.to(dtype), weight, padding=weight.shape[-1] // 2)


def _unit_rows(weight: Tensor) -> Tensor:
    return unit_rms(weight, tuple(range(1, weight.ndim)))


def _gain() -> nn.Parameter:
    return nn.Parameter(torch.zeros(1))  # FSDP cannot shard a 0-d parameter.


class Attention(nn.Module):
    """Residual cosine attention between the pixels of a feature map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = channels // _HEAD_CHANNELS if channels % _HEAD_CHANNELS == 0 else 1
        self.qkv = MPLayer(channels, 3 * channels, 1)
        self.out = MPLayer(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        vectors = self.qkv(x).flatten(2).unflatten(1, (3, self.heads, -1)).mT
        q, k, v = unit_rms(vectors, (-1,)).to(vectors.dtype).unbind(1)
        return mp_sum(x, self.out(attend(q, k, v).mT.reshape(x.shape)), _BRANCH_SHARE)


class Block(nn.Module):
    """A residual block whose activations the embedding scales. In the encoder it first normalises each pixel."""

    def __init__(self, inputs: int, level: int, config: NetConfig, *, encodes: bool) -> None:
        super().__init__()
        channels = config.model_channels * config.channel_mult[level]
        self.channels = channels
        self.encodes = encodes
        self.project = MPLayer(inputs, channels, 1) if inputs != channels else nn.Identity()
        branch_inputs = channels if encodes else inputs
        self.conv1 = MPLayer(branch_inputs, channels, 3)
        self.modulation = MPLayer(_embedding_channels(config), channels)
        self.modulation_gain = _gain()
        self.dropout = nn.Dropout(config.dropout)
        self.conv2 = MPLayer(channels, channels, 3)
        attends = config.resolutions[level] in config.attn_resolutions
        self.attention = Attention(channels) if attends else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        main = self.project(x)
        if self.encodes:
            main = unit_rms(main, (1,)).to(main.dtype)
            x = main
        scale = 1 + self.modulation_gain * self.modulation(embedding)[:, :, None, None]
        branch = self.conv2(self.dropout(mp_silu(self.conv1(mp_silu(x)) * scale)))
        return self.attention(mp_sum(main, branch, _BRANCH_SHARE)).clamp(-_LARGEST_ACTIVATION, _LARGEST_ACTIVATION)


def _embedding_channels(config: NetConfig) -> int:
    return 4 * config.model_channels


class EDM2UNet(nn.Module):
    """F(x, c_noise, one-hot labels), without biases. Its inner features are the encoder's output."""

    recompute_blocks = ("Block",)

    def __init__(self, config: NetConfig) -> None:
        super().__init__()
        widths = [config.model_channels * mult for mult in config.channel_mult]
        self.feature_channels = widths[-1]
        self.num_classes = config.num_classes

        def level(index: int, inputs: int, encodes: bool) -> nn.ModuleList:
            counts = [inputs] + [widths[index]] * (config.num_blocks - 1)
            return nn.ModuleList(Block(count, index, config, encodes=encodes) for count in counts)

        from_above = [widths[0], *widths[:-1]]
        from_below = [*(skip + lower for skip, lower in pairwise(widths)), widths[-1]]
        self.embed_noise = MPLayer(2 * _FREQUENCIES, _embedding_channels(config))
        self.embed_label = None
        if config.num_classes:
            self.embed_label = MPLayer(config.num_classes, _embedding_channels(config))
        self.stem = MPLayer(config.img_channels + 1, widths[0], 3)
        self.encoder = nn.ModuleList(level(index, inputs, True) for index, inputs in enumerate(from_above))
        self.decoder = nn.ModuleList(level(index, inputs, False) for index, inputs in enumerate(from_below))
        self.head = MPLayer(widths[0], config.img_channels, 3)
        self.output_gain = _gain()

    def add_span_input(self) -> None:
        self.embed_span = SpanEmbedding(len(self.embed_noise.weight))

    def forward(
        self, x: Tensor, c_noise: Tensor, labels: Tensor | None, decode: bool = True, span: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        """The output, or None without `decode`, and the inner features."""
        embedding = self._embedding(c_noise, labels, span)
        x = self.stem(torch.cat([x, torch.ones_like(x[:, :1])], dim=1).contiguous())  # The ones stand in for biases.
        skips: list[Tensor] = []
        for index, blocks in enumerate(self.encoder):
            if index:
                skips.append(x)
                x = F.avg_pool2d(x, 2)
            for block in blocks.children():
                x = block(x, embedding)
        features = x
        if not decode:
            return None, features
        for blocks in reversed(self.decoder):
            for block in blocks.children():
                x = block(x, embedding)
            if skips:
                x = mp_cat(F.interpolate(x, scale_factor=2.0), skips.pop())
        return self.output_gain * self.head(x), features

    @torch.no_grad()
    def forced_weight_normalization(self) -> None:
        """Write the weights back at unit RMS. FSDP shards whole rows, so each rank does its own."""
        for layer in self.modules():
            if isinstance(layer, MPLayer):
                rows = local(layer.weight)
                rows.copy_(_unit_rows(rows))

    def _embedding(self, c_noise: Tensor, labels: Tensor | None, span: Tensor | None) -> Tensor:
        # Not a buffer, which `.to(bfloat16)` would round.
        frequencies = torch.logspace(-1, 4, _FREQUENCIES, base=2, device=c_noise.device) * (math.pi / 2)
        angles = c_noise[:, None] * frequencies
        embedding = self.embed_noise(math.sqrt(2) * torch.cat([angles.cos(), angles.sin()], dim=1))
        if self.embed_label is not None:
            if labels is None:  # Guidance asks without labels, and must get what training's dropped labels got.
                labels = c_noise.new_zeros(len(c_noise), self.num_classes)
            embedding = mp_sum(embedding, self.embed_label(labels * math.sqrt(self.num_classes)), 0.5)
        if span is not None:
            embedding = embedding + self.embed_span(span)
        return mp_silu(embedding)
