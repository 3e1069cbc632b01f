"""Epochs under DDP, with accumulation: `NAME [stop=STEP] [slip=STEP]`. Only the second rank stops or slips.

With the word `guard`, one sample is bad, and its batch is left out.
"""

import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import milepost
from milepost.core.rng import seed_all
from tests.support.faults import strikes

name, *words = sys.argv[1:]
dist.init_process_group("gloo")
seed_all(0)
data = torch.randn(48, 3)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.2), nn.Linear(5, 1)))
seed_all(dist.get_rank())


def is_bad(x):
    return "guard" in words and bool((x == data[5]).all(1).any())


loader = DataLoader(data, 4, sampler=DistributedSampler(data))
optimizer = torch.optim.Adam(model.parameters())
seen = milepost.Values(samples=0)
guard = milepost.Guard("loss", on_nan="other_data") if "guard" in words else None
with milepost.start(name, state={"model": model, "optimizer": optimizer, "seen": seen}, guard=guard) as run:
    for epoch in run.epochs(3):
        loader.sampler.set_epoch(epoch)
        for x in run.batches(loader):
            loss = model(x).square().mean() * (torch.nan if strikes(run.step) or is_bad(x) else 1)
            loss.backward()
            if run.batch % 2:
                optimizer.step()
                optimizer.zero_grad()
            seen.samples += len(x) + (dist.get_rank() and f"slip={run.step}" in words)
            run.log({"loss": loss})
            if dist.get_rank() and f"stop={run.step}" in words:
                signal.raise_signal(signal.SIGTERM)
dist.destroy_process_group()
