"""A method whose constructor does all manner of things to its parameters: `NAME [fsdp|ddp] [lopsided]`."""

import copy
import os
import sys

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import milepost
from milepost.core.checkpoint import scattered
from tests.support.toys import regression_data

scattered._LEAST_BYTES = 32  # Every matrix is cut up, and most into uneven shares.
name, *words = sys.argv[1:]
RANK = int(os.environ.get("RANK", 0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(5)), nn.BatchNorm1d(3))
        self.lstm = nn.LSTM(3, 5)
        self.attention = nn.MultiheadAttention(5, 1)
        self.normed = weight_norm(nn.Linear(5, 1))
        self.spectral = spectral_norm(nn.Linear(3, 3))
        self.table = nn.Embedding(7, 3, padding_idx=2)
        self.tied = nn.Linear(3, 7)
        self.tied.weight = self.table.weight
        self.gain = gain = nn.Parameter(torch.randn(9))
        values = torch.empty(9)
        self.aliased = nn.Parameter(values)
        values.normal_()

        a, b, c, d, e, _ = self.layers
        nn.init.trunc_normal_(a.weight, std=0.5, a=-0.5, b=0.5)
        nn.init.orthogonal_(b.weight)
        c.weight.data[1:].mul_(2).T[0].uniform_()
        d.weight.data = d.weight.data / d.weight.norm().item()
        e.load_state_dict(a.state_dict())
        gain.data.add_(1)
        self.register_buffer("first_weight", a.weight.detach().clone())
        self.register_buffer("drawn_last", torch.randn(2))

    def forward(self, x):
        x, _ = self.lstm(self.layers(x))
        return self.gain.mean() * self.normed(self.attention(x, x, x)[0])


class Built(milepost.Method):
    unsharded = ("small",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(RANK)  # The first rank's weights are to win.
        with milepost.sharded_init():
            self.net = Net()
            self.twin = copy.deepcopy(self.net.layers).double().requires_grad_(False)
            self.twin[0].weight.neg_()
            self.small = nn.Linear(3, 3)
            self.own = nn.Parameter(torch.ones(9))
            self.own_again = nn.Parameter(self.own.view(3, 3))

    def training_step(self, data_batch, iteration):
        assert not self.twin[0].weight.requires_grad
        assert {type(one) for one in (self.small.weight, self.own)} == {nn.Parameter}
        assert self.own.data_ptr() == self.own_again.data_ptr()
        return self.net(data_batch[0]).square().mean()


class Lopsided(milepost.Callback):
    def on_model_init_end(self, model):
        if RANK == 0 and "lopsided" in words:
            model.net.gain.data.zero_()


trainer = {"max_iter": 1, "validation_iter": None, "fsdp": "fsdp" in words, "ddp": "ddp" in words}
config = {"name": name, "trainer": trainer, "dataloader_train": {"batch_size": 2}}
milepost.Trainer(config, callbacks=[milepost.EMACallback(), Lopsided()]).run(Built(), regression_data(8))
