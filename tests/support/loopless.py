"""A training that counts its own steps: `python loopless.py '{"blow": [7, "SIGKILL"]}'`."""

import json
import random
import signal
import sys
import time

import numpy as np
import torch

import milepost
from milepost.core.run.stepping import counted_steps

LAST = 11


def train(name="a", gives_step=True, saves=(), blow=(None, None), **options):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with milepost.start(name, state={"model": model, "optimizer": optimizer}, **options) as run:
        for step in range(run.step + 1 if run.resumed else 0, LAST + 1):
            loss = model(torch.randn(8, 4)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            if step == blow[0]:
                run.wait()
                if blow[1] == "fail":
                    raise ZeroDivisionError
                signal.raise_signal(signal.Signals[blow[1]])
                time.sleep(60 if len(blow) > 2 else 0)
            optimizer.step()
            where = {"step": step} if gives_step else {}
            run.log({"loss": loss}, **where)
            if step % 4 == 0:
                run.log({"val": {"loss": model(torch.randn(8, 4)).mean()}}, **where)
            if step in saves:
                run.save()
    return milepost.open(run.path.parent)[name]


def on_ranks():
    rank = torch.distributed.get_rank()
    with milepost.start("counted", state={"best": milepost.Values(loss=0)}) as run:
        for step in range(3):
            run.log({"rank": rank})
            if rank == 0:
                run.log({"first": step})
        if rank == 0:
            run.log({"first": 3})
        run.save()
    with milepost.start("looped") as run:
        for _ in range(2 - rank):
            run.log({"baseline": rank})
        for step in run.steps(2):
            run.log({"rank": rank}, step=10 * step)


if __name__ == "__main__":
    if sys.argv[1] == "ranks":
        torch.distributed.init_process_group("gloo")
        on_ranks()
    else:
        counted_steps.SECONDS_TO_NEXT_LOG = 0.5 if "hangs" in sys.argv[1] else 60
        train(**json.loads(sys.argv[1]))
