"""A loop that lingers in step 5 while the file `linger` exists: `milepost|script [NAME]`, by who sets up the group."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import milepost
from milepost.core.rng import seed_all
from milepost.core.run.recording import pooling

owner, *name = sys.argv[1:]
pooling.SALVAGE_SECONDS = 0  # A killed rank hands nothing in.
if owner == "script":
    dist.init_process_group("gloo")
seed_all(0)
model = nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters())
seed_all(1 + int(os.environ["RANK"]))
with milepost.start(*name, state={"model": model, "optimizer": optimizer}, save_every=2) as run:
    for step in run.steps(8):
        loss = model(torch.randn(4, 3)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        run.log({"loss": loss})
        if step == 5 and not run.resumed and Path("linger").exists():
            run.wait()
            print(f"rank {dist.get_rank()} lingers")
            while Path("linger").exists() and run._attempt.stop_signal is None:
                time.sleep(0.02)
