"""Two ranks with a frozen base, replicated and sharded. They check what each copies, and what each gets back."""

import copy
import shutil

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

import milepost
from milepost.core.checkpoint.shards import local
from tests.support.compare import leaves
from tests.support.copies import count_copied_bytes
from tests.support.frozen_loop import LAYER_BYTES, WIDTH, build

dist.init_process_group("gloo")
rank = dist.get_rank()
copied = count_copied_bytes()


def new_state(kind):
    model = build()
    if kind == "fsdp":
        fully_shard(model, reshard_after_forward=True)
    else:  # So large that an even share for each rank would cut it.
        model.register_parameter("table", torch.nn.Parameter(torch.arange(1e5), requires_grad=False))
    return {"model": model, "optimizer": torch.optim.SGD(model[2].parameters(), lr=0.1, momentum=0.9)}


def own_part(state):
    return leaves(tree_map_only(torch.Tensor, local, dict(state["model"].state_dict())))


for kind in ("ddp", "fsdp"):
    state = new_state(kind)
    model = state["model"]
    expected = {}
    copied.clear()
    with milepost.start(kind, state=state, save_every=1, store_once=True, keep_last=4, keep_first=False) as run:
        for step in run.steps(7):
            model(torch.ones(2, WIDTH)).square().mean().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            if step == 5 and rank == 1:
                run.save()  # Alone, so it copies all, and the ranks share only the writing.
            if step == 7 and rank == 1:
                local(model[0].weight).data[-1, -1] += 1
            expected[step] = copy.deepcopy(own_part(state))
    together = torch.tensor(copied[4])
    dist.all_reduce(together)
    assert together < 2.5 * LAYER_BYTES, copied  # The head, its momentum, and the generators.

    for step in (4, 5, 6, 7):
        fresh = new_state(kind)
        with milepost.start(f"{kind}-{step}", state=fresh, fork=f"{kind}@{step}"):
            assert own_part(fresh) == expected[step], step

    if rank == 0:  # Each rank can bring back only its own shards.
        shutil.rmtree(f"runs/{kind}-6/checkpoints/tensors")
    dist.barrier()
    fresh = new_state(kind)
    with milepost.start(f"{kind}-6", state=fresh, fork=f"{kind}@6"):
        assert own_part(fresh) == expected[6]
dist.destroy_process_group()
