"""A run to watch: `viewed_training.py NAME [FORK]`. It trains as far as the number in the file `allowed` says."""

import sys
import time
from pathlib import Path

import torch

import milepost

torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
name, *fork = sys.argv[1:]
with milepost.start(name, {"lr": 0.1}, {"model": model}, save_every=20, fork=next(iter(fork), None)) as run:
    for step in run.steps(100):
        run.log({"train/loss": 1 / step, "train/noise": torch.rand(())})
        if step % 10 == 0:
            picture = torch.full((4, 6), step, dtype=torch.uint8)
            run.log({"sample": milepost.Image(picture), "said": milepost.Text(f"<b>{step}</b>")})
        if step == int(Path("allowed").read_text() or step):
            run.wait()
            print(f"waiting at {step}")
            while step == int(Path("allowed").read_text() or step):
                time.sleep(0.02)
