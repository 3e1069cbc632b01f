"""A method whose steps the test writes, on samples that are their own numbers, and a way to stop it."""

import signal

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import milepost


def numbers(count):
    return TensorDataset(torch.arange(count, dtype=torch.float64))


def loader(count, batch_size):
    return DataLoader(numbers(count), batch_size)


class Scripted(milepost.Method):
    """Calls `training(self, x, step)`, `validation` and `test`. Its weight is 0, and step n takes it to n."""

    def __init__(self, training=None, validation=None, test=None, **modules):
        super().__init__({"net_optimizer": {"type": "sgd", "lr": 1.0, "momentum": 0.0}})
        self.net = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.net.weight)
        self.scripts = {"training": training, "validation": validation, "test": test}
        self.seen = []
        for name, module in modules.items():
            setattr(self, name, module)

    @property
    def weight(self):
        return self.net.weight.item()

    def training_step(self, data_batch, iteration):
        self.seen.append(data_batch[0].tolist())
        self._script("training", data_batch, iteration)
        return -self.net.weight.sum()

    def validation_step(self, data_batch, iteration):
        self._script("validation", data_batch, iteration)

    def test_step(self, data_batch, iteration):
        self._script("test", data_batch, iteration)

    def _script(self, stage, data_batch, iteration):
        if self.scripts[stage]:
            self.scripts[stage](self, data_batch[0], iteration)


class StopAt(milepost.Callback):
    """Sends this process SIGTERM in a step, or in the validation of one loader after it."""

    steers = False

    def __init__(self, step=None, loader=None):
        self.where = step, loader

    def on_training_step_begin(self, model, iteration=0):
        if (iteration, None) == self.where:
            signal.raise_signal(signal.SIGTERM)

    def on_validation_step_end(self, model, data_batch, output_batch, loss_dict, step=0, iteration=0, idx=0):
        if (iteration, idx) == self.where and step == 0:
            signal.raise_signal(signal.SIGTERM)


def points(run, name):
    curve = run.curve(name)
    return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
