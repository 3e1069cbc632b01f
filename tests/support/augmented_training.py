"""A script that trains on randomly augmented data: NAME WORKERS [STEP TO BE KILLED IN…]."""

import random
import sys

import numpy as np
import torch
from torch.utils.data import Dataset

import milepost
from tests.support.meddlers import Signal
from tests.support.toys import Regression, regression_data


class Augmented(Dataset):
    def __init__(self):
        self.plain = regression_data(42)

    def __len__(self):
        return len(self.plain)

    def __getitem__(self, index):
        x, y = self.plain[index]
        return x + 0.1 * (torch.randn(3) + random.random() + np.random.rand()), y


if __name__ == "__main__":
    name, workers, *kills = sys.argv[1:]
    config = {
        "name": name,
        "trainer": {"max_iter": 12, "save_ckpt_iter": 2, "validation_iter": 4, "grad_accum_rounds": 2},
        "dataloader_train": {"batch_size": 4, "num_workers": workers},
    }
    trainer = milepost.Trainer(config, callbacks=[Signal([int(step) for step in kills])])
    trainer.run(Regression(), Augmented(), regression_data(8))
