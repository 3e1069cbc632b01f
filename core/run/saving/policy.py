"""When to save: by the step count, by the clock, or else automatically."""

import math
from collections.abc import Callable

AUTOSAVE_SECONDS = 600
AUTOSAVE_COST = 0.01  # The share of the time that training may lose to autosaves.
# The share that it loses while a checkpoint is written behind it (docs/reference/performance.md).
_LOST_WHILE_WRITING = 0.2


class SavePolicy:
    def __init__(self, every: int | None, minutes: float | None, clock: Callable[[], float]) -> None:
        self.every = every
        self.minutes = minutes
        self.clock = clock
        # A launch that says nothing about saving must not lose everything to a kill.
        self.is_automatic = every is None and minutes is None
        self.due_at = clock() + self.seconds_between()

    def asks_at(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def next_step(self, step: int, last: int) -> int:
        """The first step after this one that is saved, whatever the clock says."""
        if self.every is None:
            return last
        return min(last, step - step % self.every + self.every)

    def is_overdue(self, is_writing: bool) -> bool:
        if self.is_automatic and is_writing:
            return False  # Waiting for a slow disk would cost more than an autosave may.
        return self.clock() >= self.due_at

    def note_save(self, started: float, stall: float, write: float = 0) -> None:
        self.due_at = started + self.seconds_between(stall, write)

    def seconds_between(self, stall: float = 0, write: float = 0) -> float:
        """The last save held training up for `stall` seconds, and was then written in `write` seconds."""
        if self.is_automatic:
            return max(AUTOSAVE_SECONDS, (stall + _LOST_WHILE_WRITING * write) / AUTOSAVE_COST)
        if self.minutes is None:
            return math.inf
        return 60 * self.minutes
