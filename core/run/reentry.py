"""Taking a script's `for` loops back to an earlier checkpoint, from within their iterators."""

import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from milepost.core.run.attempt import Attempt
from milepost.core.run.guard import GoingBack
from milepost.core.run.loop_exit import LoopExit, call_at_next_line, how_left, loops_frame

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
    entry = attempt.loop.entry()
    while True:
        try:
            yield from begin()
        except GoingBack:
            attempt.go_back()
            attempt.loop.drift()
        except GeneratorExit:
            frame = loops_frame(sys._getframe().f_back)
            if attempt.loop.is_adrift and how_left(frame) is not LoopExit.EXCEPTION:
                call_at_next_line(frame, attempt.loop.refuse_drift)  # No code is to take old weights for the last.
            raise
        loop = attempt.loop
        if not loop.is_adrift or (is_inner and not (is_repeatable and loop.bookmark.is_place_next(entry.stand))):
            return
        loop.reenter(entry)
