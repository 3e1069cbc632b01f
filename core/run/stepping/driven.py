"""A framework's training loop as calls to the step loop."""

from collections.abc import Callable
from typing import Any

from milepost.core.run.batches.loader_pass import LoaderPass
from milepost.core.run.stepping.epoch_loop import EpochLoop
from milepost.core.run.stepping.step_loop import StepLoop


class DrivenLoop:
    """An adapter tells it what the framework is about to do:

        for epoch in range(first_epoch, …):
            begin_epoch(epoch), before the framework's hooks for that
            open_batches(loader), after them, and the framework reads from the result
            for each step: end_step() before its first batch is read, and begin_step() once there is one
            end_batches(), before the hooks for the epoch's end
        finish()

    So a checkpoint's place is always just before a batch is read, with all logging and validation of its step done.
    On a resume, what the framework does before `open_batches` is set-up code, and is undone there.

    `length` is whatever says how long the framework will train, and `last_step` is a guess at where that ends.
    `at_place` is called whenever batches are about to be read, or training ends. By then a resume is complete.
    """

    def __init__(
        self, loop: StepLoop, epochs: EpochLoop, length: Any, last_step: int, at_place: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._epochs = epochs
        self._at_place = at_place
        self._length = length
        self._last_step = last_step
        self._bookmark = loop.bookmark
        self._epoch: int | None = None
        self._is_reading = False
        self.first_epoch = self._bookmark.begin_outer() or 0
        # Whether an earlier attempt has finished, maybe by stopping early. Then only `finish` is left to call.
        self.is_over = self._bookmark.was_left(length) and not self._bookmark.is_fork
        self.is_finished = False

    def begin_epoch(self, index: int) -> None:
        if self._epoch is not None:
            self._epochs.end_epoch()
        self._epoch = index
        self._epochs.begin_epoch(index, index + 1)

    @property
    def resumes_in_epoch(self) -> bool:
        """Whether the checkpoint's place is among this epoch's batches, and is yet to be reached."""
        return self._bookmark.is_before_place and self._bookmark.saved_address[1:] == (self._epoch, 0)

    def batches_done(self, loader: Any) -> int:
        """Before `open_batches`: how many of this epoch's batches it will leave out."""
        if self._bookmark.is_before_place and self._bookmark.saved_address.epoch == self.first_epoch:
            return self._bookmark.passes.saved_count(loader)
        return 0

    def open_batches(self, loader: Any) -> LoaderPass:
        bookmark = self._bookmark
        bookmark.begin_inner()
        is_resumed = bookmark.is_before_place and bookmark.address == bookmark.saved_address
        batches = bookmark.passes.begin(loader, 0, is_resumed=is_resumed, keeps_draws=True)
        self._begin_reading()
        return batches

    def reach_batches(self) -> None:
        """In place of `open_batches`, for an adapter that has opened its own passes, and keeps them in its notes."""
        self._bookmark.begin_inner()
        self._begin_reading()

    def _begin_reading(self) -> None:
        self._is_reading = True
        self._loop.begin_open_loop(max(self._last_step - self._loop.step, 1))
        self._at_place()

    def begin_step(self) -> None:
        """It does nothing within a step, as for a further batch whose gradients are accumulated."""
        if not self._loop.in_step:
            self._loop.learn_of_next(has_next=True)
            self._loop.begin_step()

    def passes_over_batch(self) -> bool:
        """Before `begin_step`: whether the guard has decided to give that step other data than has come up."""
        loop = self._loop
        return not loop.in_step and loop.step + 1 in loop.decisions.steps and loop.passes_over_batch()

    def end_step(self) -> None:
        if self._loop.in_step:
            self._loop.has_next = None  # Even a loader with a length may end before it.
            self._loop.end_step()

    def end_batches(self) -> None:
        """A save that is due now is made at the head of the next epoch's batches, or else by `finish`."""
        if not self._is_reading:
            return
        self._is_reading = False
        loop = self._loop
        if loop.in_step:
            loop.has_next = False
            loop.end_step()
        loop.learn_of_next(has_next=False)
        loop.end_loop()
        self._bookmark.lead_in(loop.step)

    def finish(self, *, is_epoch_over: bool) -> None:
        """Save the last step. A longer launch goes on with this epoch's batches, unless that is over."""
        self.end_batches()
        if is_epoch_over and self._epoch is not None and not self._bookmark.is_before_place:
            self._epochs.end_epoch()
            self._bookmark.begin_epoch(self._epoch + 1)
        self._epochs.end_here(self._length)
        self._at_place()
        self.is_finished = True
