"""A test script's faults: `GLITCHES="3 8"` are steps that fail once, and `BAD_STEPS` ones that always do."""

import os
from pathlib import Path


def strikes(step):
    """Among several ranks, only the last one is struck."""
    if int(os.environ.get("RANK", 0)) + 1 != int(os.environ.get("WORLD_SIZE", 1)):
        return False
    if str(step) in os.environ.get("BAD_STEPS", "").split():
        return True
    mark = Path(f"struck-{step}")
    if str(step) not in os.environ.get("GLITCHES", "").split() or mark.exists():
        return False
    mark.touch()
    return True
