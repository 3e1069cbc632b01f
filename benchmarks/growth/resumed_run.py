"""A run that fails again and again, and reading its curves. Release 0.1.0 can run this too."""

import json
import logging
import shutil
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


def _launch(root: Path) -> None:
    """It logs 50 curves and an artifact, saves once, and fails a few steps later."""
    state = {"model": torch.nn.Linear(2, 2)}
    with suppress(PreemptedError), milepost.start("run", {"batch_size": 8}, state, root=root) as run:
        for count, step in enumerate(run.steps(10**9), 1):
            run.log({"tokens": 8.0 * step, **dict.fromkeys(NAMES, 1 / step)})
            if count == KEPT_STEPS:
                run.add_artifact(f"samples_{step}.png", b"")
                run.save()
            if count == KEPT_STEPS + LOST_STEPS:
                raise PreemptedError


def relaunch(root: Path, scratch: Path, launches: int) -> None:
    """The release would take minutes for 300, since each launch reads all earlier attempts many times.

    So the launches happen in `scratch`, which keeps only the last attempt, and `root` collects what they write.
    """
    logging.disable()
    for _ in range(launches):
        _launch(scratch)
        *earlier, newest = sorted(scratch.glob("run/attempts/0*"))
        for attempt in earlier:
            shutil.rmtree(attempt)
            for checkpoint in scratch.glob(f"run/checkpoints/*-attempt-{attempt.name}.h5"):
                checkpoint.unlink()
        shutil.copytree(scratch, root, dirs_exist_ok=True)
        record = newest / "attempt.json"
        record.write_text(json.dumps({**json.loads(record.read_text()), "base": None}))


def frame_seconds(root: Path) -> float:
    start = time.process_time()
    frame = milepost.open(root)["run"].frame()
    taken = time.process_time() - start
    assert frame["tokens"].tolist() == list(range(8, 8 * len(frame) + 1, 8))
    return taken
