"""Accelerate's loop, with accumulation and a noisy data set. The lines marked `# +` adopt Milepost.

It needs `pip install accelerate`, and also runs under `torchrun --nproc-per-node 2`.
"""

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, Dataset

import milepost  # +

EPOCHS = 10


class NoisyWaves(Dataset):
    """Each sample is a wave with fresh noise, and its frequency."""

    def __init__(self):
        self.frequencies = torch.linspace(1, 4, 720)
        self.noise = np.random.default_rng(0)

    def __len__(self):
        return len(self.frequencies)

    def __getitem__(self, index):
        frequency = self.frequencies[index]
        wave = torch.sin(frequency * torch.linspace(0, 3, 32) + 0.2 * torch.rand(()))
        return wave + 0.1 * torch.from_numpy(self.noise.standard_normal(32, np.float32)), frequency


accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
set_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.05), nn.Linear(64, 1), nn.Flatten(0))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = DataLoader(NoisyWaves(), batch_size=16, shuffle=True)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: 0.99**update)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}  # +
with milepost.start("with_accelerate", state=state, save_every=20) as run:  # +
    for epoch in run.epochs(EPOCHS):  # +
        for waves, frequencies in run.batches(loader):  # +
            with accelerator.accumulate(model):
                loss = F.mse_loss(model(waves), frequencies)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            run.log({"loss": loss})  # +
        accelerator.print(f"epoch {epoch}: rate {scheduler.get_last_lr()[0]:.5f}")
