"""A loop of one's own with every kind of medium. Its arguments are the step that kills it, and options as JSON."""

import json
import os
import signal
import sys

import torch

import milepost

labels = {"tags": ["base", "t" * 70], "notes": "why", "group": "ablation", "project": "lab/digits"}
state = {"model": torch.nn.Linear(1, 1)}
with milepost.start("a", {"lr": 0.1}, state, save_every=2, **labels, **json.loads(sys.argv[2])) as run:
    for step in run.steps(6):
        run.log({"loss": 1 / step})
        if step % 3 == 0:
            images = [milepost.Image(torch.full((3, 4, 4), shade), caption="grey") for shade in (0.2, 0.8)]
            weights = milepost.Histogram(torch.arange(1024.0), bins=1024)
            run.log({"samples": images, "weights": weights, "output": milepost.Text(f"<b>{step}")})
        if step == int(sys.argv[1]):
            run.wait()
            os.killpg(0, signal.SIGKILL)
