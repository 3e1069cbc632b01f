"""A run that fails again and again, and reading its curves. Release 0.1.0 can run this too."""

import time
from contextlib import suppress
from pathlib import Path

import pandas  # noqa: F401  # Its import is no part of `frame`.
import torch

import milepost

NAMES = [f"loss/part_{number}" for number in range(49)]
KEPT_STEPS = 20
LOST_STEPS = 5


class PreemptedError(Exception):
    pass


def relaunch(root: Path, launches: int) -> None:
    """Each launch logs 50 curves and an artifact, saves once, and fails a few steps later."""
    for _ in range(launches):
        state = {"model": torch.nn.Linear(2, 2)}
        with suppress(PreemptedError), milepost.start("run", {"batch_size": 8}, state, root=root) as run:
            for count, step in enumerate(run.steps(10**9), 1):
                run.log({"tokens": 8.0 * step, **dict.fromkeys(NAMES, 1 / step)})
                if count == KEPT_STEPS:
                    run.add_artifact(f"samples_{step}.png", b"")
                    run.save()
                if count == KEPT_STEPS + LOST_STEPS:
                    raise PreemptedError


def frame_seconds(root: Path) -> float:
    start = time.process_time()
    frame = milepost.open(root)["run"].frame()
    taken = time.process_time() - start
    assert frame["tokens"].tolist() == list(range(8, 8 * len(frame) + 1, 8))
    return taken
