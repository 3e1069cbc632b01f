"""Ranks that do not all do the same, in several runs of one launch."""

import contextlib
import os
import sys

import pytest
import torch
import torch.distributed as dist

import milepost
from milepost.core.errors import UsageError
from milepost.core.run.recording import pooling

rank = int(os.environ["RANK"])
pooling.FLUSH_SECONDS = float("inf")  # As if every step were quick, so that the clock never sends the points.
pooling.SALVAGE_SECONDS = 60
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

with milepost.start("saves-and-breaks") as run:
    for _ in run.steps(4):
        if rank == 0:
            run.save()
        break
    run.wait()
    assert milepost.open()["saves-and-breaks"].checkpoints[-1].step == 1 or rank

with milepost.start("owes") as run:
    for _ in run.steps(2):
        if rank == 0:
            run.save()
            try:
                _ = 1 / rank
            except ZeroDivisionError:
                run.save()  # It is owed at the step's end, although a copy is held.
assert [one.step for one in milepost.open()["owes"].checkpoints] == [0, 1, 2]

with milepost.start("stream", save_every=1) as run:  # Each copy is held until the stream goes on, and the last dropped.
    list(run.batches(number for number in range(2)))
assert [one.step for one in milepost.open()["stream"].checkpoints] == [0, 1, 2]

catching = contextlib.suppress(ZeroDivisionError)
with pytest.raises(UsageError, match="some ranks left the loop"), milepost.start("one-catches") as run, catching:
    for _ in run.steps(4):
        _ = 1 / rank

with milepost.start("cut-short") as run, catching:
    for _ in run.steps(4):
        _ = 1 / rank
        break
if rank == 0:
    cut = milepost.open()["cut-short"]
    assert (cut.status, [one.step for one in cut.checkpoints]) == ("INTERRUPTED", [0])

with pytest.raises(SystemExit), milepost.start("exits") as run:
    list(run.steps(1))
    run.log({"final": rank})
    sys.exit(0)

with pytest.raises(ZeroDivisionError), milepost.start("fails") as run:
    for step in run.steps(4):
        run.log({"x": 1 / (3 - step) + rank})

pooling.SALVAGE_SECONDS = 0
with pytest.raises(ZeroDivisionError), milepost.start("fails-alone") as run:
    for _ in run.steps(4):
        run.log({"x": rank})
        if rank == 1:
            dist.barrier()  # Where the gradients would cross.
        raise ZeroDivisionError
if rank == 0:
    dist.barrier()
