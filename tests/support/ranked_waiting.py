"""The first rank is slow to fetch and to upload, and in the end gets the signal that is named: `SIGKILL|SIGSTOP`."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

import milepost
from milepost.core.ranks import group, pulse
from milepost.observers.outlets.mirrors import ChosenMirrors

fate = signal.Signals[sys.argv[1]]
dist.init_process_group("gloo")
dist.barrier()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.1))
dist.distributed_c10d.default_pg_timeout = timedelta(seconds=0.1)
if fate == signal.SIGSTOP:
    pulse.BEAT_SECONDS = 0.05
    pulse.SILENT_BEATS = 40
    group.current_ranks().once(lambda: time.sleep(2.5))


class SlowOutlet:
    def start(self, folder):
        self.name = folder.name

    def close(self):
        time.sleep(0.3)
        Path(f"sent-{self.name}").touch()


ChosenMirrors.outlets = lambda self: [SlowOutlet()]
with milepost.start("ends") as run:
    list(run.steps(1))
assert Path("sent-ends").exists()
with pytest.raises(SystemExit), milepost.start("stops") as run:
    for _ in run.steps(4):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
assert Path("sent-stops").exists()
print("all was sent")
group.current_ranks().highest(0)
group.current_ranks().once(lambda: os.kill(os.getpid(), fate))
