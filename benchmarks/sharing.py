"""Saving a replicated state of 256 MB on two gloo ranks, beside one process that saves the same."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import milepost
from benchmarks.measure import Row, listed, seconds
from milepost.core.store.files import size_of

SAVES = 9


def _save(rank: int, size: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(800, 800, bias=False) for _ in range(100)))
    stalls = []
    totals = []
    with milepost.start("a", root=folder, state={"net": net}, save_every=1, keep_last=1) as run:
        steps = run.steps(SAVES + 1)
        next(steps)
        for _ in range(SAVES):
            run.wait()
            stalls.append(seconds(partial(next, steps)))
            totals.append(stalls[-1] + seconds(run.wait))
        next(steps, None)
    if rank == 0:
        (folder / "times").write_text(json.dumps([statistics.median(stalls), statistics.median(totals)]))
    dist.destroy_process_group()


def rows() -> Iterator[Row]:
    stalls = {}
    totals = {}
    sizes = {}
    for name, size in (("one process", 1), ("two ranks", 2)):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            torch.multiprocessing.spawn(_save, (size, folder), size)
            stalls[name], totals[name] = json.loads((folder / "times").read_text())
            path = milepost.open(folder)["a"].checkpoints[-1].path
            sizes[name] = size_of(path)
            sizes |= {file.stem: size_of(file) for file in path.glob("rank-*")}
    ratio = sizes["two ranks"] / sizes["one process"]
    work = "a replicated checkpoint of 256 MB on two ranks"
    yield Row(f"{work}, size", f"{ratio:.3f}× one process's", "within 1.1×", ratio <= 1.1, listed(sizes, "MB", 1e-6))
    for what, times in (("stall", stalls), ("time until it is durable", totals)):
        ratio = times["two ranks"] / times["one process"]
        yield Row(f"{work}, {what}", f"{ratio:.2f}× one process's", figures=listed(times, "ms", 1e3))
