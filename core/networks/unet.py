"""A class-conditional U-Net."""

import math

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from milepost.core.networks.config import NetConfig
from milepost.core.networks.span import SpanEmbedding

_FREQUENCIES = 16
_HEAD_CHANNELS = 64


class GroupNorm(nn.GroupNorm):
    """Two things fail in torch 2.13's own, given a channels-last input on a CPU.

    The backward pass crashes if the input needs no gradient, and the forward derivative raises under `no_grad`.
    """

    def forward(self, x: Tensor) -> Tensor:
        learns = torch.is_grad_enabled() and (self.weight.requires_grad or self.bias.requires_grad)
        if not x.is_contiguous() and ((learns and not x.requires_grad) or _has_tangent(x)):
            return super().forward(x.contiguous()).contiguous(memory_format=torch.channels_last)
        return super().forward(x)


def _has_tangent(x: Tensor) -> bool:
    return unpack_dual(x).tangent is not None


def group_norm(channels: int) -> nn.GroupNorm:
    """Up to 32 groups of at least 8 channels, so that a group has some spread even on a 1×1 map."""
    groups = max(count for count in range(1, 33) if channels % count == 0 and (count == 1 or channels >= 8 * count))
    return GroupNorm(groups, channels)


def _zeroed(layer: nn.Conv2d) -> nn.Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """CUDA's fused kernels need a last stride of 1. Without it torch keeps a pixels-by-pixels matrix for each head."""
    if _has_tangent(q):
        with sdpa_kernel(SDPBackend.MATH):  # No other kernel has a forward derivative.
            return F.scaled_dot_product_attention(q, k, v)
    if not q.is_cpu:
        q, k, v = (one.contiguous() for one in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v)


class Attention(nn.Module):
    """Residual self-attention between the pixels of a feature map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = channels // _HEAD_CHANNELS if channels % _HEAD_CHANNELS == 0 else 1
        self.norm = group_norm(channels)
        self.qkv = nn.Conv2d(channels, 3 * channels, 1)
        self.out = _zeroed(nn.Conv2d(channels, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).flatten(2).unflatten(1, (3, self.heads, -1)).mT.unbind(1)
        return x + self.out(attend(q, k, v).mT.reshape(x.shape))


class Block(nn.Module):
    """A residual block whose activations the embedding scales and shifts."""

    def __init__(self, channels: int, embedding_channels: int, dropout: float, attention: bool) -> None:
        super().__init__()
        self.norm = group_norm(channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1)
        self.modulation = nn.Linear(embedding_channels, 2 * channels)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = _zeroed(nn.Conv2d(channels, channels, 3, padding=1))
        self.attention = Attention(channels) if attention else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
        h = self.conv1(F.silu(self.norm(x)))
        h = self.conv2(self.dropout(F.silu(h * (1 + scale) + shift)))
        return self.attention(x + h)


class UNet(nn.Module):
    """F(x, c_noise, one-hot labels). Its inner features are the encoder's output."""

    recompute_blocks = ("Block",)

    def __init__(self, config: NetConfig) -> None:
        super().__init__()
        widths = [config.model_channels * mult for mult in config.channel_mult]
        embedding = 4 * config.model_channels
        self.feature_channels = widths[-1]

        def level(index: int) -> nn.ModuleList:
            attention = config.resolutions[index] in config.attn_resolutions
            return nn.ModuleList(
                Block(widths[index], embedding, config.dropout, attention) for _ in range(config.num_blocks)
            )

        levels = range(len(widths))
        self.embed_noise = nn.Linear(2 * _FREQUENCIES, embedding)
        self.embed_label = None
        if config.num_classes:
            self.embed_label = nn.Linear(config.num_classes, embedding, bias=False)
            nn.init.normal_(self.embed_label.weight)  # A one-hot input has one active unit, whatever its length.
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU())
        self.stem = nn.Conv2d(config.img_channels, widths[0], 3, padding=1)
        self.encoder = nn.ModuleList(level(index) for index in levels)
        self.down = nn.ModuleList(nn.Conv2d(widths[index], widths[index + 1], 2, stride=2) for index in levels[:-1])
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(widths[index + 1], widths[index], 2, stride=2) for index in levels[:-1]
        )
        self.decoder = nn.ModuleList(level(index) for index in levels)
        self.head = _zeroed(nn.Conv2d(widths[0], config.img_channels, 3, padding=1))

    def add_span_input(self) -> None:
        self.embed_span = SpanEmbedding(self.embed_noise.out_features)

    def forward(
        self, x: Tensor, c_noise: Tensor, labels: Tensor | None, decode: bool = True, span: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        """The output, or None without `decode`, and the inner features."""
        dtype = self.stem.weight.dtype
        embedding = self._embedding(c_noise, labels, span, dtype)
        # A CPU convolves channels-last maps without reordering them before and after.
        layout = torch.channels_last if x.is_cpu else torch.contiguous_format
        x = self.stem(x.to(dtype)).contiguous(memory_format=layout)
        skips = []
        for index, blocks in enumerate(self.encoder):
            for block in blocks.children():
                x = block(x, embedding)
            if index < len(self.down):
                skips.append(x)
                x = self.down[index](x)
        features = x
        if not decode:
            return None, features
        for index in reversed(range(len(self.decoder))):
            if index < len(self.up):
                x = self.up[index](x) + skips.pop()
            for block in self.decoder[index].children():
                x = block(x, embedding)
        return self.head(x), features

    def _embedding(self, c_noise: Tensor, labels: Tensor | None, span: Tensor | None, dtype: torch.dtype) -> Tensor:
        # Not a buffer, which `.to(bfloat16)` would round.
        frequencies = torch.logspace(-1, 4, _FREQUENCIES, base=2, device=c_noise.device) * (math.pi / 2)
        angles = c_noise[:, None] * frequencies
        embedding = self.embed_noise(torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype))
        if self.embed_label is not None and labels is not None:
            embedding = embedding + self.embed_label(labels.to(dtype))
        if span is not None:
            embedding = embedding + self.embed_span(span)
        return self.embed(embedding)
