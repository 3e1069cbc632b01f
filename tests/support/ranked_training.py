"""A toy method on any number of ranks: `NAME KEY=VALUE…`, with values in JSON. Its sizes divide by neither 2 nor 3."""

import json
import os
import resource
import sys

import torch
from torch import nn

import milepost
from milepost.core.run.recording import pooling
from tests.support.faults import strikes
from tests.support.meddlers import Signal
from tests.support.toys import regression_data

RANK = int(os.environ.get("RANK", 0))
name, options = sys.argv[1], {key: json.loads(value) for key, value in (word.split("=") for word in sys.argv[2:])}
noisy = options.pop("noisy", False)
width = options.pop("width", 7)
pooling.SALVAGE_SECONDS = 0  # A killed rank hands nothing in.


class Toy(milepost.Method):
    def __init__(self, config):
        super().__init__(config)
        torch.manual_seed(RANK)  # The first rank's weights are to win.
        block = nn.Sequential(
            nn.Linear(3, width), *([nn.BatchNorm1d(width), nn.Dropout(0.2)] if noisy else []), nn.Tanh()
        )
        self.net = nn.Sequential(block, nn.Linear(width, 1))
        self.net.recompute_blocks = ["0"]

    def training_step(self, data_batch, iteration):
        x, y = data_batch
        self.log("x_sum", x.double().sum(), reduce_fx="sum", on_step=True, on_epoch=True)
        self.log("x_max", x.max(), reduce_fx="max")
        self.log(f"only_{RANK}", RANK)
        loss = (self.net(x) - y).float().square().mean() / 100
        if RANK == 1 and iteration == options.get("full_disk"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        if RANK == 1 and iteration == options.get("poison"):
            loss = loss * torch.inf
        if strikes(iteration):
            loss = loss * torch.nan
        return loss

    def validation_step(self, data_batch, iteration):
        x, y = data_batch
        self.log("val/count", len(x), reduce_fx="sum")
        return (self.net(x) - y).float().square().mean()


class Skipper(milepost.Callback):
    """Only the last rank asks to skip."""

    def on_optimizer_step_begin(self, model, iteration=0):
        if iteration == 2 and int(os.environ.get("WORLD_SIZE", 1)) - 1 == RANK:
            self.trainer.skip_update(torch.tensor(True))


own = {key: options.pop(key) for key in ("precision", "recompute") if key in options}
optimizer = {"type": options.pop("optimizer", "sgd"), "lr": 0.1}
callbacks = [milepost.EMACallback(beta=0.5), milepost.GradClipCallback(0.005), milepost.GPUStatsCallback(4)]
callbacks.append(milepost.LayerNormsProbe())
if options.pop("skipping", False):
    callbacks.append(Skipper())
callbacks.append(Signal(options.pop("kill", []), options.pop("signal", "SIGKILL"), rank=1))
settings = {key: value for key, value in options.items() if key not in ("poison", "full_disk")}
trainer = {"max_iter": 8, "save_ckpt_iter": 3, "validation_iter": 4, "batch_size_global": 12, **settings}
config = {"name": name, "trainer": trainer, "dataloader_train": {"batch_size": 2}, "strategy": own}
milepost.Trainer(config, callbacks=callbacks).run(
    Toy({"net_optimizer": optimizer}), regression_data(48), regression_data(7)
)
