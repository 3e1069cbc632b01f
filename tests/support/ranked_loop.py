"""A loop of one's own under torchrun, with torch's DDP or FSDP2: `NAME ddp|fsdp [KILL_STEP]`."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import milepost
from milepost.core.rng import seed_all
from milepost.core.run.recording import pooling
from tests.support.toys import regression_data

name, kind, *kill = sys.argv[1:]
pooling.SALVAGE_SECONDS = 0  # A killed rank hands nothing in.
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.2), nn.Linear(5, 1))
model = fully_shard(model) if kind == "fsdp" else nn.parallel.DistributedDataParallel(model)
seed_all(rank)
optimizer, batches = torch.optim.Adam(model.parameters()), milepost.Batches(regression_data(), 4)
own = torch.Generator().manual_seed(rank)
state = {"model": model, "optimizer": optimizer, "data": batches, "own": own}
with milepost.start(name, state=state, save_every=2, keep_last=2) as run:
    for step in run.steps(8):
        x, y = next(batches)
        loss = (model(x + torch.rand(1, generator=own)) - y).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log({"loss": loss, "rank": rank})
        if rank == 1 and step % 2:
            run.log({"odd": step})
        if str(step) in kill:
            run.wait()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.barrier()
with milepost.start(f"{name}-{rank}", alone=True) as run:
    for _ in run.steps(1):
        run.log({"rank": rank})
dist.destroy_process_group()
