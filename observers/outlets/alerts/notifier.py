"""Handing alerts to the process that sends them. Nothing here waits for a service, but for a moment at the end."""

import json
import os
import subprocess
import threading
from contextlib import suppress
from typing import IO

from milepost.core.errors import UsageError
from milepost.core.notices import EVERY_RANK, logger
from milepost.core.store.plain_data.redaction import ALERT_VARIABLE
from milepost.core.store.records import Alert
from milepost.observers.outlets.alerts import sender
from milepost.observers.outlets.detached import start_detached

EXIT_SECONDS = 3.0


class AppriseNotifier:
    def __init__(self, urls: str) -> None:
        self._urls = urls
        self._running: tuple[subprocess.Popen[bytes], threading.Thread] | None = None
        self._owner = os.getpid()

    def open(self) -> None:
        process = self._start()
        assert process.stdout is not None
        answer = process.stdout.readline().decode().strip()
        if answer != sender.READY:
            process.communicate()
            raise UsageError(f"{ALERT_VARIABLE} cannot be used: {answer or 'the process that sends alerts has failed'}")
        self._follow(process)

    def send(self, run: str, alert: Alert) -> None:
        title = f"Milepost run {run}"
        if alert.title:
            title = f"{run}: {alert.title}"
        message = {"title": title, "body": f"{alert.text}\n(run {run}, step {alert.step})", "level": alert.level}
        is_passing = self._running is None  # The run is closed, or this is not its first rank.
        try:
            if self._running is None or (self._owner == os.getpid() and self._running[0].poll() is not None):
                self._follow(self._start())
            self._write(json.dumps(message))
        except (OSError, RuntimeError, ValueError) as error:
            logger.warning(f"an alert was not sent: {error}", extra=EVERY_RANK)
        if is_passing:
            self.close()

    def close(self) -> None:
        if self._running is None:
            return
        process, listener = self._running
        with suppress(OSError, ValueError):  # The process may have been killed, and its pipe closed.
            self._write(sender.END)  # A loader's workers may hold the pipe open.
        self._running = None
        listener.join(EXIT_SECONDS)
        if listener.is_alive():
            logger.warning(f"a service of {ALERT_VARIABLE} is slow. Process {process.pid} goes on trying for a minute")

    def _start(self) -> "subprocess.Popen[bytes]":
        return start_detached(
            sender.__name__,
            environment={ALERT_VARIABLE: self._urls},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # Logs and tracebacks of apprise and urllib3 quote the URL.
        )

    def _follow(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin is not None
        if os.name == "posix":
            os.set_blocking(process.stdin.fileno(), False)
        listener = threading.Thread(target=_pass_on, args=(process,), name="milepost-alerts", daemon=True)
        self._running = process, listener
        self._owner = os.getpid()
        listener.start()

    def _write(self, line: str) -> None:
        assert self._running is not None
        pipe: IO[bytes] | None = self._running[0].stdin
        assert pipe is not None
        os.write(pipe.fileno(), f"\n{line}\n".encode())  # A full pipe may have cut the last line short.


def _pass_on(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdout is not None
    with process:
        for line in process.stdout:
            complaint = line.decode().strip()
            if complaint != sender.READY:
                logger.warning(f"{ALERT_VARIABLE}: {complaint}", extra=EVERY_RANK)
