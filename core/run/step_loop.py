"""The step loop: the step number, the random state, and all that happens between two steps."""

import sys
from collections.abc import Callable
from typing import Any, Literal

from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks, reminding
from milepost.core.rng import capture_rng, restore_rng
from milepost.core.run.loop_exit import LoopExit
from milepost.core.run.recording.pooling import PooledRecorder
from milepost.core.run.saving.checkpoints import Checkpoints
from milepost.core.run.saving.run_state import Restored
from milepost.core.run.signals import Stopped, StopSignals, is_calling_handlers


class StepLoop:
    """Whoever trains calls `begin_loop`, then `begin_step` and `end_step` around each step, and then `end_loop`.

    Saves and stop signals take effect in `end_step`. Several loops may follow each other, as one for each epoch.
    `pool` is the recorder of a run with several ranks. A replay's loops run to its `forced_last` step.
    """

    def __init__(
        self,
        name: str,
        restored: Restored | None,
        checkpoints: Checkpoints,
        signals: StopSignals,
        ranks: Ranks,
        pool: PooledRecorder | None,
        mark_inexact: Callable[[str], None],
        forced_last: int | None = None,
    ) -> None:
        self.first_step = 0 if restored is None else restored.position.step
        self.step = self.first_step  # The step in progress, or else the last one done.
        # The step that points belong to. Set-up code runs again in every attempt, and always logs at step 0.
        self.point_step = 0
        self.in_step = False
        self.left_by: LoopExit | None = None  # How the script left its loop, if it did so within a step.
        self.refusal: str | None = None  # Why nothing more may be done.

        self._name = name
        self._checkpoints = checkpoints
        self._policy = checkpoints.policy
        self._clock = checkpoints.policy.clock
        self._signals = signals
        self._ranks = ranks
        self._pool = pool
        self._mark_inexact = mark_inexact
        self._forced_last = forced_last
        self._last = 0
        self._idle_until = 0  # Before this step, only a signal or the clock leaves anything to do between steps.
        self._in_set_up = True
        self._owes_save = restored is None  # At the next boundary, whatever the policy says.
        self._handled_before_loop: BaseException | None = None
        self._restored_rng = None if restored is None else restored.rng
        self._rng_after_loop: dict[str, Any] | None = None
        self._has_doubted = False
        self._copied_at_break = False  # Such a copy is written only if the run ends with that `break`.
        self._failure_at_break: Exception | None = None

    @property
    def repeats_set_up(self) -> bool:
        """Whether this is code before the restored step, whose points and saves are in the run already."""
        return self.point_step < self.first_step

    @property
    def stop_requested(self) -> bool:
        """Never true among several ranks, which agree on stopping only between steps."""
        return self._signals.received is not None and self._ranks.size == 1

    def is_in(self, step: int) -> bool:
        return self.refusal is None and self.in_step and self.step == step

    def require_open(self) -> None:
        if self.refusal is not None:
            raise UsageError(self.refusal)

    def refuse(self, what: str) -> None:
        """Raise the refusal, except in a signal handler that was held back, and may have a job to requeue next."""
        if not is_calling_handlers():
            raise UsageError(self.refusal)
        logger.warning(f"run {self._name!r} was saved and closed before this signal handler, so {what} does nothing")

    def shut(self, refusal: str) -> None:
        self.refusal = refusal
        self._idle_until = 0  # So that a loop which goes on is refused at its next step.

    # The loop.

    def begin_loop(self, last: int) -> int:
        """Returns the step to run to."""
        self.require_open()
        if self._forced_last is not None and last != self.step:
            last = self._forced_last
        if self.in_step and last <= self.step:  # The last loop was left within a step, and this one changes nothing.
            return last
        self._signals.defer()
        self._go_on_after_leaving()
        self._handled_before_loop = sys.exception()
        self._last = last
        self._in_set_up = False
        self.point_step = max(self.point_step, min(self.step, last))
        self._checkpoints.expect(self.first_step, last)
        if self._restored_rng is not None and last >= self.step:
            restore_rng(self._restored_rng)  # Only now, so that set-up code draws the same numbers in every attempt.
            self._restored_rng = None
            self._checkpoints.state.settle()
        self._between_steps()
        if self.step < last:
            self._rng_after_loop = None
        return last

    def begin_step(self) -> int:
        self.in_step = True
        self.step += 1
        self.point_step = self.step
        return self.step

    def end_step(self) -> None:
        self.in_step = False
        if self.step >= self._idle_until or self._signals.received or self._clock() >= self._policy.due_at:
            self._between_steps()

    def end_loop(self) -> None:
        # A resume runs the code after a loop again, so what that code draws must not count twice.
        if self._rng_after_loop is None and not self.in_step:
            self._rng_after_loop = capture_rng()
        self._signals.stop_deferring()

    def abandon_loop(self) -> None:
        """In place of `end_loop`, once a stop or a failed save has been raised between two steps."""
        self._signals.stop_deferring()

    def advance_to(self, step: int) -> None:
        """For a run without a loop, whose caller counts the steps."""
        self.step = max(self.step, step)
        self.point_step = self.step

    def leave_step(self, how: LoopExit) -> None:
        """The script has left its loop within the step. This may run in a finalizer, which cannot raise."""
        self.left_by = how
        if how is not LoopExit.EXCEPTION and self._checkpoints.saved_step != self.step:
            try:
                self._copy()  # Now, since the code after the loop may well load other weights.
                self._copied_at_break = True
            except Exception as error:
                self._failure_at_break = error
        self._signals.stop_deferring()

    # Saving on request.

    def save(self) -> None:
        """Copy the state. Within a step the copy is held until the step ends, and otherwise it is written now."""
        if self.refusal is not None:
            return self.refuse("save()")
        if self.repeats_set_up:
            return
        if self.left_by is LoopExit.EXCEPTION:
            logger.warning(f"step {self.step} is not saved, since an exception cut it short")
            return
        is_handling = sys.exception() not in (None, self._handled_before_loop)
        if is_handling and self.in_step and self.left_by is not LoopExit.BREAK:
            self._owes_save = True  # The step has met an exception, and is worth saving only if it gets to its end.
            self._idle_until = 0
            return
        self._copy()
        self._owes_save = self._in_set_up  # Step 0 is saved again when set-up is over.
        if not self.in_step:
            self._write_now()

    def wait(self) -> None:
        """Return once every save so far is durable."""
        if self.refusal is not None:
            return self.refuse("wait()")
        self._write_now()
        self._checkpoints.wait()

    def ensure_saved(self) -> None:
        """Return once the current step has a durable checkpoint."""
        if self._owes_save or self._checkpoints.saved_step != self.step:
            self.save()
        self.wait()

    def wait_alone(self) -> None:
        """As `wait`, for a rank that cannot count on the others any more. They would never join a new write."""
        if self._ranks.size == 1:
            self._release()
        self._checkpoints.wait()

    def finish(self) -> bool:
        """The script is done: save the step at which it stopped, if it is whole on every rank. Returns whether."""
        self._raise_failure_at_break()
        is_in_doubt = self._is_in_doubt()
        self._owes_save &= not self.in_step  # Such a save was for the step's end, which has not come.
        self._agree("leave")
        is_cut_short, is_in_doubt_anywhere = self._ranks.highest(self.left_by is LoopExit.EXCEPTION, is_in_doubt)
        if is_cut_short:
            self.exchange_points()
            self.wait_alone()
            return False
        if is_in_doubt_anywhere:
            self._mark_doubt()
        self.in_step = False
        self._copied_at_break = False
        self.ensure_saved()
        [number] = self._ranks.highest(self._signals.ours_to_raise)
        if number:
            raise Stopped(number)
        return True

    def exchange_points(self, *, but_newest: bool = False) -> None:
        """Among several ranks, which all call this: join and record what they have logged so far."""
        if self._pool is not None:
            self._pool.exchange(self.step - but_newest)

    def _between_steps(self) -> None:
        self.require_open()
        checkpoints = self._checkpoints
        stop, overdue = self._agree("step")
        checkpoints.poll()
        if self._owes_save:
            self._copy()
        elif checkpoints.saved_step == self.step:
            self.exchange_points()  # Its checkpoint may have gone ahead of them, and no resume would log them again.
        elif self.step == self._last or self._policy.asks_at(self.step):
            self._copy()
        elif overdue:
            self._copy(autosave=self._policy.is_automatic)
        self._release()

        self._idle_until = 0
        if self._pool is None and not checkpoints.is_writing:
            self._idle_until = self._policy.next_step(self.step, self._last)

        if self.stop_requested:  # It may have come during the copy.
            stop = self._signals.received or 0
        if stop:
            self.ensure_saved()
            self._signals.received = stop  # It may have come to another rank.
            if self._ranks.size > 1 or not self._signals.gives_way():
                raise Stopped(stop)

    def _agree(self, errand: Literal["step", "write", "leave"]) -> tuple[int, bool]:
        """A stop signal's number or 0, and whether the clock asks for a save: the same on all ranks.

        Whatever a loop can do on some ranks only starts with this one call, since gloo hangs on calls that differ.
        """
        checkpoints = self._checkpoints
        received = self._signals.received or 0
        is_overdue = self._policy.is_overdue(checkpoints.is_writing)
        if self._pool is None:
            return received, is_overdue
        wants_save = checkpoints.is_holding and not self._copied_at_break
        wants_save |= self._owes_save and errand == "step"
        stop, overdue, saving, exchange, on_gpu, stepping, writing, leaving = self._ranks.highest(
            *(received, is_overdue, wants_save),
            *(self._pool.due, not self._pool.on_host),
            *(errand == "step", errand == "write", errand == "leave"),
        )
        if stepping + writing + leaving > 1:
            self.exchange_points()
            checkpoints.wait()
            raise self._gone_apart(by_writing=bool(writing))
        if saving:  # One rank's wish holds for all.
            self._copied_at_break = False
            if not checkpoints.is_holding:
                self._copy()
        if exchange or stop:
            self.exchange_points(but_newest=bool(on_gpu and not stop))
        return stop, bool(overdue)

    def _gone_apart(self, *, by_writing: bool) -> UsageError:
        where = f"at step {self.step} of run {self._name!r} some ranks"
        if by_writing:
            return UsageError(
                f"{where} called run.wait(), or run.save() outside a step, and others did not. Call it on every rank."
            )
        return UsageError(
            f"{where} left the loop, and others did not. Decide on `break` by a value that is the same on every rank."
        )

    def _copy(self, *, autosave: bool = False) -> None:
        self._idle_until = 0
        self._copied_at_break = False
        self._checkpoints.copy(self.step, self.rng_to_store(), autosave=autosave)
        self._owes_save = False

    def rng_to_store(self) -> dict[str, Any] | None:
        """The generators as the next step must find them after a resume. Set-up code seeds them for the first."""
        if self._restored_rng is not None:
            return self._restored_rng
        if self._rng_after_loop is not None:
            return self._rng_after_loop
        return None if self._in_set_up else capture_rng()

    def _write_now(self) -> None:
        if self._pool is not None:
            with reminding("waiting for the other ranks. Each must call run.wait(), and run.save() outside a step"):
                self._agree("write")
            self.exchange_points()
        self._release()

    def _release(self) -> None:
        """Let the held copy be written, now that its step has no more points to log."""
        if self._checkpoints.is_holding and not self._copied_at_break:
            self.exchange_points()
            self._checkpoints.release()

    def _go_on_after_leaving(self) -> None:
        """A new loop ends the step in which the last one was left."""
        self._raise_failure_at_break()
        if self.left_by is LoopExit.EXCEPTION:
            self._mark_inexact(f"an exception cut step {self.step} short, and training went on")
        elif self._is_in_doubt():
            self._mark_doubt()
        if self._copied_at_break:
            self._checkpoints.drop_copy()  # A resume from it would miss the code between the two loops.
            self._copied_at_break = False
        self.left_by = None
        self.in_step = False

    def _is_in_doubt(self) -> bool:
        """Whether the loop was left within a step, and neither a plain `break` nor a `save` says that it is whole."""
        is_vouched_for = self._checkpoints.saved_step == self.step and not self._copied_at_break
        return self.in_step and self.left_by is not LoopExit.BREAK and not is_vouched_for

    def _mark_doubt(self) -> None:
        if not self._has_doubted:  # Or each epoch would add its own.
            self._has_doubted = True
            self._mark_inexact(
                f"step {self.step} may not be whole: its loop was left in an `except` block, or its iterator was kept "
                "in a variable. End such a loop with a plain `break`, and write its iterator after `in`"
            )

    def _raise_failure_at_break(self) -> None:
        failure = self._failure_at_break
        self._failure_at_break = None
        if failure is not None:
            raise failure
