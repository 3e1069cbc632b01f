"""A diffusion transformer (DiT, Peebles and Xie 2023): attention between patches, conditioned by adaLN-zero."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from milepost.core.networks.config import NetConfig
from milepost.core.networks.span import SpanEmbedding
from milepost.core.networks.unet import attend

_FREQUENCIES = 16
_MLP_RATIO = 4


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _modulated(tokens: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """A layer norm whose gain and bias come from the embedding."""
    return F.layer_norm(tokens, tokens.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Block(nn.Module):
    """Attention, then an MLP. The embedding gates both, from zero, so a new block is the identity."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = _zero_linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.expand = nn.Linear(width, _MLP_RATIO * width)
        self.dropout = nn.Dropout(dropout)
        self.contract = nn.Linear(_MLP_RATIO * width, width)

    def forward(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = self.modulation(embedding).chunk(6, dim=-1)
        qkv = self.qkv(_modulated(tokens, scale, shift))
        q, k, v = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + gate * self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        hidden = F.gelu(self.expand(_modulated(tokens, mlp_scale, mlp_shift)))
        return tokens + mlp_gate * self.contract(self.dropout(hidden))


class DiT(nn.Module):
    """F(x, c_noise, one-hot labels). Its inner features are the tokens after half of the blocks, as a feature map."""

    recompute_blocks = ("Block",)

    def __init__(self, config: NetConfig) -> None:
        super().__init__()
        width = config.dit.width
        self.feature_channels = width
        self.patch_size = config.dit.patch_size
        self.patches_per_side = config.img_resolution // self.patch_size
        patch_values = config.img_channels * self.patch_size**2
        self.embed_noise = nn.Linear(2 * _FREQUENCIES, width)
        self.embed_label = None
        if config.num_classes:
            self.embed_label = nn.Linear(config.num_classes, width, bias=False)
            nn.init.normal_(self.embed_label.weight)
        self.embed = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.stem = nn.Linear(patch_values, width)
        self.positions = nn.Parameter(torch.empty(self.patches_per_side**2, width))
        nn.init.normal_(self.positions, std=0.5)  # About as strong as a patch's content, so they count from step 1.
        self.blocks = nn.ModuleList(Block(width, config.dit.heads, config.dropout) for _ in range(config.dit.depth))
        self.head_modulation = _zero_linear(width, 2 * width)
        self.head = _zero_linear(width, patch_values)

    def add_span_input(self) -> None:
        self.embed_span = SpanEmbedding(self.feature_channels)

    def forward(
        self, x: Tensor, c_noise: Tensor, labels: Tensor | None, decode: bool = True, span: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor]:
        """The output, or None without `decode`, and the inner features."""
        embedding = self._condition(c_noise, labels, span)
        patches = F.pixel_unshuffle(x.to(self.positions.dtype), self.patch_size).flatten(2).mT
        tokens = self.stem(patches) + self.positions
        blocks = list(self.blocks)
        half = math.ceil(len(blocks) / 2)
        for block in blocks[:half]:
            tokens = block(tokens, embedding)
        features = self._as_map(tokens)
        if not decode:
            return None, features
        for block in blocks[half:]:
            tokens = block(tokens, embedding)
        scale, shift = self.head_modulation(embedding).chunk(2, dim=-1)
        patches = self.head(_modulated(tokens, scale, shift))
        return F.pixel_shuffle(self._as_map(patches), self.patch_size), features

    def _as_map(self, tokens: Tensor) -> Tensor:
        return tokens.mT.unflatten(2, (self.patches_per_side, -1)).contiguous()

    def _condition(self, c_noise: Tensor, labels: Tensor | None, span: Tensor | None) -> Tensor:
        """One vector for each image, shaped to broadcast over its tokens."""
        dtype = self.positions.dtype
        # Slow waves, since MeanFlow and sCM differentiate by the noise level.
        frequencies = torch.logspace(-1, 3, _FREQUENCIES, base=2, device=c_noise.device)
        angles = c_noise[:, None] * frequencies
        parts = [self.embed_noise(torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype))]
        if self.embed_label is not None and labels is not None:
            parts.append(self.embed_label(labels.to(dtype)))
        if span is not None:
            parts.append(self.embed_span(span))
        return self.embed(sum(parts))[:, None]
