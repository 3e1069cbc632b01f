"""Timing a trainer, which owns its loop, in turns with a bare loop, so that drift meets both alike."""

from collections.abc import Callable
from time import perf_counter


class Turns:
    """The trainer calls `start`, and then `switch` every few steps. The bare loop then does the same steps."""

    def __init__(self, bare_step: Callable[[int], object]) -> None:
        self.trainer = self.bare = 0.0  # Seconds.
        self.steps = 0
        self._bare_step, self._done = bare_step, 0

    def start(self) -> None:
        """Count from now, and forget any time so far."""
        self.trainer, self.bare, self.steps = 0.0, 0.0, 0
        self._since = perf_counter()

    def switch(self, steps_done: int) -> None:
        paused = perf_counter()
        for step in range(self._done + 1, steps_done + 1):
            self._bare_step(step)
        resumed = perf_counter()
        self.trainer += paused - self._since
        self.bare += resumed - paused
        self.steps += steps_done - self._done
        self._done, self._since = steps_done, resumed

    @property
    def overhead(self) -> float:
        """Seconds a step."""
        return (self.trainer - self.bare) / self.steps
