"""Ranks that save and wait within step 2, and are killed soon after: `late`, `waited` or `again`."""

import os
import sys

import torch.distributed as dist

import milepost
from milepost.core.run.recording import pooling
from tests.support.own_loop import die, die_at_call

[moment] = sys.argv[1:]
pooling.FLUSH_SECONDS = float("inf")  # As if every step were quick, so that the clock never sends the points.
with milepost.start("a", keep_last=1, keep_first=False) as run:
    for step in run.steps(3):
        if step == 2:
            run.save()
            run.wait()
            if moment == "again" and os.environ["RANK"] == "0":
                die_at_call("rename", "attempt-0001.h5.tmp")
            if moment == "again":
                run.save()
                run.wait()
        if step == 3 and not run.resumed:
            if moment == "waited":
                run.log({"waited": step})
                run.wait()
            dist.barrier()
            die()
        run.log({"late": step})
