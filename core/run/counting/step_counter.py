"""Which step a call of `log` belongs to, for as long as the script has begun no loop."""

import sys
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.compiler import is_dynamo_compiling

from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.run.attempt import Attempt
from milepost.core.run.counting.history import History, copy_attempt
from milepost.core.run.exits import HiddenExit
from milepost.core.run.launch import Launch
from milepost.core.run.recording.values import checked_step, kept_values, uncompiled
from milepost.core.run.signals import Stopped
from milepost.core.store.orders import CheckOrder, current_order

MAX_SET_UP_STEPS = 1000
AFRESH = -1  # As the step after which a launch goes on.


class StepCounter:
    """Steps count from 0, and a call begins the next one if it has a name that the current step has already.
    So set-up code that logs a few names before a loop stays at step 0. A call may also give its step.

    Journals only grow, and their steps never go back. So where a launch has to go back after it has logged, its
    attempt gives way to a new one, which `open_attempt` makes. With `may_start_over`, that may hide a finished run.
    """

    def __init__(
        self, attempt: Attempt, open_attempt: Callable[[Launch], Attempt], *, may_start_over: bool = False
    ) -> None:
        self.attempt = attempt
        self.has_gone_back = False
        self._open_attempt = open_attempt
        self._may_start_over = may_start_over
        self._lock = threading.RLock()  # A signal handler may log too.
        self._in_step: set[str] = set()  # The names of the current step,
        self._logged: set[str] = set()  # those of this launch,
        self._placed: set[str] = set()  # and those that it has given a step.
        self._has_logged = False  # Whether any call has reached the attempt.
        self._has_loop = False
        # Until it is clear where a relaunch goes on: what it may go back into, and the calls that wait for that.
        self._history: History | None = None
        self._held: list[tuple[dict[str, Any], int]] = []
        end = attempt.counted_to
        if end is not None:
            self._history = History(attempt.launch.root / attempt.name, end)
            attempt.counted.go_on_from(end.step)
        self._counts = not attempt.loop.bookmark.is_before_place  # A run that was saved in a loop has one.
        order = current_order()
        is_checked = isinstance(order, CheckOrder) and order.root == attempt.launch.root
        self._cannot_be_checked = is_checked and not attempt.counted.saves_at_log

    @property
    def may_go_back(self) -> bool:
        return self._history is not None

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        if is_dynamo_compiling():
            return uncompiled(self.log, values, step)
        if not (self._counts and self.attempt.is_open):  # Before the lock, which a forked child may find held.
            self.attempt.log(values, step)
            self._has_logged = True
            return
        # First, so that a call which is refused moves nothing.
        values = kept_values(values, self._logged)
        if step is not None:
            step = checked_step(step)
        with self._lock:
            if not self._counts:  # Another thread has begun a loop meanwhile.
                return self.attempt.log(values, step)
            if self._history is not None and not self._settle_relaunch(self._history, values, step):
                return
            self._record(values, step)
            self.attempt.counted.after_log()

    def _record(self, values: dict[str, Any], step: int | None) -> None:
        attempt = self.attempt
        current = attempt.loop.step
        if step is None:
            if not self._in_step.isdisjoint(values):
                self._move_to(current + 1)
        else:
            if not self._placed:
                attempt.counted.mark(loopless=True)
            self._placed.update(values)
            if step > current:
                self._move_to(step)
        if step is None or step >= current:
            self._in_step.update(values)
        self._logged.update(values)
        self._has_logged = True
        attempt.log(values, step)

    def _move_to(self, step: int) -> None:
        if self._cannot_be_checked and step > MAX_SET_UP_STEPS:  # Or the whole training would run, and show nothing.
            raise UsageError("without a loop over run.steps, `milepost check` needs a `state` and a single process")
        self.attempt.counted.move_to(step)
        self._in_step.clear()

    # A relaunch.

    def _settle_relaunch(self, history: History, values: dict[str, Any], step: int | None) -> bool:
        """Go back if this call shows that the script has. Returns whether the call is to be recorded now.

        Set-up code may log anything at any step, so only a curve that is logged again says where the script is.
        """
        again = self._logged.intersection(values)
        self._logged.update(values)
        # Media that give no earlier step tell nothing: a hook of `wandb.watch` logs them wherever the script is.
        is_again = any(not isinstance(values[name], list) for name in again)
        if step is None:
            if not self.attempt.counted.has_moved and history.first_repeated(values, history.end.step) is not None:
                self._in_step.update(values)
        elif step <= history.end.step:
            if step and self._go_back_into(history, values, step):
                is_again = True
            elif step == 0 or not again:
                self._held.append((values, step))
                return False
            else:
                is_again = True
        if is_again:
            self._record_held()
        return True

    def _go_back_into(self, history: History, values: dict[str, Any], at: int) -> bool:
        """Returns whether logging these curves at the earlier step `at` shows where the script stands."""
        step = history.first_repeated(values, at)
        if step is None:
            return False
        step = max(step, 1)
        name = self.attempt.name
        end = history.end.step
        has_state = self.attempt.counted.has_state and self.attempt.resumed
        starts_over = not history.has_steps_before(values, at)
        if starts_over and history.has_completed and not (self._may_start_over or has_state):
            self._held.clear()
            raise UsageError(
                f"run {name!r} has been completed, and this launch would hide its points by logging its steps again. "
                f"Choose another name, or go on from run.step + 1, or remove the run: milepost rm {name}"
            )
        if history.has_completed and history.is_evaluation(values):  # Scoring a checkpoint anew hides no training.
            return False
        if has_state:
            advice = "Go on from run.step + 1 if run.resumed, or go back to a checkpoint with `rewind`"
            if step < end:
                raise UsageError(
                    f"the state of run {name!r} is that after step {end}, so step {step} is over. {advice}"
                )
            logger.warning(f"the state of run {name!r} is that after step {end}, which is logged again. {advice}")
            return True
        after = step - 1
        if starts_over and any(at == 0 for _, at in self._held):
            after = AFRESH
        if self._has_logged or not self.attempt.rebase(after):
            if self.attempt.ranks.size > 1:  # A new attempt would take all ranks.
                logger.warning(f"run {name!r} has logged at step {end} already, so it cannot go back to {step}")
                return True
            self._give_way(after, placed=())
        logger.warning(
            f"run {name!r} logs step {step} again, so steps {after + 1} to {end} of the launch before are now an "
            "abandoned tail, which `run.tails` reads"
        )
        self.has_gone_back = True
        self._in_step.clear()
        if after == AFRESH:
            self._history = None
        return True

    def _record_held(self) -> None:
        history = self._history
        held = self._held
        self._history = None
        self._held = []
        for values, step in held:
            if step == 0 and history is not None:  # As before a loop, set-up counts once.
                known = [name for name in values if history.has_set_up(name)]
                if known:
                    logger.info(f"run {self.attempt.name!r} keeps the {known[0]!r} that it has at step 0")
                values = {name: value for name, value in values.items() if name not in known}
            self._record(values, step)

    def _give_way(self, after: int, placed: Collection[str]) -> None:
        """What this launch has logged comes along. The curves in `placed` stay where they are drawn."""
        old = self.attempt
        self.attempt = self._open_attempt(old.give_way(after))
        self.attempt.result = old.result
        self.attempt.counted.take_over(old.counted)
        if after != AFRESH:
            self.attempt.counted.go_on_from(after)
        if old.files is not None and old.files.exist and self.attempt.files is not None:
            copy_attempt(old.files.number, self.attempt.files, max(after, 0), placed)

    # The other calls of a script.

    def begin_loop(self) -> None:
        """All that was logged so far turns out to be set-up. Every rank calls this."""
        self.attempt.loop.require_open()
        with self._lock:
            self._has_loop = True
            if not self._counts:
                return
            self._counts = False
            old = self.attempt
            has_moved = old.counted.agree("leave")
            is_unrestored = old.counted_to is not None and not old.counted.has_state
            if has_moved or is_unrestored:
                self._start_over()
            self.attempt.counted.end_counting()
            for values, step in self._held:
                self.attempt.log(values, step)
            self._held.clear()

    def _start_over(self) -> None:
        old = self.attempt
        if old.counted_to is not None and old.counted_to.step:
            logger.warning(
                f"a loop counts from step 1, so the {old.counted_to.step + 1} steps that run {old.name!r} had logged "
                "without one are now an abandoned tail, which `run.tails` reads"
            )
        if old.ranks.size == 1 and not self._has_logged and old.rebase(AFRESH):
            return
        self._give_way(AFRESH, self._placed)
        if old.loop.first_step:
            self.attempt.mark_inexact(f"its loop began at step 1, with the state of step {old.loop.first_step}")

    def save(self) -> None:
        if not (self._counts and self.attempt.is_open):
            return self.attempt.loop.save()
        with self._lock:
            self.attempt.counted.save()

    def wait(self) -> None:
        if self._counts and self.attempt.is_open:
            with self._lock:
                if any(step for _, step in self._held):
                    self._record_held()
                self.attempt.counted.agree("write")
        self.attempt.wait()

    def close(self, error: BaseException | None) -> None:
        attempt = self.attempt
        if not attempt.is_open:
            return
        if self._has_logged and not self._has_loop and attempt.loop.repeats_set_up and error is None:
            logger.warning(
                f"run {attempt.name!r} was trained in a loop, so what this launch has logged counts as set-up, and is "
                "not stored again. To add points at its last step, log them after the loop"
            )
        try:
            if self._counts:
                self._end_counting(error)
        except BaseException as failure:
            attempt.close(error or failure)
            raise
        attempt.close(error)

    def _end_counting(self, error: BaseException | None) -> None:
        with self._lock:
            self._counts = False
            self._record_held()
            if error is None:
                self.attempt.counted.finish()

    def close_at_exit(self, known: BaseException | None) -> None:
        """Without a `with` block, the save in flight and the last points would end with their threads."""
        self.close(self.ending_at_exit(known))

    def ending_at_exit(self, known: BaseException | None) -> BaseException:
        """What ends the process. Python keeps no `SystemExit`, so that counts as clean unless it is `known`."""
        is_prompt = hasattr(sys, "ps1")  # A prompt outlives its errors.
        if hasattr(sys, "last_value") and not is_prompt:
            return sys.last_value or SystemExit()
        if self.attempt.stop_signal is not None:
            return Stopped(self.attempt.stop_signal)
        if isinstance(known, HiddenExit):
            logger.warning(
                f"Python hides this script's exit code from run {self.attempt.name!r}, which takes it for 0. "
                "Open the run in a `with` block, so that any other code marks it as failed"
            )
        return known or SystemExit()
