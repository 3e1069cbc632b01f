"""The discriminator of DMD2: a small head on a denoiser's inner features."""

from torch import Tensor, nn
from torch.nn import functional as F

from milepost.core.networks.unet import group_norm


class Discriminator(nn.Module):
    """One float32 logit per image, positive for what looks real."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = group_norm(channels)
        self.conv = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.logit = nn.Linear(channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        h = self.conv(F.silu(self.norm(features.to(self.conv.weight.dtype))))
        return self.logit(F.silu(h).mean(dim=(2, 3))).flatten().float()
