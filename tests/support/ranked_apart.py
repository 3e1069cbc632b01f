"""Ranks that do not all do the same, in several runs of one launch."""

import os

import pytest
import torch

import milepost
from milepost.core.errors import UsageError
from milepost.core.ranks import points

rank = int(os.environ["RANK"])
points.FLUSH_SECONDS = float("inf")  # As if every step were quick, so that the clock never sends the points.
own = torch.Generator()

with milepost.start("saves", state={"own": own}) as run:
    for step in run.steps(4):
        own.manual_seed(10 * step + rank)
        if step == rank + 1:
            run.save()
        run.log({"x": step + rank})
with milepost.start("fork", state={"own": own}, fork="saves@1"):
    assert own.initial_seed() == 10 + rank

with pytest.raises(UsageError, match=r"step 2 .* some ranks left the loop"), milepost.start("breaks") as run:
    for step in run.steps(4):
        if step == 2 and rank == 0:
            break

with pytest.raises(UsageError, match=r"some ranks called run\.wait"), milepost.start("waits") as run:
    for _ in run.steps(4):
        if rank == 1:
            run.wait()
