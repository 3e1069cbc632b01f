"""Taking a script's `for` loops back to an earlier checkpoint, from within their iterators."""

import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from milepost.core.run.attempt import Attempt
from milepost.core.run.guard import GoingBack, cannot_go_back
from milepost.core.run.stepping.loop_exit import LoopExit, call_at_next_line, how_left, loops_frame
from milepost.core.run.stepping.step_loop import NOWHERE

_Item = TypeVar("_Item")


def guarded(attempt: Attempt, begin: Callable[[], Iterator[_Item]], *, is_repeatable: bool = True) -> Iterator[_Item]:
    """The items of `begin()`, which is called anew whenever the guard has gone back.

    An iterator cannot leave the body of the loop around it. So if the checkpoint lies outside a loop within an epoch,
    or if that loop's data is not repeatable, the loop ends. The rest of the epoch then runs adrift, without effect on
    the run, and the loop over epochs begins anew.
    """
    if attempt.loop.is_adrift:
        return
    is_inner = attempt.loop.in_epochs
    if not is_inner:
        attempt.loop.bookmark.begin_outermost()
    stand = attempt.loop.bookmark.stand()
    epoch_count = attempt.epochs.count
    while True:
        try:
            yield from begin()
        except GoingBack:
            attempt.loop.bookmark.passes.refuse_held_iterators()
            attempt.go_back()
            attempt.loop.is_adrift = True
            attempt.loop.point_step = NOWHERE
        except GeneratorExit:
            frame = loops_frame(sys._getframe().f_back)
            if attempt.loop.is_adrift and how_left(frame) is not LoopExit.EXCEPTION:
                call_at_next_line(frame, attempt.loop.refuse_drift)  # No code is to take old weights for the last.
            raise
        loop = attempt.loop
        if not loop.is_adrift:
            return
        if is_inner and not (is_repeatable and loop.bookmark.is_place_next(stand)):
            return  # The loop over epochs goes back.
        if loop.step < loop.floor:
            raise cannot_go_back(f"step {loop.step} lies in a loop that is over")
        loop.is_adrift = False
        loop.point_step = 0
        attempt.epochs.count = epoch_count
        loop.bookmark.return_to(stand)
