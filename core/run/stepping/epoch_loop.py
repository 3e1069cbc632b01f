"""The loop over epochs, within which the step loop runs once or more for each epoch."""

from typing import Any

from milepost.core.notices import logger
from milepost.core.run.stepping.bookmark import OUTSIDE
from milepost.core.run.stepping.loop_exit import LoopExit
from milepost.core.run.stepping.step_loop import StepLoop


class EpochLoop:
    """What is saved between two epochs is saved at the head of the next inner loop, where its loader is known."""

    def __init__(self, loop: StepLoop) -> None:
        self.count = 0  # The length of the loop over epochs.
        self._loop = loop
        self._bookmark = loop.bookmark
        self._has_warned = False

    @property
    def remaining(self) -> int:
        """The current epoch counts too."""
        return self.count - self._bookmark.address.epoch

    def begin_only_epoch(self) -> None:
        """For batches outside any epochs, whose lead-in has run by now."""
        self.count = 1
        self._bookmark.begin_epoch(0)

    def begin_epoch(self, index: int, count: int) -> None:
        loop = self._loop
        bookmark = self._bookmark
        loop.require_open()
        self.count = count
        bookmark.begin_epoch(index)
        if bookmark.is_before_place and not bookmark.is_passed_over:
            loop.arrive(goes_on=True)
        bookmark.lead_in(loop.step)

    def end_epoch(self) -> None:
        loop = self._loop
        bookmark = self._bookmark
        if loop.in_step and loop.left_by is None:  # A `break`, of which an iterator in a variable has not heard.
            loop.leave_step(LoopExit.BREAK)
        bookmark.passes.end()
        if bookmark.address.inner == OUTSIDE:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("an epoch has had no step. Take its batches from `run.batches(loader)`")
            loop.begin_loop(loop.step)  # An empty loop, so that a stop signal is heard.
        loop.check_for_missed_save()
        bookmark.end_epoch()
        loop.checker.after_epoch()

    def end(self, count: int) -> None:
        loop = self._loop
        bookmark = self._bookmark
        bookmark.end_outer(count)
        if bookmark.is_passed_over:
            loop.checker.after_loop(loop)
        else:
            loop.saver.is_owed |= bookmark.address != bookmark.saved_address
            self._reach_end()
        bookmark.lead_in(loop.step)

    def end_here(self, length: Any) -> None:
        """In place of `end`, for a framework that has stopped. A launch of another `length` goes on here."""
        self._loop.save_soon()
        self._bookmark.end_here(length)
        self._reach_end()

    def leave(self, how: LoopExit) -> None:
        """The script has left this loop before its end. An epoch that has had its steps counts as done."""
        loop = self._loop
        bookmark = self._bookmark
        loop.is_save_put_off = False
        bookmark.passes.end()
        has_had_steps = bookmark.address.inner != OUTSIDE
        bookmark.end_outer(bookmark.address.epoch + has_had_steps, left_of=self.count)
        if bookmark.is_before_place:
            return
        bookmark.lead_in(loop.step)
        if loop.left_by is not None and how is LoopExit.BREAK:  # The inner loop was left in a worse way.
            how = loop.left_by
        loop.in_step = True
        is_saved = loop.saver.has(loop.step) and bookmark.address == bookmark.saved_address
        loop.leave(how, is_saved=is_saved)

    def _reach_end(self) -> None:
        """A loop without steps makes the save that is owed."""
        self._loop.enter(self._loop.step, self._loop.step)
        self._loop.end_loop()
