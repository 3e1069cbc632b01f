"""A loop of one's own that can log more afterwards: `python hindsight.py NAME WORD…`.

Its 4 epochs have 5 steps each. The words `probe`, `draw`, `nan` and so on each add a line.
"""

import math
import os
import sys
from pathlib import Path

import torch
from tqdm import tqdm

import milepost
from tests.support.processes import wait_until

name, *words = sys.argv[1:]
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1 if "fork" in words else 0.01)
loader = torch.utils.data.DataLoader(torch.randn(40, 4) + int(os.environ.get("RANK", 0)), 8, shuffle=True)
shift = torch.nn.Linear(1, 1)


def train(run, x):
    step = run.step
    loss = (model(x + torch.randn(4)) - shift.bias.detach()).square().mean()
    if "nan" in words and step == 13:
        loss = loss * math.nan
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if "sparse" not in words or step % 7 == 0:
        run.log({"other" if "renamed" in words else "loss": loss})
    if "draw" in words and step == 9:
        torch.rand(1)
    if "probe" in words:
        run.log({"grad": model.weight.grad.norm(), "weights": milepost.Histogram(model.weight)})
        run.log({"by_sample": loss}, step=8 * step)
    if "typo" in words and step == 7:
        run.log({"grad": model.wieght})
    if "note" in words:
        run.log({"note": milepost.Text(f"step {step}")})
    if "pause" in words and step == 18:
        run.wait()
        Path("paused").touch()
        wait_until(Path("go").exists)
    assert loss.isfinite()
    assert run.replaying or "replaying" not in words


def validate(run):
    run.log({"val": model.bias})
    if "probe" in words:
        run.log({"val_norm": model.weight.norm()})


if "stages" in words:
    with milepost.start("first", state={"shift": shift}) as run:
        for _ in run.steps(3):
            assert not run.replaying
            shift.bias.data += 1

options = {"save_every": 4, "keep_last": 100, "fork": "a@8" if "fork" in words else None}
try:
    with milepost.start(name or None, state={"model": model, "optimizer": optimizer}, **options) as run:
        try:
            if "plain" in words:
                for epoch in range(2 if "short" in words else 4):
                    for step in run.steps(5 * epoch + 5):
                        train(run, loader.dataset[step : step + 8])
                    validate(run)
            elif "once" in words:
                for x in tqdm(run.batches(list(loader) * 2), disable=False):
                    train(run, x)
            else:
                for _ in run.epochs(2 if "short" in words else 4):
                    for x in run.batches(loader):
                        train(run, x)
                    validate(run)
        finally:
            Path("after the loop").touch()
finally:
    Path("after the loop").touch()
