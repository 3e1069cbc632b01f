"""Whether a step's cost and the writer's memory stay flat over 10M steps of 200 metrics, with 1,000 checkpoints.

It writes 16 GB to the temporary folder.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator

import psutil
import torch

import milepost
from benchmarks.measure import Row, listed

STEPS, METRICS, CHECKPOINTS, PARTS = 10_000_000, 200, 1_000, 100
FLAT = 1.2


def rows(steps: int = STEPS) -> Iterator[Row]:
    values = {f"loss/part_{index}": index / 7 for index in range(METRICS)}
    every, process = steps // CHECKPOINTS, psutil.Process()
    # Retention keeps them all, but has to rank them by a metric of every step to know that.
    retention = {"keep_last": 3, "keep_every": every, "best_metric": "loss/part_1"}
    costs, sizes = [], []
    with (
        tempfile.TemporaryDirectory() as root,
        milepost.start("a", {}, {"model": torch.nn.Linear(64, 64)}, root=root, save_every=every, **retention) as run,  # type: ignore[arg-type]
    ):
        used = time.process_time()
        for step in run.steps(steps):
            run.log(values)
            if step % (steps // PARTS) == 0:
                costs.append((time.process_time() - used) * PARTS / steps)
                sizes.append(process.memory_info().rss / 2**20)
                used = time.process_time()
    for work, series, unit, scale in (("CPU a step", costs, "µs", 1e6), ("the writer's memory", sizes, "MiB", 1)):
        tenths = {"first tenth": series[: PARTS // 10], "last tenth": series[-PARTS // 10 :]}
        figures = {name: statistics.median(part) for name, part in tenths.items()}
        ratio = figures["last tenth"] / figures["first tenth"]
        yield Row(
            f"{work}, over {steps:,} steps of {METRICS} metrics with {CHECKPOINTS:,} checkpoints",
            f"{ratio:.2f}× as much at the end as at the start",
            f"flat (within {FLAT}×)",
            ratio <= FLAT,
            listed(figures, unit, scale),
        )
