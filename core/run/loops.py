"""`run.steps`, `run.epochs` and `run.batches`: a script's `for` loops as calls to the step loop."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from milepost.core.errors import UsageError
from milepost.core.run.batches.loader_pass import length_of
from milepost.core.run.loop_exit import LoopExit, how_left
from milepost.core.run.step_loop import StepLoop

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


def each_step(loop: StepLoop, last: int) -> Iterator[int]:
    try:
        last = loop.begin_loop(last)
        while loop.step < last:
            step = loop.begin_step()
            yield step
            loop.end_step()
    except GeneratorExit:
        if loop.is_in(step):  # Otherwise a later loop has taken over, or the run is closed.
            loop.leave_step(how_left(sys._getframe().f_back))
        raise
    except BaseException:
        loop.abandon_loop()
        raise
    loop.end_loop()


def each_epoch(loop: StepLoop, epochs: range) -> Iterator[int]:
    first = loop.bookmark.begin_outer()
    if first is None:
        return
    outer = loop.bookmark.address.outer
    try:
        for index in range(first, len(epochs)):
            loop.begin_epoch(index, len(epochs))
            yield epochs[index]
            if loop.bookmark.address.outer != outer:
                raise UsageError("one loop over run.epochs cannot lie within another. Make the outer one a plain loop")
            loop.end_epoch()
        loop.end_epochs(len(epochs))
    except GeneratorExit:
        if loop.refusal is None and loop.bookmark.address.outer == outer:
            loop.leave_epochs(how_left(sys._getframe().f_back))
        raise
    except BaseException:
        loop.abandon_loop()
        raise


def each_batch(loop: StepLoop, source: Any) -> Iterator[Any]:
    bookmark = loop.bookmark
    is_outer = not bookmark.in_epochs
    try:
        if is_outer:
            first = bookmark.begin_outer()
            if first is None:
                return
            if first > 0:
                return loop.end_epochs(1)
            loop.begin_epoch(0, 1)
        bookmark.begin_inner()
        if bookmark.is_passed_over:
            return
        is_resumed = bookmark.is_before_place and bookmark.address == bookmark.saved_address
        batches = bookmark.passes.begin(source, bookmark.address.inner, is_resumed=is_resumed)
        loop.begin_open_loop(length_of(source), batches.count)
        for batch in batches:
            step = loop.begin_step()
            yield batch
            loop.end_step()
        bookmark.passes.end()
        loop.end_loop()
        if is_outer:
            loop.end_epochs(1)
    except GeneratorExit:
        if loop.is_in(step):
            how = how_left(sys._getframe().f_back)
            bookmark.passes.end()
            loop.leave_step(how)
            if is_outer:
                loop.leave_epochs(how)
        raise
    except BaseException as error:
        bookmark.passes.close()
        if isinstance(error, Exception):  # The script may catch it, and the loader has drawn what a resume would.
            loop.leave_step(LoopExit.EXCEPTION)
        if is_outer:
            bookmark.end_outer(1)
        loop.abandon_loop()
        raise
