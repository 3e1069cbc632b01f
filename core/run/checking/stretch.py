"""A launch under `milepost replay`: it re-executes one stretch of steps, reports, and is killed."""

import os
import sys
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from milepost.core.ranks.group import Ranks
from milepost.core.run.checking.checker import LoopView, NoChecker
from milepost.core.run.recording.comparison import Comparison, DivergenceError
from milepost.core.run.signals import kill_own_process
from milepost.core.store.additions import AdditionWriter
from milepost.core.store.orders import Reached, ReplayOrder

_SECONDS_TO_BE_KILLED = 20


class StretchChecker(NoChecker):
    """Ends the process as the step after the stretch is about to begin, or else as the script's loop ends.

    So what an epoch's end logs still counts for its last step, and no `except` or `finally` reaches the code after
    the loop. A loop that ends before the step `loops_until` is known to be followed by another.
    Only the first rank has `additions`.
    """

    def __init__(
        self,
        order: ReplayOrder,
        loops_until: int,
        ranks: Ranks,
        comparison: Comparison,
        additions: AdditionWriter | None,
    ) -> None:
        self.next_step = order.end.step
        self._order = order
        self._loops_until = loops_until
        self._ranks = ranks
        self._comparison = comparison
        self._additions = additions
        self._loop: LoopView | None = None

    def begin(self, loop: LoopView, last: int) -> None:
        self._loop = loop

    def before_step(self, loop: LoopView) -> None:
        loop.exchange_points()
        self._end(Reached(loop.step))

    def after_loop(self, loop: LoopView) -> None:
        if loop.step >= self._loops_until:
            self.before_step(loop)

    def diverged(self, error: DivergenceError) -> NoReturn:
        self._end(Reached(self._order.start.step, divergence=str(error)))

    def close(self, patience: float | None) -> None:
        """The run is being closed before the stretch has come to its end."""
        error = sys.exception()
        step = self._order.start.step if self._loop is None else self._loop.step
        reached = Reached(step)
        if isinstance(error, Exception):
            traceback.print_exception(error)
            if not self._ranks.first:  # The first rank may be waiting for this one, and so be unable to report.
                _wait_to_be_killed(0)
            reached.failure = type(error).__name__
        elif self._loop is not None and self._loop.in_step:
            reached.failure = "an exit from the middle of the step"
        self._end(reached)

    def _end(self, reached: Reached) -> NoReturn:
        _flush_output()
        if self._additions is not None:
            self._additions.close()
            reached.matched = self._comparison.matched
            reached.last_matched = self._comparison.last_matched
            self._order.report(reached)
        _wait_to_be_killed(_SECONDS_TO_BE_KILLED)


def _flush_output() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()


def _wait_to_be_killed(seconds: float) -> NoReturn:
    """The driver kills the whole command once it sees the report, so that no launcher or shell goes on after it."""
    try:
        _flush_output()
        time.sleep(seconds)
    finally:
        kill_own_process()
        os._exit(1)
