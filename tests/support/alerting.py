"""A short run that raises alerts. Its argument says how it ends, and among several ranks which of them does that."""

import logging
import math
import os
import signal
import sys

import torch

import milepost

ending, culprit = sys.argv[1], int(sys.argv[2])
rank = int(os.environ.get("RANK", 0))
logging.basicConfig(level=logging.DEBUG)
with milepost.start("a", state={"model": torch.nn.Linear(1, 1)}, save_every=2) as run:
    for step in run.steps(6):
        run.log({"loss": math.nan if step >= 3 else 1.0})
        if step == 3:
            run.wait()
            run.alert(f"rank {rank} is <slow>", title="Speed")
            if rank == 1:
                run.alert("only here")
            if (ending, culprit) == ("kill", rank):
                os.killpg(0, signal.SIGKILL)
        if step == 5 and ending == "fail" and culprit in (rank, -1):
            raise ConnectionError(os.environ["MILEPOST_ALERT_URL"].split()[-1])
