"""Telling the first rank something that the others may not share, and so without a collective."""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

POLL_SECONDS = 0.5
PATIENCE_SECONDS = 1.0


class Mailbox:
    """Letters go through torch's `store`, where they outlive their senders. Without one, there is no other rank.

    On the first rank, a thread calls `receive` with each, also while the script waits for a rank that is gone.
    """

    def __init__(self, store: Any, key: str, receive: Callable[[Any], object] | None) -> None:
        self._store = store
        self._key = key
        self._receive = receive
        self._read = 0
        self._reading = threading.Lock()
        self._closing = threading.Event()
        self._listener = None
        if store is not None and receive is not None:
            self._listener = threading.Thread(target=self._listen, name="milepost-mailbox", daemon=True)
            self._listener.start()

    def post(self, letter: object) -> None:
        def send() -> None:
            self._store.append(self._key, f"{pickle.dumps(letter).hex()} ")
            self._store.check([self._key])  # `append` alone does not wait for the store.

        _briefly(send)

    def collect(self) -> None:
        """Receive all that has been posted by now."""
        if self._listener is not None and not self._closing.is_set():
            _briefly(self._read_new)

    def close(self) -> None:
        self.collect()
        self._closing.set()
        if self._listener is not None:
            self._listener.join(PATIENCE_SECONDS)

    def _listen(self) -> None:
        with suppress(RuntimeError):  # The store may have gone with its host.
            while not self._closing.wait(POLL_SECONDS):
                self._read_new()

    def _read_new(self) -> None:
        assert self._receive is not None
        with self._reading:
            if self._store.check([self._key]):
                for letter in self._store.get(self._key).split()[self._read :]:
                    self._read += 1
                    self._receive(pickle.loads(bytes.fromhex(letter.decode())))


def _briefly(action: Callable[[], None]) -> None:
    """The store's host may be frozen or gone."""

    def guarded() -> None:
        with suppress(RuntimeError):
            action()

    thread = threading.Thread(target=guarded, name="milepost-letter", daemon=True)
    with suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
        thread.start()
        thread.join(PATIENCE_SECONDS)
