"""The time to resume a killed run at step 1,000,000, beside the same at step 1,000."""

import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

import milepost
from benchmarks.measure import Row, listed, side_by_side

VALUES = {f"loss/part_{index}": index / 7 for index in range(20)}
LOST_STEPS = 300
BATCH = 64


def start(root: Path) -> tuple[Any, milepost.Batches]:
    model = torch.nn.Linear(256, 256)
    batches = milepost.Batches(TensorDataset(torch.zeros(50_000, 1)), BATCH)
    state = {"model": model, "data": batches}
    return milepost.start("a", {"lr": 0.1}, state, root=root, keep_last=3, best_metric="loss/part_1"), batches


def train_and_die(root: Path, steps: int) -> None:
    run, batches = start(root)
    for step in run.steps(steps + 2 * LOST_STEPS):
        run.log(VALUES)
        if step <= steps and step % (steps // 10) == 0:
            batches.load_state_dict({**batches.state_dict(), "position": step * BATCH})
            run.save()
        if step == steps + LOST_STEPS:
            run.wait()
            os._exit(0)


def resume(original: Path, steps: int) -> float:
    """From before `start` until the first new step has its batch. Imports, which cost seconds, are left out."""
    root = shutil.copytree(original, original.with_name("copy"))
    os.sync()
    began = time.perf_counter()
    run, batches = start(root)
    with run:
        for step in run.steps(steps + 1):
            next(batches)
            taken = time.perf_counter() - began
            assert (step, batches.position) == (steps + 1, step * BATCH)
    shutil.rmtree(root)
    return taken


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {}
        for steps in (1_000, 1_000_000):
            root = Path(scratch, str(steps))
            process = multiprocessing.get_context("spawn").Process(target=train_and_die, args=(root, steps))
            process.start()
            process.join()
            contenders[f"at step {steps:,}"] = partial(resume, root, steps)
        taken = side_by_side(contenders, rounds=11)
    early, late = taken.values()
    result = f"{late / early:.2f}× the time at step 1,000"
    yield Row("resume at step 1,000,000", result, "within 1.5×", late / early <= 1.5, listed(taken, "ms", 1e3))
