"""A loop that logs texts everywhere, each saying where and in which launch: `LAUNCH [STEP SIGNAL]`."""

import os
import signal
import sys

import torch
import torch.distributed as dist

import milepost

launch, *stop = sys.argv[1:]
rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    dist.init_process_group("gloo")


def say(place, name="text"):
    run.log({name: milepost.Text(f"{place} {launch}", caption=rank)})


def maybe_stop(place):
    if stop and stop[0] == place:
        if stop[1] == "SIGKILL":
            run.wait()
        os.kill(os.getpid(), signal.Signals[stop[1]])


with milepost.start("a", state={"model": torch.nn.Linear(1, 1)}, save_every=3) as run:
    say("set-up")
    for _ in run.epochs(2):
        for _ in run.batches(range(3)):
            say("step")
            if rank:
                say("step", "second rank")
            maybe_stop(str(run.step))
        say("epoch")
        maybe_stop(f"after-{run.step}")
    say("before save")
    run.save()
    say("after save")
    maybe_stop("end")
