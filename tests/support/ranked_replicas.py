"""Three ranks whose state is mostly alike. They save in every way, and check what each copies and gets back."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import milepost
from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.state import capture
from milepost.core.checkpoint.write_sharded import write_together
from milepost.core.errors import UsageError
from milepost.core.ranks.group import current_ranks
from tests.support.compare import leaves
from tests.support.copies import count_copied_bytes

dist.init_process_group("gloo")
rank = dist.get_rank()
copied = count_copied_bytes()


def build():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(700, 600), nn.BatchNorm1d(600))  # Too few tensors to deal out whole.
    values = {
        "turned": torch.randn(300, 200, dtype=torch.bfloat16).T,
        "table": np.arange(90_000, dtype=np.int32).reshape(300, 300).T,
        "bit": torch.ones(1000),
        "swapped": torch.arange(1000.0),
        "own": torch.zeros(100),
    }
    if rank == 1:
        values["more"] = torch.ones(3)
    optimizer = torch.optim.Adam(net.parameters())
    noise = torch.Generator().manual_seed(rank)
    state = {"values": milepost.Values(**values), "net": net, "optimizer": optimizer, "noise": noise}
    if rank == 1:  # So that its arrays have other numbers, and another order.
        return dict(reversed(state.items()))
    return state


state = build()
values = state["values"]
model = nn.parallel.DistributedDataParallel(state["net"])
expected = {}
with milepost.start("a", state=state, save_every=2) as run:
    for step in run.steps(6):
        model(torch.randn(4, 700, generator=state["noise"])).pow(3).mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        values.own += rank
        if step == 4 and rank == 2:  # They were alike at the last save.
            values.bit.view(torch.int32)[500] ^= 1
        if step == 4 and rank == 0:
            values.swapped[[3, 700]] = values.swapped[[700, 3]]
        if step == 3 and rank == 1:
            run.save()
        expected[step] = copy.deepcopy(capture(state))
        if step == 5:
            break
with milepost.start("b", state=state) as run:
    list(run.steps(1))
    run.save()
if rank == 0:
    with milepost.start("one", state=state, alone=True) as run:
        list(run.steps(1))

whole = max(copied)
is_whole = [size > 0.99 * whole for size in copied]
assert is_whole[:8] == [False, False, True, False, True, False, False, False], copied  # Steps 0, 2, 3, 4, 5, and b's.
assert all(0.3 < copied[number] / whole < 0.37 for number in (1, 3, 5, 6, 7)), copied

for step in (2, 3, 4, 5):
    fresh = build()
    with milepost.start(f"fork-{step}", state=fresh, fork=f"a@{step}"):
        assert leaves(capture(fresh)) == leaves(expected[step]), step
with milepost.start("nan", state={"net": state["net"]}) as run:
    for _ in run.steps(1):
        state["net"][0].weight.data[-1, -1] = torch.nan  # In the last rank's share.

snapshot = Snapshotter().take(capture(state), current_ranks())
if rank == 1:
    snapshot = Snapshotter().take(capture(state))
with pytest.raises(UsageError, match="only some ranks saved"):
    write_together(Path("mixed.h5"), snapshot, {}, current_ranks())
if rank == 0:
    torch.save(expected[5]["net"], "net.pt")
dist.destroy_process_group()
