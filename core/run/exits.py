"""Finishing a run that a script leaves open, with the status that its process ends in."""

import atexit
import dis
import multiprocessing.util
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import NoReturn


class HiddenExit(SystemExit):
    """The script has left by an exit whose code Python shows to no exit handler, such as `raise SystemExit(3)`."""


class ExitHook:
    """Calls `finish` once as the process ends, with the exit or the exception where only this can know of it."""

    def __init__(self, finish: Callable[[BaseException | None], None]) -> None:
        self._finish: Callable[[BaseException | None], None] | None = finish
        self._last_exit: SystemExit | None = None
        self._script = _outermost_frame()
        self._plain_exit = sys.exit
        sys.exit = self._exit  # Python tells no exit handler of the code, so W&B does the same.
        atexit.register(self._run)
        if multiprocessing.parent_process() is not None:  # Such a process, as of `mp.spawn`, may skip `atexit`.
            multiprocessing.util.Finalize(None, self._run, exitpriority=0)

    def cancel(self) -> None:
        self._finish = None
        atexit.unregister(self._run)
        if sys.exit == self._exit:  # Otherwise a later hook calls this one, which then only passes the call on.
            sys.exit = self._plain_exit

    def _exit(self, code: str | int | None = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():  # In another, it ends only that thread.
            self._last_exit = SystemExit(code)
        self._plain_exit(code)

    def _run(self) -> None:
        finish = self._finish
        self._finish = None
        if finish is not None:
            finish(sys.exception() or self._last_exit or self._hidden_exit())

    def _hidden_exit(self) -> HiddenExit | None:
        script = self._script
        is_running = script is _outermost_frame()  # As in a process of `multiprocessing`, where exceptions show.
        last_instruction = dis.opname[script.f_code.co_code[script.f_lasti]]
        if is_running or last_instruction.startswith("RETURN"):
            return None
        return HiddenExit()


def _outermost_frame() -> FrameType:
    *_, (frame, _) = traceback.walk_stack(sys._getframe())
    return frame
