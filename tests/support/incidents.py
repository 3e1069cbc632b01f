"""A guarded run with incidents, for those who show and mirror it."""

import math
from contextlib import suppress

import torch

import milepost
from milepost.core.errors import MilepostError

SPIKE = 1e6


def with_incidents(root, name="a", *, nan_at=None, after=lambda run, loss: None, **options):
    """Of 60 steps, the 28th has a spike once. The step `nan_at` always has a NaN, at which the guard stops the run."""
    spikes = {28: SPIKE}
    state = {"model": torch.nn.Linear(1, 1)}
    options = {"save_every": 10, "guard": milepost.Guard("loss"), **options}
    with suppress(*[MilepostError] if nan_at else []), milepost.start(name, state=state, root=root, **options) as run:
        for step in run.steps(60):
            loss = math.nan if step == nan_at else spikes.pop(step, 1 + 1 / step)
            run.log({"loss": loss})
            after(run, loss)
    return milepost.open(root)[name]
