"""A script for W&B, whose argument is the module to import as `wandb`. It prints what it is told by that module."""

import argparse
import importlib
import json
import sys

import numpy as np
import torch

wandb = importlib.import_module(sys.argv[1])
seen = []

run = wandb.init(project="digits", name="a", config=argparse.Namespace(lr=0.1), tags=["x"], notes="n", group="g")
seen += [run.name, run.tags, run.notes, run.group, run.project, run.resumed, run.step, wandb.init() is run]
wandb.config.update({"width": 8})
wandb.config.depth = 2
try:
    wandb.config.lr = 0.2
except wandb.Error:
    seen.append("refused")
wandb.config.update({"lr": 0.3}, allow_val_change=True)
seen.append(dict(wandb.config))

wandb.define_metric("epoch_*", step_metric="epoch")
wandb.define_metric("loss", summary="min")
model = torch.nn.Linear(2, 1)
wandb.watch(model, log="all", log_freq=2)
for epoch in range(2):
    wandb.log({"epoch": epoch, "loss": torch.tensor(3.0 - epoch), "nothing": None})
    model(torch.ones(2)).backward()
    wandb.log({"epoch_score": np.float32(0.5), "val": {"top": {"1": 0.25}}, "flag": True})
    seen.append(run.step)
wandb.log({"loss": 9.0, "gathered": 1}, commit=False)
seen.append(run.step)
wandb.log({"loss": 8.0, "pictures": [wandb.Image(np.zeros((4, 4, 3), np.uint8)) for _ in range(2)]})
wandb.log({})
wandb.log({"loss": 7.0}, step=10)
wandb.log({"loss": 6.0, "spread": wandb.Histogram([1, 2, 2]), "word": "yes"}, step=10)
seen.append(run.step)
wandb.log({"late": 1})
wandb.log({"loss": 5.0, "array": np.arange(40)}, step=12, commit=True)
seen.append(run.step)
wandb.log({"late": 2}, commit=False)
wandb.log({"late": 3}, step=20)
run.summary["best"] = 0.5
seen += [run.summary["best"], run.summary["gathered"], dict(run.summary["loss"])]
wandb.finish()
seen.append(wandb.run)
print("seen", json.dumps(seen))
