"""`run.steps`, `run.epochs` and `run.batches`: a script's `for` loops as calls to the step loop."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.run.attempt import Attempt
from milepost.core.run.batches.loader_pass import LoaderPass, length_of
from milepost.core.run.stepping.loop_exit import LoopExit, call_at_next_line, call_in_handler, how_left, loops_frame
from milepost.core.run.stepping.step_loop import CUT_SHORT, StepLoop

_Item = TypeVar("_Item")


class Loop(Generic[_Item]):
    """Gives each `for` loop a generator of its own, which that loop drops as it ends.

    A single one would stay alive, and never hear of a `break`, in `bar = tqdm(run.steps(n))`.
    """

    def __init__(self, begin: Callable[[], Iterator[_Item]]) -> None:
        self._begin = begin
        self._for_next = begin()

    def __iter__(self) -> Iterator[_Item]:
        return self._begin()

    def __next__(self) -> _Item:
        return next(self._for_next)


class SizedLoop(Loop[_Item]):
    """It has the length of the whole loop, also where a resume leaves only a part."""

    def __init__(self, begin: Callable[[], Iterator[_Item]], whole: Any) -> None:
        super().__init__(begin)
        self._whole = whole

    def __len__(self) -> int:
        return len(self._whole)

    def __bool__(self) -> bool:
        return True


def each_step(attempt: Attempt, last: int) -> Iterator[int]:
    loop = attempt.loop
    try:
        last = loop.begin_loop(last)
        while loop.step < last:
            step = loop.begin_step()
            yield step
            loop.end_step()
    except GeneratorExit:
        if loop.is_in(step):  # Otherwise a later loop has taken over, or the run is closed.
            how = _how_left(loop)
            loop.leave_step(how)
            _end_failed_replay(attempt, how)
        raise
    except BaseException:
        loop.abandon_loop()
        raise
    loop.end_loop()
    loop.bookmark.lead_in(loop.step)


def each_epoch(attempt: Attempt, epochs: range) -> Iterator[int]:
    loop = attempt.loop
    first = loop.bookmark.begin_outer()
    if first is None:
        return loop.bookmark.lead_in(loop.step)
    outer = loop.bookmark.address.outer
    try:
        if loop.bookmark.was_left(len(epochs)):
            logger.info(f"`break` has ended the epochs at step {loop.step}. To train on, change their number")
            return attempt.epochs.end(first)
        for index in range(first, len(epochs)):
            attempt.epochs.begin_epoch(index, len(epochs))
            yield epochs[index]
            loop = attempt.loop  # Another, if the guard has gone back meanwhile.
            if loop.is_adrift:
                return
            if loop.bookmark.address.outer != outer:
                raise UsageError("one loop over run.epochs cannot lie within another. Make the outer one a plain loop")
            attempt.epochs.end_epoch()
        attempt.epochs.end(len(epochs))
    except GeneratorExit:
        loop = attempt.loop
        if loop.refusal is None and not loop.is_adrift and loop.bookmark.address.outer == outer:
            how = how_left(sys._getframe().f_back)
            attempt.epochs.leave(how)
            _end_failed_replay(attempt, how)
        raise
    except BaseException:
        loop.abandon_loop()
        raise


def each_batch(attempt: Attempt, source: Any) -> Iterator[Any]:
    loop = attempt.loop
    bookmark = loop.bookmark
    is_outer = not bookmark.in_epochs
    try:
        if is_outer:
            first = bookmark.begin_outer()
            if first is None:
                return bookmark.lead_in(loop.step)
            if first > 0:
                return attempt.epochs.end(1)
            attempt.epochs.begin_only_epoch()
        batches = _find_batch(attempt, source)
        if batches is None:
            return
        length = length_of(source)
        for batch in batches:
            if loop.step + 1 in loop.decisions.steps and loop.passes_over_batch(source):
                continue
            loop.learn_of_next(has_next=True)
            step = loop.begin_step()
            yield batch
            loop.has_next = None if length is None else batches.count != length
            loop.end_step()
        loop.learn_of_next(has_next=False)
        bookmark.passes.end()
        loop.end_loop()
        bookmark.lead_in(loop.step)
        if is_outer:
            attempt.epochs.end(1)
    except GeneratorExit:
        if loop.is_in(step):
            how = _how_left(loop)
            bookmark.passes.end()
            loop.leave_step(how)
            if is_outer:
                attempt.epochs.leave(how)
                _end_failed_replay(attempt, how)
        raise
    except BaseException as error:
        bookmark.passes.close()
        if isinstance(error, Exception):  # The script may catch it, and the loader has drawn what a resume would.
            loop.leave_step(LoopExit.EXCEPTION)
        if is_outer:
            bookmark.end_outer(1)
        loop.abandon_loop()
        raise


def _find_batch(attempt: Attempt, source: Any) -> LoaderPass | None:
    """Begin the loop, with its pass at the batch that comes next. None if it was over at the checkpoint."""
    loop = attempt.loop
    bookmark = loop.bookmark
    bookmark.begin_inner()
    is_resumed = bookmark.is_before_place and bookmark.address == bookmark.saved_address
    if bookmark.is_passed_over:
        bookmark.lead_in(loop.step)
        return None
    if is_resumed and not bookmark.passes.was_in_pass:
        loop.begin_open_loop(0)
        loop.end_loop()
        bookmark.lead_in(loop.step)
        return None
    batches = bookmark.passes.begin(source, bookmark.address.inner, is_resumed=is_resumed)
    length = length_of(source)
    steps_left = 1
    if length is not None:
        steps_left = max(length * attempt.epochs.remaining - batches.count, 1)
    loop.begin_open_loop(steps_left)
    return batches


def _how_left(loop: StepLoop) -> LoopExit:
    """For a generator that is being closed. A `break` from a step that ran ahead must not reach the code after it."""
    frame = loops_frame(sys._getframe(1).f_back)
    how = how_left(frame)
    if loop.stopped_at is not None and how is not LoopExit.EXCEPTION:
        call_at_next_line(frame, loop.stop_looking_ahead)
    return how


def _end_failed_replay(attempt: Attempt, how: LoopExit) -> None:
    """A mistake in a new line must not reach the code after the loop, which may save these weights as final."""
    replay = attempt.launch.replay
    if how is not LoopExit.EXCEPTION or replay is None or replay.order is None or attempt.loop.in_epochs:
        return
    reasons = [reason for one in replay.folder.attempts() for reason in one.inexact]
    if not any(reason.startswith(CUT_SHORT) for reason in reasons):  # Else the run went on after one.
        call_in_handler(loops_frame(sys._getframe(1).f_back), attempt.close)
