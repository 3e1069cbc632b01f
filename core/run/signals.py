"""Stop signals: noted during a step and acted on at its end."""

import os
import signal
import threading
from types import FrameType
from typing import Any

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class Stopped(SystemExit):
    """A signal stopped the run. The exit code is 128 plus its number, as a shell would report it."""

    def __init__(self, number: int, *, at_once: bool = False) -> None:
        super().__init__(128 + number)
        self.signal_name = signal.Signals(number).name
        self.at_once = at_once


class StopSignals:
    """While `deferring`, a signal only sets `received`. Otherwise, and at a second SIGINT, it raises `Stopped`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.deferring = False
        self._interrupted = False
        self._pid = os.getpid()
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():  # Python lets no other thread handle signals.
            self._previous = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}

    def uninstall(self) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked child has inherited this handler. It serves the step to its end, but `terminate` must end it.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        again = self._interrupted and number == signal.SIGINT
        self._interrupted |= number == signal.SIGINT
        first, self.received = self.received is None, self.received or number
        if again or (first and not self.deferring):
            raise Stopped(number, at_once=again)
