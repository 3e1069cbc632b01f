"""Pausing a sweep's trial once it has the score of its next rung."""

from collections.abc import Container
from pathlib import Path

from milepost.core.errors import UsageError
from milepost.core.run.saving.run_state import RunState
from milepost.core.run.signals import StopSignals
from milepost.core.run.stepping.step_loop import StepLoop
from milepost.core.store.orders import SweepOrder
from milepost.core.store.sweeps import SweepFolder, TrialNote, rung_step


class Pauser:
    """It stops the trial as a signal would, so the script's length, and with it every schedule, stays as it is.

    One rank's wish to stop holds for all, so it does not matter which of them log the metric.
    """

    def __init__(self, order: SweepOrder, loop: StepLoop, signals: StopSignals, state: RunState) -> None:
        self._order = order
        self._loop = loop
        self._signals = signals
        signals.unpause()  # If the guard has gone back, the score that it paused for no longer counts.
        self._folder = SweepFolder(Path(order.root), order.sweep)
        if order.share is not None and not state.objects:
            refusal = "--halving pauses trials at a checkpoint, so the script must give its run a `state`"
            self._folder.write_note(order.trial, TrialNote(refusal=refusal))
            raise UsageError(refusal)
        self._length = order.length
        if self._length is None:
            self._length = self._folder.note(order.trial).length

    def on_log(self, step: int, names: Container[str]) -> None:
        order = self._order
        if order.metric not in names or step <= order.first:
            return
        if self._length is None:
            self._length = self._loop.expected_last
            # Stored at once: a resume may begin in a later loop, which would say something else.
            self._folder.write_note(order.trial, TrialNote(self._length))
        if order.share is not None and rung_step(order.first, self._length, order.share) <= step < self._length:
            self._signals.pause()
