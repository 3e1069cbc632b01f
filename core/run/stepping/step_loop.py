"""The step loop: the step number, and all that happens between two steps."""

import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.checking.checker import Checker
from milepost.core.run.guard import GoingBack, cannot_go_back
from milepost.core.run.guarding.decisions import Decisions
from milepost.core.run.guarding.sentry import Moment, Sentry
from milepost.core.run.recording.pooling import PooledRecorder
from milepost.core.run.recording.recorder import Recorder
from milepost.core.run.recording.values import Scalar
from milepost.core.run.saving.checkpoints import Checkpoints
from milepost.core.run.saving.run_state import Restored
from milepost.core.run.signals import Stopped, StopSignals, is_calling_handlers
from milepost.core.run.stepping.bookmark import Bookmark
from milepost.core.run.stepping.loop_exit import LoopExit
from milepost.core.run.stepping.saver import Agreed, Saver
from milepost.core.run.stepping.updates import Updates
from milepost.core.store.lineage import OPEN_END

# A save waits for the update of accumulated gradients, but not for ever. It can hold them too, at a cost in size.
MAX_STEPS_TO_UPDATE = 256
MAX_SECONDS_TO_UPDATE = 10  # After a stop signal.
# After a stop signal's save, a step that takes no longer than this on average is run ahead, for at most so long.
SHORT_STEP_SECONDS = 2
LOOK_AHEAD_SECONDS = 5
CUT_SHORT = "an exception cut step"  # How the inexact reason begins, if training went on after such a step.
NOWHERE = -1  # A `point_step` before any attempt's first step, so that points are left out.


class StepLoop:
    """Whoever trains calls `begin_loop`, then `begin_step` and `end_step` around each step, and then `end_loop`.

    Saves and stop signals take effect in `end_step`. Several loops may follow each other, as one for each epoch
    of an `EpochLoop`. When the script is done, `finish` saves its last step.
    `pool` is the recorder of a run with several ranks. A replay's loops run to its `forced_last` step.
    `divert` sends all further points to another recorder. See `Parts` for `is_changed`.
    """

    def __init__(
        self,
        name: str,
        restored: Restored | None,
        checkpoints: Checkpoints,
        checker: Checker,
        updates: Updates,
        signals: StopSignals,
        ranks: Ranks,
        pool: PooledRecorder | None,
        mark_inexact: Callable[[str], None],
        divert: Callable[[Recorder], None],
        decisions: Decisions,
        sentry: Sentry | None,
        forced_last: int | None = None,
        *,
        is_changed: bool = False,
    ) -> None:
        self.first_step = 0 if restored is None else restored.position.step
        self.step = self.first_step  # The step in progress, or else the last one done.
        # The step that points belong to. Set-up code runs again in every attempt, and always logs at step 0.
        self.point_step = 0
        self.expected_last = 0  # Where training is to end, as far as the newest loop can tell.
        self.in_step = False
        self.left_by: LoopExit | None = None  # How the script left its loop, if it did so within a step.
        self.refusal: str | None = None  # Why nothing more may be done.
        self.bookmark = Bookmark(
            restored, checkpoints.state, mark_inexact, is_guarded=sentry is not None, is_changed=is_changed
        )
        self.may_look_ahead = True  # Whether the next step would be just as the first one of a resume from here.
        # The step that a stop signal has saved. Later ones run only to give the resume something to compare with.
        self.stopped_at: int | None = None
        self.ends_together = False  # Whether the ranks have agreed to end, and need nothing more of each other.
        # The last batch is no place to resume from: the code after its loop may use that loop's variables.
        self.has_next: bool | None = True  # Whether another batch follows this step. None until a stream has told.
        self.saver = Saver(name, checkpoints, self.bookmark, checker, updates, ranks, pool, self._of_guard, self.wake)
        self.checker = checker
        self.decisions = decisions
        self.sentry = sentry
        self.halted: BaseException | None = None  # What the guard has raised. The state is bad, and is never saved.
        self.is_adrift = False  # Whether the guard has gone back, and the script has yet to end the epoch it was in.
        self.is_save_put_off = False  # Whether `save` has been called between two epochs.
        self.mark_inexact = mark_inexact

        self._name = name
        self._checkpoints = checkpoints
        self._policy = checkpoints.policy
        self._clock = checkpoints.policy.clock
        self._updates = updates
        self._signals = signals
        self._ranks = ranks
        self._divert = divert
        self._forced_last = forced_last
        self._last = 0
        self._began: float | None = None
        self._idle_until: float = 0  # Before this step, only a signal or the clock leaves anything to do between steps.
        self._handled_before_loop: BaseException | None = None
        self._has_doubted = False
        self._held_back: Agreed | None = None  # With a copy that is written only if a stream goes on.

    @property
    def repeats_set_up(self) -> bool:
        """Whether this is code before the restored step, whose points and saves are in the run already."""
        return self.point_step < self.first_step

    @property
    def leaves_no_trace(self) -> bool:
        """Whether the code that is running is no part of the run."""
        return self.stopped_at is not None or self.is_adrift

    @property
    def has_signal(self) -> bool:
        """Whether this process has received a stop signal. The other ranks may not have."""
        return self._signals.received is not None

    @property
    def stop_requested(self) -> bool:
        """Never true among several ranks, which agree on stopping only between steps."""
        return self.has_signal and self._ranks.size == 1

    @property
    def in_epochs(self) -> bool:
        return self.bookmark.in_epochs

    def wake(self) -> None:
        """Have the end of this step look at everything."""
        self._idle_until = 0

    def is_in(self, step: int) -> bool:
        return self.refusal is None and self.in_step and self.step == step

    def require_open(self) -> None:
        if self.refusal is not None:
            raise UsageError(self.refusal)
        if self.halted is not None:
            raise self.halted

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
        self.bookmark.begin_inner()
        if self.bookmark.is_passed_over:
            return self.step
        self.enter(last, last)
        return last

    def begin_open_loop(self, expected: int) -> None:
        """As `begin_loop`, for one that ends with its batches. So many steps are `expected` of it and later epochs."""
        self.require_open()
        last = OPEN_END if expected else self.step
        self.enter(last, self.step + expected)

    def begin_step(self) -> int:
        if self.step >= self.checker.next_step:
            self.checker.before_step(self)
        self.in_step = True
        self.step += 1
        self.point_step = self.step
        if self.step in self.decisions.steps:
            self.decisions.begin_step(self.step)
            self.wake()
        return self.step

    def passes_over_batch(self, source: Any = None) -> bool:
        """Whether the batch that has just been read is to be left out, since the next step is to have other data."""
        if not self.decisions.passes_over(self.step + 1, source):
            return False
        self.has_next = None
        return True

    def end_with_step(self) -> None:
        """The step in progress is this loop's last."""
        self._last = self.step
        self.wake()

    def end_step(self) -> None:
        self.in_step = False
        if self.step >= self._idle_until or self._signals.received or self._clock() >= self._policy.due_at:
            self._between_steps(ends_step=True)

    def end_loop(self) -> None:
        self.stop_looking_ahead()
        if not self.in_step:
            self.bookmark.end_loop()
        if not self.in_epochs:  # Or stop signals wait for the next loop, so that the code up to there counts whole.
            if not self.in_step:
                self.checker.after_loop(self)
            self._signals.stop_deferring()

    def learn_of_next(self, *, has_next: bool) -> None:
        """A loop over batches has asked for one more. What the last step's end has held back can now be decided."""
        held = self._held_back
        self._held_back = None
        self.has_next = True
        if held is not None and has_next:
            self._conclude_step(held)
        elif held is not None:
            self.saver.put_off(self.step)

    def abandon_loop(self) -> None:
        """In place of `end_loop`, once a stop or a failed save has been raised between two steps."""
        self._signals.stop_deferring()

    def leave_step(self, how: LoopExit) -> None:
        """The script has left its loop within the step. This may run in a finalizer, which cannot raise."""
        self.decisions.end_step()
        if self.in_epochs and how is LoopExit.BREAK:
            self.in_step = False
            self.saver.put_off(self.step)  # A resume from that copy would go on with this loop.
            self.bookmark.end_loop()
            self.bookmark.lead_in(self.step)
        elif self.in_epochs:
            self.left_by = how
        else:
            self.leave(how, is_saved=self.saver.has(self.step))

    def enter(self, last: int, expected_last: int) -> None:
        """The head of a loop. One that has no steps to do is still a place for a save and a stop."""
        goes_on = self.step < last
        self.stop_looking_ahead()
        self.has_next = True
        self.is_save_put_off = False
        self._signals.defer()
        self._go_on_after_leaving()
        self._handled_before_loop = sys.exception()
        self._last = last
        self.expected_last = expected_last
        self._checkpoints.expect(self.first_step, expected_last)
        if last >= self.step or self.bookmark.address > self.bookmark.saved_address or self.in_epochs:
            self.arrive(goes_on=goes_on)
        self.point_step = max(self.point_step, min(self.step, last))
        if goes_on and self._began is None:
            self._began = time.monotonic()
            self._updates.last_step = self.step
            self.checker.begin(self, expected_last)
        self._between_steps(ends_step=False)
        if goes_on:
            self.bookmark.begin_steps()

    def arrive(self, *, goes_on: bool) -> None:
        """The script is at or past the checkpoint's place, so its set-up is over."""
        if self.bookmark.awaits_save:
            self.exchange_points()  # What becomes of them depends on their being before the place.
        self.bookmark.arrive(goes_on=goes_on)
        self.point_step = self.step
        if goes_on:
            self.check_for_missed_save()
            self.saver.is_owed |= self.bookmark.reach_head(self.step)

    def check_for_missed_save(self) -> None:
        if self.bookmark.has_missed_save:
            self.mark_inexact(
                f"step {self.step} was saved outside a step, by a `run.save()` that has not been reached again. "
                "So the code around that call may not have taken effect exactly once"
            )

    def leave(self, how: LoopExit, *, is_saved: bool) -> None:
        """The script has left its outermost loop before the end."""
        self.left_by = how
        if self.stopped_at is not None or self.halted is not None:
            return
        if how is not LoopExit.EXCEPTION:
            self.checker.after_loop(self)
            self.saver.copy_at_break(self.step, is_saved=is_saved)
        self._signals.stop_deferring()

    # Looking ahead.

    def stop_looking_ahead(self) -> None:
        """If steps have run ahead of a stop signal's save, take back their number and raise the stop."""
        if self.stopped_at is not None:
            self._signals.cancel_deadline()
            self.step = self.stopped_at
            self.in_step = False
            raise Stopped(self._signals.received or 0) from None

    def _look_ahead(self) -> bool:
        """A stop leaves no tail, so make one if that is quick. Returns whether the loop is to go on for that."""
        steps_done = self.step - self.first_step
        is_quick = self._began is not None and time.monotonic() - self._began < SHORT_STEP_SECONDS * steps_done
        can = is_quick and self.may_look_ahead and self.step < self._last and self._signals.can_set_deadline
        if self._ranks.highest(not can)[0]:
            return False
        recorder = self.checker.look_ahead()
        if recorder is None:
            return False
        self.stopped_at = self.step
        self._divert(recorder)
        self._signals.set_deadline(LOOK_AHEAD_SECONDS)
        return True

    # What the guard needs.

    def watch(self, value: Scalar) -> None:
        """A value of the guarded curve. One from before or after the loops has no step to go back for."""
        assert self.sentry is not None
        is_in_loop = (self.in_step or self.in_epochs) and self.left_by is None and self.step > self.first_step
        if is_in_loop and self.sentry.see(self.step, value):
            self.wake()

    @property
    def floor(self) -> int:
        return self.bookmark.floor

    @property
    def steps_per_update(self) -> int:
        return min(self._updates.steps_per_update, MAX_STEPS_TO_UPDATE)

    def save_spare(self) -> None:
        if not self.saver.has(self.step):
            self.save_soon(is_spare=True)

    def compare_now(self) -> str:
        return self.checker.compare_now(self)

    def halt(self, error: BaseException) -> NoReturn:
        """Every rank calls this. What has been logged and saved so far is made durable, and nothing else will be."""
        self._checkpoints.drop_copy()
        self.exchange_points()
        self.saver.wait()
        self.halted = error
        self.ends_together = True
        if isinstance(error, GoingBack):
            self.point_step = NOWHERE
        raise error

    def refuse_drift(self) -> None:
        if self.is_adrift:
            raise cannot_go_back("the script has left its loop over epochs")

    def _of_guard(self) -> dict[str, Any]:
        parts = {"passed over": self.decisions.to_store(), "watch": self.sentry and self.sentry.to_store()}
        return {name: part for name, part in parts.items() if part}

    # Saving on request.

    def save(self) -> None:
        """Copy the state. Within a step the copy is held until the step ends, and otherwise it is written now."""
        if self.refusal is not None:
            return self.refuse("save()")
        if self.repeats_set_up or self.stopped_at is not None or self.halted is not None:
            return
        if self.left_by is LoopExit.EXCEPTION:
            logger.warning(f"step {self.step} is not saved, since an exception cut it short")
            return
        if self.in_epochs and (not self.in_step or self.left_by is not None):
            self.is_save_put_off = not self.bookmark.is_before_place
            self.saver.is_owed |= self.is_save_put_off
            return
        if not self.in_step and self._is_repeated_save():
            return
        self.wake()
        is_handling = sys.exception() not in (None, self._handled_before_loop)
        if is_handling and self.in_step and self.left_by is not LoopExit.BREAK:
            self.saver.is_owed = True  # The step has met an exception, and must get to its end to be saved.
            return
        if self.in_step:
            self.saver.copy(self.step)
        else:
            self.saver.write_now(self.step, anew=True)
        self.saver.is_owed = self.bookmark.in_set_up  # Step 0 is saved again when set-up is over.

    def save_soon(self, *, is_spare: bool = False) -> None:
        """Save at the next place that a loop reaches, for a caller who cannot tell how much of the step is done.

        Retention takes a spare one for an autosave.
        """
        if not self.bookmark.is_before_place:
            self.saver.is_spare = is_spare and (self.saver.is_spare or not self.saver.is_owed)
            self.saver.is_owed = True
            self.wake()

    def _is_repeated_save(self) -> bool:
        if self.bookmark.awaits_save:
            self.exchange_points()  # What becomes of them depends on their being before the place.
        return self.bookmark.count_save()

    def save_again(self) -> None:
        """Between two loops, for a caller whose state tells a resume what has been done there."""
        self.saver.write_now(self.step, anew=True)

    def wait(self, *, anew: bool = False) -> None:
        """Return once every save so far is durable. With `anew`, the current step is saved first."""
        if self.refusal is not None:
            return self.refuse("wait()")
        is_put_off = self.is_save_put_off and self.bookmark.is_after_loop
        if is_put_off:  # It cannot wait for the next loop's head after all.
            self.is_save_put_off = False
            anew |= not self._is_repeated_save()
        self.saver.write_now(self.step, anew=anew)
        self.saver.is_owed |= is_put_off
        self.saver.wait()

    def ensure_saved(self) -> None:
        """Return once the current step has a durable checkpoint."""
        is_unsaved = self.saver.is_owed or not self.saver.has(self.step)
        self.wait(anew=is_unsaved and not self.bookmark.is_before_place)

    def wait_alone(self) -> None:
        self.saver.wait_alone(self.step)

    def capture(self) -> dict[Any, Any]:
        return self.saver.capture(self.step)

    def exchange_points(self, *, but_newest: bool = False) -> None:
        """Among several ranks, which all call this: join and record what they have logged so far."""
        self.saver.exchange_points(self.step - but_newest)

    # Between two steps.

    def _between_steps(self, *, ends_step: bool) -> None:
        self.require_open()
        saver = self.saver
        self.decisions.end_step()
        saver.watch_updates(self.step)
        moment: Moment = "last step" if self._is_at_end else "step"
        received = self._signals.received or 0
        awaits_update = self._awaits_update()
        sentry = None
        is_suspicious = False
        sound_step = 0
        if self.sentry is not None and self.stopped_at is None and not self.bookmark.is_before_place:
            sentry = self.sentry
            is_suspicious = sentry.is_suspicious(self, moment)
            sound_step = sentry.sound_step
        agreed = saver.agree(
            "step", self.step, received, awaits_update, is_suspicious=is_suspicious, sound_step=sound_step
        )
        if ends_step:
            saver.is_due |= self.checker.after_step(self, is_whole=not agreed.awaits_update)
        if self.stopped_at is not None:
            if ends_step and (not agreed.awaits_update or self.has_next is False):
                self.ends_together = True
                self.stop_looking_ahead()
            return

        if sentry is not None:
            sentry.act(self, moment, is_suspicious=agreed.is_suspicious, sound_step=agreed.sound_step)
        self._checkpoints.poll()
        saver.is_due |= self._is_at_end or bool(agreed.stop)
        self._idle_until = 0
        if self.has_next is False:
            saver.put_off(self.step)
            return
        saver.save_if_due(self.step, agreed)
        if self.has_next is None and saver.has(self.step):
            self._held_back = agreed
        else:
            self._conclude_step(agreed)

    def _conclude_step(self, agreed: Agreed) -> None:
        saver = self.saver
        saver.release(self.step)
        if saver.is_idle and not self._updates.needs_each_step:
            self._idle_until = min(self._policy.next_step(self.step, self._last), self.checker.next_step)
            if self.sentry is not None:
                self._idle_until = min(self._idle_until, self.sentry.next_step)
            if self._checkpoints.has_news:  # Asked last, since the lines above may have undone its call of `wake`.
                self.wake()
        stop = agreed.stop
        if self.stop_requested and self.has_next:  # It may have come during the copy.
            stop = self._signals.received or 0
        if stop and (saver.has(self.step) or not agreed.awaits_update):
            self.ensure_saved()
            self._signals.received = stop  # It may have come to another rank.
            if (self._ranks.size > 1 or not self._signals.gives_way()) and not self._look_ahead():
                self.ends_together = True
                raise Stopped(stop)

    @property
    def _is_at_end(self) -> bool:
        return self.step == self._last and not self.in_epochs

    def _awaits_update(self) -> bool:
        """Whether this step is no place for a save by count, time or signal."""
        is_patient = self.step - self._updates.last_step < MAX_STEPS_TO_UPDATE
        is_patient &= self._signals.seconds_since_signal < MAX_SECONDS_TO_UPDATE
        return is_patient and not self._is_at_end and self._updates.are_pending(self.step)

    def _go_on_after_leaving(self) -> None:
        """A new loop ends the step in which the last one was left."""
        self.saver.raise_failure_at_break()
        if self.left_by is LoopExit.EXCEPTION:
            self.mark_inexact(f"{CUT_SHORT} {self.step} short, and training went on")
        elif self.is_in_doubt():
            self.mark_doubt()
        self.saver.drop_copy_at_break()
        self.left_by = None
        self.in_step = False

    def is_in_doubt(self) -> bool:
        """Whether the loop was left within a step, and neither a plain `break` nor a `save` says that it is whole."""
        return self.in_step and self.left_by is not LoopExit.BREAK and not self.saver.vouches_for(self.step)

    def mark_doubt(self) -> None:
        if not self._has_doubted:  # Or each epoch would add its own.
            self._has_doubted = True
            self.mark_inexact(
                f"step {self.step} may not be whole: its loop was left in an `except` block, or its iterator was kept "
                "in a variable. End such a loop with a plain `break`, and write its iterator after `in`"
            )
