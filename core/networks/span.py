"""The second time input that MeanFlow gives a network: the span t − r that one call is to cover."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

_FREQUENCIES = 8
_KEY = "backbone.embed_span.weight"


class SpanEmbedding(nn.Module):
    """What a span in 0…1 adds to the embedding of the noise level.

    That is nothing at first, so a network starts as its teacher, and nothing ever at a span of 0.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(channels, 2 * _FREQUENCIES))

    def forward(self, span: Tensor) -> Tensor:
        # Slow waves: the target holds the derivative by the span, which fast ones would make large.
        frequencies = torch.logspace(-2, 1, _FREQUENCIES, base=2, device=span.device) * math.pi
        angles = span[:, None] * frequencies
        waves = torch.cat([1 - angles.cos(), angles.sin()], dim=1)
        return nn.functional.linear(waves.to(self.weight.dtype), self.weight)


def with_own_span(denoiser: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Another denoiser's weights for this one, where only one of the two may have the span input."""
    own = denoiser.state_dict()
    if _KEY in own:
        return {_KEY: own[_KEY], **weights}
    return {key: value for key, value in weights.items() if key != _KEY}
