"""One attempt's steps when its script has no loop: moving on, and saving what a loop would save between steps."""

import threading

from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.rng import capture_rng, restore_rng
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.checking.checker import Checker
from milepost.core.run.saving.checkpoints import Checkpoints
from milepost.core.run.signals import Stopped, StopSignals
from milepost.core.run.stepping.saver import Errand
from milepost.core.run.stepping.step_loop import StepLoop
from milepost.core.run.stepping.updates import Updates
from milepost.core.store.lineage import OPEN_END

SECONDS_TO_NEXT_LOG = 5  # How long a stop signal waits for a call of `log` at which to save.


class CountedSteps:
    """Only a call of `log` shows where the script is. So a step is copied after each of its calls, and the last copy
    is written once the next step has begun.

    Some ranks may log and others not, so nothing here is collective but `agree` and `save`.
    """

    def __init__(
        self,
        loop: StepLoop,
        checkpoints: Checkpoints,
        checker: Checker,
        updates: Updates,
        signals: StopSignals,
        ranks: Ranks,
        files: AttemptFiles | None,
    ) -> None:
        self.has_moved = False  # Whether this attempt has left the step at which it began.
        self.has_state = bool(checkpoints.state.objects)
        self._loop = loop
        self._checkpoints = checkpoints
        self._policy = checkpoints.policy
        self._checker = checker
        self._updates = updates
        self._signals = signals
        self._ranks = ranks
        self._files = files
        self._thread = threading.get_ident()  # Any other may log while the state is half updated.
        self.saves_at_log = self.has_state and ranks.size == 1
        self._is_step_new = False
        self._is_copying = False

    def mark(self, *, loopless: bool) -> None:
        """Tell the next launch how this one counts."""
        if self._files is not None:
            self._files.update(loopless=loopless)

    def end_counting(self) -> None:
        """A loop takes over."""
        self.mark(loopless=False)
        self._loop.saver.has_nothing_to_save = False

    def take_over(self, earlier: "CountedSteps") -> None:
        """The attempt of `earlier` has given way to this one."""
        self._checkpoints.state.take_over(earlier._checkpoints.state)

    def go_on_from(self, step: int) -> None:
        """An earlier attempt has counted up to here. There is no loop's head to wait for, so this is the place."""
        loop = self._loop
        loop.step = step
        loop.point_step = step
        loop.saver.has_nothing_to_save = not self.has_state
        loop.bookmark.arrive(goes_on=True)
        if loop.bookmark.saved_notes is not None:
            restore_rng(loop.bookmark.saved_notes, self._checkpoints.state.placement.cuda_order())

    def move_to(self, step: int) -> None:
        loop = self._loop
        if not self.has_moved:
            self._begin()
        if self.saves_at_log:
            loop.saver.release(loop.step)
            loop.saver.is_due |= self._policy.next_step(loop.step, OPEN_END) <= step  # It may have been passed over.
        loop.step = step
        loop.point_step = step
        self._is_step_new = True

    def _begin(self) -> None:
        loop = self._loop
        self.has_moved = True
        self.mark(loopless=True)
        if self._files is not None:
            self._files.create()  # A finished run is being extended.
        loop.bookmark.arrive(goes_on=True)
        loop.saver.has_nothing_to_save = not self.has_state
        loop.saver.is_owed = False
        if self._ranks.size > 1:
            logger.warning(
                "without a loop over run.steps, the ranks join their points and save only in run.save(), run.wait() "
                "and at the end. Call one of them on every rank now and then, or log on one rank, with alone=True"
            )
        elif self.has_state:
            loop.bookmark.to_store()  # It notes the generators, to tell later which of them the steps draw from.
            self._checker.begin(loop, OPEN_END)
            if not self._policy.is_automatic:
                self._signals.defer(patience=SECONDS_TO_NEXT_LOG)

    def after_log(self) -> None:
        if not (self.saves_at_log and self.has_moved) or self._is_copying or threading.get_ident() != self._thread:
            return
        self._is_copying = True  # A signal handler may log meanwhile.
        try:
            self._save_if_due()
        finally:
            self._is_copying = False

    def _save_if_due(self) -> None:
        loop = self._loop
        saver = loop.saver
        saver.watch_updates(loop.step)
        may_be_set_up = self._updates.awaits_first  # A loop may still follow.
        if self._is_step_new and not may_be_set_up:
            self._is_step_new = False
            saver.is_due |= self._checker.after_step(loop, is_whole=True)
        self._checkpoints.poll()
        stop = self._signals.received
        if stop is not None and self._signals.patience is not None:
            self._signals.cancel_deadline()
            loop.wait(anew=not may_be_set_up)
            raise Stopped(stop)
        if may_be_set_up:
            return
        if saver.is_due or self._checkpoints.is_holding or self._policy.is_overdue(self._checkpoints.is_writing):
            saver.copy(loop.step, autosave=self._policy.is_automatic)

    def agree(self, errand: Errand) -> bool:
        """Bring every rank to the furthest step that one has moved to. Returns whether one has."""
        own_step = self._loop.step if self.has_moved else 0
        furthest = self._loop.saver.agree(errand, own_step).furthest
        if furthest and (furthest != self._loop.step or not self.has_moved):
            self.move_to(furthest)
        return bool(furthest) or self.has_moved

    def finish(self) -> None:
        """The script has ended well."""
        self.agree("leave")
        if self.has_moved and self.saves_at_log:
            self._checker.after_loop(self._loop)

    def save(self) -> None:
        loop = self._loop
        self.agree("write")
        if self._policy.is_automatic:  # The script knows better where a step is whole.
            self.saves_at_log = False
        if not loop.bookmark.in_set_up:
            return loop.save_again()
        # A save in set-up holds no generators, since a loop may follow. If none does, a resume needs them.
        loop.bookmark.take_notes = lambda: capture_rng(self._checkpoints.state.placement.cuda_order())
        try:
            loop.save()
        finally:
            loop.bookmark.take_notes = None
