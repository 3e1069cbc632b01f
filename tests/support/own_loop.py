"""A loop of one's own with every source of randomness. As a script it takes the arguments of `train` as JSON."""

import ctypes
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch

import milepost
from milepost.core.run.active_run import ActiveRun
from milepost.core.run.counting.step_counter import StepCounter
from milepost.core.run.launch import Launch
from milepost.core.run.opening.claim import claim
from milepost.observers.outlets.mirrors import NO_MIRRORS

SCRIPT = "tests/support/own_loop.py"


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 18

    def __getitem__(self, index):
        return torch.full((4,), index / 18) + 0.1 * (torch.randn(4) + random.random() + np.random.rand())


def step_decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)


def train(name="a", last=12, lr=0.01, workers=0, schedule=step_decay, during=None, **options):
    """`during(run, step, state)` is called in each step, after the update and before the step's last point."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
    model.register_buffer("ballast", torch.zeros(20_000))  # So that checkpoints are the largest files that it writes.
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    scaler = torch.amp.GradScaler("cpu", growth_interval=5)
    batches = milepost.Batches(Augmented(), batch_size=4, seed=0, num_workers=workers)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler, "data": batches}
    if schedule:
        state["scheduler"] = schedule(optimizer)
    with milepost.start(name, state=state, **{"config": {"lr": lr}, "save_every": 4, **options}) as run:
        target = torch.randn(())
        run.log({"target": target})
        for step in run.steps(last):
            loss = (model(next(batches)) - target - random.gauss() * np.random.randn()).square().mean()
            rate = state["scheduler"].get_last_lr()[0] if schedule else optimizer.param_groups[0]["lr"]
            run.log({"loss": loss, "lr": rate, "scale": scaler.get_scale()})
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if schedule:
                state["scheduler"].step()
            if during:
                during(run, step, state)
            run.log({"late": step})
        run.log({"final": torch.rand(())})
    return milepost.open(run.path.parent)[run.name]


def open_launch(state=None, config=None, root=Path("runs"), **fields):
    """As `start("a")`, with what only a `Launch` can say: a clock, or a config exactly as it is to be stored."""

    def open_attempt(launch):
        return claim(launch, NO_MIRRORS).begin(state or {})

    attempt = open_attempt(Launch("a", root, config or {}, "run", **fields))
    return ActiveRun(StepCounter(attempt, open_attempt), root / "a")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_call(function, text, after=False, count=1):
    """Die at the `count`th call of `os.<function>` that names a file with `text` in its path."""
    real, seen = getattr(os, function), []

    def wrapped(*arguments, **keywords):
        paths = (os.readlink(f"/proc/self/fd/{one}") if isinstance(one, int) else str(one) for one in arguments)
        if any(text in path for path in paths):
            seen.append(arguments)
        if len(seen) < count:
            return real(*arguments, **keywords)
        if after:
            real(arguments[0], arguments[1][:2]) if function == "writev" else real(*arguments, **keywords)
        return die()

    setattr(os, function, wrapped)


def signal_self(name, group=False):
    (os.killpg if group else os.kill)(os.getpid(), signal.Signals[name])


def die_in_copy(run):
    """Once the first tensor is copied."""
    memmove = ctypes.memmove
    ctypes.memmove = lambda *arguments: (memmove(*arguments), die())
    run.save()


def hold():
    print("holding", flush=True)
    while not Path("go").exists():
        time.sleep(0.01)


def terminate_a_child():
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    child = context.Process(target=lambda: (ready.set(), [time.sleep(0.01) for _ in range(1000)]))
    child.start()
    ready.wait()
    child.terminate()
    child.join()
    print("the child ended with", child.exitcode)


ACTIONS = {
    "die": lambda run: die(),
    "die_at_call": lambda run, *where: die_at_call(*where),
    "die_in_copy": die_in_copy,
    "hold": lambda run: hold(),
    "limit_files": lambda run, size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    "save": lambda run: run.save(),
    "signal": lambda run, *how: signal_self(*how),
    "terminate_a_child": lambda run: terminate_a_child(),
    "wait": lambda run: run.wait(),
}


def main(at=(), threads=1, **options):
    """`at` lists [step, action, arguments…]. Step 0 is before the run is started."""

    def during(run, step, state=None):
        for when, action, *arguments in at:
            if when == step:
                ACTIONS[action](run, *arguments)

    torch.set_num_threads(threads)
    during(None, 0)
    train(during=during, **options)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
