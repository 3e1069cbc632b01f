"""Stop signals: noted during a step, and acted on at its end. A process has one handler for all its open runs."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from milepost.core.notices import logger


def _signals(*names: str) -> list[signal.Signals]:
    return [one for one in signal.Signals if one.name in names]  # Windows lacks some.


STOP_SIGNALS = _signals("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
# nohup ignores SIGHUP on purpose. A shell ignores SIGINT for every job in the background, which says nothing.
_MAY_STAY_IGNORED = _signals("SIGHUP", "SIGUSR2")

_open: list["StopSignals"] = []
_deferring: list["StopSignals"] = []  # In the order in which they began to.
_replaced: dict[int, Any] = {}  # The handlers that were there before ours.
_owed: dict[int, FrameType | None] = {}  # The signals that those handlers have yet to get.
_calling = False


class Stopped(SystemExit):
    """A signal stopped the run. The exit code is 128 plus its number, as a shell would report it."""

    def __init__(self, number: int, *, at_once: bool = False) -> None:
        super().__init__(128 + number)
        self.signal_name = signal.Signals(number).name
        self.at_once = at_once


class _StoppedAnywhere(Stopped):
    """Raised by the handler, in the middle of whatever code was running."""


def raise_stop_behind(error: BaseException | None) -> None:
    """Few libraries clean up well after an exception at any line. The error that they then raise hides the stop."""
    if not isinstance(error, Exception):
        return
    earlier = error.__context__
    while earlier is not None:
        if isinstance(earlier, _StoppedAnywhere):
            logger.warning(f"{earlier.signal_name} has cut short some code, which then raised {error!r}")
            raise earlier from None
        earlier = earlier.__context__


class StopSignals:
    """The stop signals of one open run, from construction to `close`.

    While any run defers them, a signal only sets `received`. Otherwise, and at a second SIGINT, it raises `Stopped`.
    A run with nothing to save takes only the signals that would end the process, and leaves it all other handlers.
    """

    def __init__(self, *, has_state: bool) -> None:
        self.received: int | None = None
        self.received_at: float | None = None
        self.is_past_deadline = False
        self.patience: float | None = None
        self.interrupted = False
        self.numbers: list[int] = []
        self._has_given_way = False
        self._is_paused = False
        self._deadline: threading.Timer | None = None
        self._listens = threading.current_thread() is threading.main_thread()  # No other thread can handle signals.
        if not self._listens:
            return
        _open.append(self)
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            stays_ignored = handler == signal.SIG_IGN and number in _MAY_STAY_IGNORED
            if stays_ignored or not (has_state or handler in (signal.SIG_DFL, _handle)):
                continue
            self.numbers.append(number)
            if handler is not _handle:
                _replaced[number] = signal.signal(number, _handle)

    def defer(self, patience: float | None = None) -> None:
        """With `patience`, a signal that nobody has acted on is raised after so many seconds."""
        self.patience = patience
        self.cancel_deadline()
        if self._listens and self not in _deferring:
            _deferring.append(self)

    def pause(self) -> None:
        """Save and stop as after a SIGTERM, but only if another step is to come. No handler hears of it."""
        if self.received is None:
            self._is_paused = True
            self.received = signal.SIGTERM

    def unpause(self) -> None:
        if self.is_only_paused:
            self._is_paused = False
            self.received = None

    @property
    def is_only_paused(self) -> bool:
        return self._is_paused and self.received_at is None

    def stop_deferring(self) -> None:
        if self in _deferring:
            _deferring.remove(self)

    @property
    def ours_to_raise(self) -> int:
        """The signal received, or 0. Also 0 while another run is in a step, at whose end that run raises it."""
        if self.is_only_paused or any(other is not self for other in _deferring):
            return 0
        return self.received or 0

    def gives_way(self) -> bool:
        """True once, if a loop that began later is still in its step, as in `zip(a.steps(n), b.steps(n))`.

        That loop gets to its own save next, and raises the stop for both.
        """
        if self._has_given_way or self not in _deferring[:-1]:
            return False
        self._has_given_way = True
        return True

    @property
    def seconds_since_signal(self) -> float:
        if self.received_at is None:
            return 0
        return time.monotonic() - self.received_at

    @property
    def can_set_deadline(self) -> bool:
        return _open == [self] and self.received in self.numbers and os.name == "posix"

    def set_deadline(self, seconds: float) -> None:
        """Then raise the stop that was received, wherever the script is."""

        def expire(number: int) -> None:
            self.is_past_deadline = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)  # This also ends a wait in the system.

        self._deadline = threading.Timer(seconds, expire, [self.received])
        self._deadline.daemon = True
        self._deadline.start()

    def cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self.is_past_deadline = False

    def close(self) -> None:
        """Put back the handlers that no open run needs to replace, and call those whose signal has come."""
        self.stop_deferring()
        if self not in _open:
            return
        _open.remove(self)
        calls = []
        for number in self.numbers:
            if any(number in other.numbers for other in _open):
                continue
            handler = _replaced.pop(number, None)
            if handler is None:  # That is also how Python shows a handler that C code has installed.
                handler = signal.SIG_DFL
            if signal.getsignal(number) is _handle:
                signal.signal(number, handler)
            if number in _owed:
                calls.append((handler, number, _owed.pop(number)))
        # Last of all, since such a handler may requeue the job or end the process on the spot.
        for handler, number, frame in calls:
            if callable(handler) and handler is not signal.default_int_handler:
                _call(handler, number, frame)


def kill_own_process() -> None:
    """End at once, without running any `finally` block or exit handler."""
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))  # On Windows, any signal kills.


def is_calling_handlers() -> bool:
    return _calling


def _call(handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None) -> None:
    global _calling
    _calling = True
    try:
        handler(number, frame)
    finally:
        _calling = False


def _handle(number: int, frame: FrameType | None) -> None:
    if not _open:
        # A forked child has inherited this handler. It serves the step to its end, but `terminate` must end it.
        if number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        return
    if _open[0].is_past_deadline:
        _open[0].is_past_deadline = False
        raise _StoppedAnywhere(number)
    is_news = any(run.received is None for run in _open)
    is_second_interrupt = number == signal.SIGINT and all(run.interrupted for run in _open)
    _owed[number] = frame
    for run in _open:
        run.received = run.received or number
        run.received_at = run.received_at or time.monotonic()
        run.interrupted |= number == signal.SIGINT
        if is_news and run.patience is not None and run.can_set_deadline:
            run.set_deadline(run.patience)
    if is_second_interrupt or (is_news and not _deferring):
        raise _StoppedAnywhere(number, at_once=is_second_interrupt)


def _forget_in_child() -> None:
    _open.clear()
    _deferring.clear()
    _owed.clear()


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget_in_child)
