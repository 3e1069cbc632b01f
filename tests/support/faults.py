"""A test script's faults: `GLITCHES="3 8"` are steps that fail once, and `BAD_STEPS` ones that always do."""

import os
import sys
import zlib
from pathlib import Path

import milepost


def strikes(step):
    """Among several ranks, only the last one is struck."""
    if int(os.environ.get("RANK", 0)) + 1 != int(os.environ.get("WORLD_SIZE", 1)):
        return False
    if str(step) in os.environ.get("BAD_STEPS", "").split():
        return True
    mark = Path(f"struck-{step}-{zlib.crc32(repr(sys.argv).encode())}")
    if str(step) not in os.environ.get("GLITCHES", "").split() or mark.exists():
        return False
    mark.touch()
    return True


class Glitch(milepost.Callback):
    def on_training_step_begin(self, model, iteration=0):
        if strikes(iteration):
            for parameter in model.net.parameters():
                parameter.data.fill_(float("nan"))
