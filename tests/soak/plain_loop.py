"""A loop of one's own that draws from every generator, with augmenting workers: `plain_loop.py NAME`."""

import random
import sys

import numpy as np
import torch

import milepost


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 101

    def __getitem__(self, index):
        x = torch.linspace(-1, 1, 16).roll(index) + 0.1 * torch.randn(16) + 0.1 * np.random.rand() * random.random()
        return x, x.sum(0, keepdim=True).sin()


random.seed(0)
np.random.seed(0)
torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(16, 512), torch.nn.BatchNorm1d(512), torch.nn.Dropout(0.1), torch.nn.Linear(512, 1)
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1500)
batches = milepost.Batches(Augmented(), batch_size=8, num_workers=1)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": batches}

with milepost.start(sys.argv[1], {"lr": 1e-3}, state, save_every=13, keep_last=2) as run:
    run.log({"parameters": sum(parameter.numel() for parameter in model.parameters())})
    for step in run.steps(1500):
        x, y = next(batches)
        loss = (model(x * random.uniform(0.9, 1.1) + 0.01 * np.random.randn()) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 50 == 0:
            run.save()
        run.log({"loss": loss, "lr": scheduler.get_last_lr()[0]})
    run.log({"final": model[0].weight.norm()})
