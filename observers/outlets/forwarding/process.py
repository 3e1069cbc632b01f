"""The process that brings an outlet to an attempt's branch, and then follows the attempt.

Apart from the trainer, a sink can neither take its time, draw from its random generators, nor fail it.
Its argument is an order in JSON. Its standard input gives a line with the attempt's outcome, or the end of the file.
"""

import json
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from milepost.core.errors import DamageWarning
from milepost.core.notices import logger
from milepost.core.store.files import md5_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.lock import RunLock
from milepost.core.store.plain_data.redaction import redact, remember_secrets
from milepost.core.store.records import AttemptRecord
from milepost.observers.outlets.detached import ignore_job_signals
from milepost.observers.outlets.forwarding.feed import Feed, Row
from milepost.observers.outlets.forwarding.sinks import SINKS, Sink, Source

POLL_SECONDS = 2.0
HANDOVER_SECONDS = 10
DONE = "done"
OPTIONS_VARIABLE = "_MILEPOST_SINK_OPTIONS"


class Forwarder:
    def __init__(self, folder: RunFolder, number: int) -> None:
        self._folder = folder
        self._number = number
        self._outcome = ""
        self._ending = threading.Event()
        self._found_damage = False

    def await_outcome(self) -> None:
        self._outcome = os.read(0, 64).decode().strip()  # A thread that waits in `sys.stdin` would abort the exit.
        self._ending.set()

    def show_warning(self, message: Warning | str, category: type[Warning], *where: Any) -> None:
        self._found_damage |= issubclass(category, DamageWarning)
        logger.warning(redact(str(message)))

    def forward(self, sink_name: str, options: dict[str, Any]) -> None:
        """The attempt, and those that the guard begins after it."""
        folder = self._folder
        sink = None
        while True:
            attempt, past = self._await_past()
            if not self._is_superseded():
                source = Source(folder.path, folder.manifest().uid, attempt, folder.label_log().labels)
                if sink is None:
                    sink = SINKS[sink_name](source, options)
                else:
                    sink.turn_to(source)
                if self._follow(Feed(folder, self._number, past, sink.holds), sink):
                    sink.close(failed=self._outcome != DONE)
                    return
            if not self._move_on():
                return

    def _move_on(self) -> bool:
        """To the newest attempt, unless another launch has begun it."""
        while True:
            has_ended = self._ending.is_set()
            attempts = self._folder.attempts()
            last = last_of_launch(attempts, self._number)
            if last.number < attempts[-1].number:
                return False
            if last.number > self._number:
                self._number = last.number
                return True
            if has_ended:
                return False
            self._ending.wait(POLL_SECONDS)  # The attempt has its folder, but no record yet.

    def _await_past(self) -> tuple[AttemptRecord, int]:
        """The attempt, and the step up to which its branch no longer changes."""
        folder = self._folder
        attempt = next(one for one in folder.attempts() if one.number == self._number)
        past = attempt.step  # If it has ended, it may have been given scores since.
        if attempt.goes_back_to is not None:  # Its last steps are no past, but about to be abandoned.
            past = None
        # The attempt may log at its base's step again, and overrule what is there. Without a loop, its first point
        # may also move that base back.
        while past is None:
            has_passed = attempt.base is None or folder.step() > attempt.base.step
            is_clear = has_passed or self._ending.wait(POLL_SECONDS)
            attempt = folder.read_attempt(self._number) or attempt
            if is_clear:
                past = -1 if attempt.base is None else attempt.base.step
        return attempt, past

    def _follow(self, feed: Feed, sink: Sink) -> bool:
        """Whether the attempt was the last, and all of it is sent."""
        if not self._send(feed.history(), sink):
            return False
        # What the journal has lost may now be nowhere else.
        sink.caught_up(keep_earlier=self._found_damage)
        ended = False
        while not ended:
            ended = self._ending.wait(POLL_SECONDS)
            if not self._send(feed.news(ended=ended), sink):
                return False
            sink.flush()
        return True

    def _send(self, rows: Iterable[Row], sink: Sink) -> bool:
        """Whether to go on. A later attempt sends all that counts, and what is sent beside it would undo its work."""
        if self._is_superseded():
            return False
        for row in rows:
            sink.write(row)
        return not self._is_superseded()

    def _is_superseded(self) -> bool:
        return max(self._folder.attempt_numbers()) > self._number


def last_of_launch(attempts: Sequence[AttemptRecord], number: int) -> AttemptRecord:
    """Attempt `number`, or the newest that the guard has begun after it in the same process."""
    last, *later = (one for one in attempts if one.number >= number)
    for attempt in later:
        is_same_process = all(attempt.host.get(key) == last.host.get(key) for key in ("hostname", "pid"))
        if last.goes_back_to is None or not is_same_process:
            break
        last = attempt
    return last


def main() -> None:
    ignore_job_signals()
    order = json.loads(sys.argv[1])
    options = json.loads(os.environ.pop(OPTIONS_VARIABLE))
    remember_secrets(options)
    folder = RunFolder(Path(order["folder"]))
    forwarder = Forwarder(folder, order["attempt"])
    threading.Thread(target=forwarder.await_outcome, daemon=True).start()
    warnings.showwarning = forwarder.show_warning  # type: ignore[assignment]
    warnings.simplefilter("default", DamageWarning)  # Whatever PYTHONWARNINGS says.
    outlet = md5_of(json.dumps(options).encode())[:8]
    lock = RunLock(folder.path / f".{order['sink']}-{outlet}.lock")
    try:
        # The last attempt's process may still be finishing. One that hangs is not waited for.
        lock.acquire(patience=HANDOVER_SECONDS)
        forwarder.forward(order["sink"], options)
        lock.release()
    except Exception as error:
        logger.warning(redact(f"forwarding to {order['sink']} has stopped, and is tried again later: {error}"))
        os._exit(1)  # At a usual exit, W&B would print a traceback for each try to reach its dead service.


if __name__ == "__main__":
    main()
