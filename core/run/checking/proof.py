"""A launch under `milepost check`: it runs some steps in a scratch root, and is killed."""

import math
import time

from milepost.core.ranks.group import Ranks
from milepost.core.run.checking.checker import LoopView, Verifier
from milepost.core.run.recording.recorder import Recorder
from milepost.core.run.signals import kill_own_process
from milepost.core.store.orders import CheckOrder, Outcome

EPOCH_SECONDS = 5  # For so long it goes on, if that may take it across the end of an epoch.


class ProofChecker:
    """The first launch saves halfway, and once more in its second epoch. The others run to where that one ended."""

    next_step = 0.0

    def __init__(self, order: CheckOrder, verifier: Verifier, ranks: Ranks, run: str, base: int) -> None:
        self._order = order
        self._verifier = verifier
        self._ranks = ranks
        self._run = run
        self._base = base
        self._half = max(order.steps // 2, 1)
        self._save_from = math.inf
        self._last = base + order.steps
        self._epochs_ended = 0
        self._began = 0.0
        self._step = base

    def begin(self, loop: LoopView, last: int) -> None:
        self._began = time.monotonic()
        self._save_from = self._base + min(self._half, max((last - self._base) // 2, 1))
        self._verifier.begin(loop, last)

    def before_step(self, loop: LoopView) -> None:
        return None

    def after_step(self, loop: LoopView, *, is_whole: bool) -> bool:
        self._step = loop.step
        self._verifier.after_step(loop, is_whole=is_whole)
        if self._order.number > 1:
            if loop.step >= self._verifier.tail_end:
                self._end(loop)
            return False
        if not is_whole:
            return False
        if loop.step >= self._save_from:
            self._save_from = math.inf
            self._last = max(self._last, loop.step + self._half)
            return True
        may_go_on = loop.in_epochs and self._epochs_ended < 2 and time.monotonic() - self._began < EPOCH_SECONDS
        is_done = loop.step >= self._last and self._save_from == math.inf and not may_go_on
        if self._ranks.highest(is_done)[0]:
            self._end(loop)
        return False

    def after_epoch(self) -> None:
        self._epochs_ended += 1
        if self._epochs_ended == 1:
            self._save_from = min(self._save_from, self._step + 2)
        elif self._epochs_ended == 2:
            self._last = max(self._last, self._step + 2)

    def after_loop(self, loop: LoopView) -> None:
        if loop.step > self._base:
            self._end(loop, loop_ended=True)

    def after_save(self, step: int) -> None:
        return None

    def look_ahead(self) -> Recorder | None:
        return None

    def suspect(self, cause: str) -> None:
        self._verifier.suspect(cause)

    def compare_now(self, loop: LoopView) -> str:
        return self._verifier.compare_now(loop)

    def wait(self) -> None:
        self._verifier.wait()

    def close(self, patience: float | None) -> None:
        self._verifier.close(patience)

    def _end(self, loop: LoopView, *, loop_ended: bool = False) -> None:
        loop.wait()
        self._verifier.close(None)
        outcome = Outcome(self._run, self._base, loop.step, self._epochs_ended, loop_ended)
        self._ranks.once(lambda: self._order.report(outcome))
        kill_own_process()
