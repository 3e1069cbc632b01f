"""A small method and data set for tests of the trainer."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import milepost


def regression_data(size=40):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(size, 3, generator=generator)
    return TensorDataset(x, x.sum(1, keepdim=True).sin())


class Regression(milepost.Method):
    def __init__(self, config=None, dropout=0.2):
        super().__init__(config)
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))

    def training_step(self, data_batch, iteration):
        x, y = data_batch
        prediction = self.net(x)
        return {"total_loss": (prediction - y).square().mean()}, {"prediction": prediction}


def train(root, name="a", *, model=None, callbacks=(), data=None, validation=None, batch_size=8, seed=0, **settings):
    """Train with these `trainer.` settings, and return the run. A dict of dicts as `callbacks` goes into the config."""
    in_config = isinstance(callbacks, dict) and all(isinstance(entry, dict) for entry in callbacks.values())
    trainer = {"max_iter": 6, "validation_iter": None, **settings, "callbacks": callbacks if in_config else {}}
    config = {"name": name, "seed": seed, "trainer": trainer, "dataloader_train": {"batch_size": batch_size}}
    trainer = milepost.Trainer(config, root=root, callbacks=() if in_config else callbacks)
    trainer.run(model or Regression(), data or regression_data(), validation)
    return milepost.open(root)[name]
