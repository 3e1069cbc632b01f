"""Finishing the runs that a script leaves open, with the status that its process ends in."""

import atexit
import multiprocessing.util
import sys
from collections.abc import Callable
from typing import NoReturn

_last_exit: SystemExit | None = None
_real_exit = sys.exit


def _exit(code: str | int | None = None, /) -> NoReturn:
    global _last_exit
    _last_exit = SystemExit(code)
    _real_exit(code)


def finish_at_exit(finish: Callable[[BaseException | None], None]) -> None:
    """`finish` is given the exit or the exception, where only this can know of it."""
    global _real_exit, _last_exit
    _last_exit = None
    if sys.exit is not _exit:  # Python tells no exit handler of the code, so W&B does the same.
        _real_exit = sys.exit
        sys.exit = _exit
    atexit.register(lambda: finish(_last_exit))
    if multiprocessing.parent_process() is not None:  # Such a process, as of `mp.spawn`, may skip `atexit`.
        multiprocessing.util.Finalize(None, lambda: finish(sys.exception()), exitpriority=0)
