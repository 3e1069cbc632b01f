"""Networks and methods as a user would write them."""

import torch
from torch import nn

import milepost


class Net(nn.Module):
    def __init__(self, img_channels, num_classes, width: int = 4, dropout=0.1, sizes=(3, 3), heads: int = None):  # noqa: RUF013
        super().__init__()
        self.embed = nn.Linear(2 + num_classes, width)
        self.stem = nn.Conv2d(img_channels, width, sizes, padding=1)
        self.blocks = nn.ModuleList([nn.Sequential(nn.GroupNorm(1, width), nn.Dropout(dropout), nn.SiLU())])
        self.head = nn.Conv2d(width, img_channels, 1)

    def forward(self, x, noise_level, labels, span):
        known = [noise_level[:, None], span[:, None], *([] if labels is None else [labels])]
        h = self.stem(x) + self.embed(torch.cat(known, dim=1))[:, :, None, None]
        return self.head(self.blocks[0](h))


class Spanless(Net):
    def forward(self, x, noise_level, labels):
        return super().forward(x, noise_level, labels, noise_level)


class Direct(milepost.GenerativeMethod):
    """Its `net` is no denoiser, and its sampler also needs a second trained module and a buffer."""

    def __init__(self, config=None):
        super().__init__(config)
        self.net = nn.Conv2d(1, 1, 3, padding=1)
        self.decoder = nn.Conv2d(1, 1, 1)
        self.register_buffer("mean", torch.zeros(()))

    def optimizer_configs(self):
        return dict.fromkeys(("net", "decoder"), self.config.net_optimizer)

    def training_step(self, data_batch, iteration):
        real = data_batch["real"]
        if self.net.training:
            self.mean.copy_(real.mean())
        return (self.run_sampler(self.net, torch.randn_like(real), None, None) - real).square().mean()

    def run_sampler(self, net, noise, labels, steps):
        return self.decoder(net(noise)) + self.mean
