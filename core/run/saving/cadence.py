"""When the clock asks for a save."""

import math

from milepost.core.run.opening.launch import Launch

AUTOSAVE_SECONDS = 600
AUTOSAVE_COST = 0.01  # The share of the time that training may lose to autosaves.
_LOST_WHILE_WRITING = 0.2  # The share that it loses while a checkpoint is written behind it (docs/performance.md).


def saves_automatically(launch: Launch) -> bool:
    """A launch that says nothing about saving must not lose everything to a kill."""
    return launch.save_every is None and launch.save_minutes is None


def seconds_to_next_save(launch: Launch, stall: float = 0, write: float = 0) -> float:
    """The last save held training up for `stall` seconds, and was then written in `write` seconds."""
    if saves_automatically(launch):
        return max(AUTOSAVE_SECONDS, (stall + _LOST_WHILE_WRITING * write) / AUTOSAVE_COST)
    if launch.save_minutes is None:
        return math.inf
    return 60 * launch.save_minutes
