"""Temporary folders that a kill does not leave behind for good."""

import os
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from milepost.core.store.lock import RunLock

_PREFIX = "milepost-scratch-"


class Scratch:
    """A private folder that lasts as long as this object or its `with` block. The next removes what a kill left."""

    def __init__(self) -> None:
        for left in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            # Its lock is taken just after it is made. Another user's cannot be looked into.
            with suppress(OSError):
                if time.time() - left.stat().st_mtime > 60 and not RunLock(left / "lock").is_held():
                    shutil.rmtree(left)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX))
        lock = RunLock(self.path / "lock")
        lock.acquire()
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *details: object) -> None:
        self._remove()


def _remove(path: Path, lock: RunLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked data worker has a copy of the object.
        lock.release()
        shutil.rmtree(path, ignore_errors=True)
