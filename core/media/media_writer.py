"""Encoding and storing an attempt's media on a thread of their own."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from milepost.core.children import delaying_children
from milepost.core.media.medium import Medium
from milepost.core.notices import logger
from milepost.core.store.artifacts import ArtifactWriter, EncodedMedium
from milepost.core.store.records import medium_metadata

MAX_WAITING_BYTES = 256 * 2**20
_LEAST_BYTES = 256 * 2**10  # What each counts for at least, so that a checkpoint never waits for very many.
_BATCH_BYTES = 16 * 2**20  # Those that wait share their syncs, up to this size.


class Logged(NamedTuple):
    """A medium on its way to the run folder. `when` is the time of its `log`, and `at` another step to show it at."""

    step: int
    name: str
    medium: Medium
    when: float
    at: int | None = None

    def encode(self, number: int) -> EncodedMedium:
        metadata = medium_metadata(number, self.when, self.medium.caption, self.at)
        return EncodedMedium(self.step, self.name, self.medium.kind, metadata, self.medium.encode())


class MediaWriter:
    """`guard` may refuse a write by raising. After one failure nothing more is written, and every call raises it."""

    def __init__(self, artifacts: ArtifactWriter, guard: Callable[[], None]) -> None:
        self._artifacts = artifacts
        self._guard = guard
        self._waiting: deque[tuple[Logged, int]] = deque()  # Each stays here until it is durable.
        self._waiting_bytes = 0
        self._done = 0
        self._newest: dict[str, tuple[int, int]] = {}  # By name, its step and its number in that step.
        self._error: BaseException | None = None
        self._is_closing = False
        self._change = threading.Condition()
        self._thread: threading.Thread | None = None

    def add(self, logged: Logged, first_number: int = 0) -> None:
        """It waits only while too much is waiting already. A name's media in a step count from `first_number`."""
        with self._change:
            self._change.wait_for(lambda: self._waiting_bytes < MAX_WAITING_BYTES or self._error)
            self._raise_error()
            if self._thread is None:  # Most runs log no media.
                self._thread = threading.Thread(target=self._work, name="milepost-media", daemon=True)
                self._thread.start()
            step, last = self._newest.get(logged.name, (None, 0))
            number = last + 1 if step == logged.step else first_number
            self._newest[logged.name] = logged.step, number
            self._waiting.append((logged, number))
            self._waiting_bytes += _cost(logged)
            self._change.notify_all()

    def sync(self) -> None:
        """Return once all that have been added so far are durable."""
        with self._change:
            added = self._done + len(self._waiting)
            self._change.wait_for(lambda: self._done >= added or self._error)
            self._raise_error()

    def close(self) -> None:
        with self._change:
            self._is_closing = True
            self._change.notify_all()
        self.sync()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _work(self) -> None:
        try:
            while self._write_batch():
                pass
        except BaseException as error:
            with self._change:
                self._error = error
                self._change.notify_all()

    def _write_batch(self) -> bool:
        """Returns whether there was one."""
        batch = []
        size = 0
        with self._change:
            self._change.wait_for(lambda: self._waiting or self._is_closing)
            for logged, number in self._waiting:
                batch.append((logged, number))
                size += _cost(logged)
                if size >= _BATCH_BYTES:
                    break
        if not batch:
            return False
        encoded = [one for one in (_encode(*entry) for entry in batch) if one is not None]
        self._guard()
        self._artifacts.add_media(encoded)
        with self._change:
            for _ in batch:
                self._waiting.popleft()
            self._waiting_bytes -= size
            self._done += len(batch)
            self._change.notify_all()
        return True


def _cost(logged: Logged) -> int:
    return max(logged.medium.nbytes, _LEAST_BYTES)


def _encode(logged: Logged, number: int) -> EncodedMedium | None:
    """The value was checked when it was made, so this is a lack of memory or the like. It must not end training."""
    try:
        with delaying_children():
            return logged.encode(number)
    except Exception as error:
        logger.warning(f"the {logged.medium.kind} {logged.name!r} of step {logged.step} is not stored: {error!r}")
        return None
