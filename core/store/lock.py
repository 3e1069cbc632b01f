"""The lock that lets one trainer hold a run. The kernel frees it when the process dies, however it dies."""

import errno
import os
import sys
import time
from pathlib import Path

from milepost.core.errors import WriteError

_held: set["RunLock"] = set()

if sys.platform == "win32":
    import msvcrt

    def try_lock(descriptor: int, *, shared: bool) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

else:
    import fcntl

    def try_lock(descriptor: int, *, shared: bool) -> bool:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _forget_in_child() -> None:
        for lock in list(_held):
            lock.release()

    # A forked data worker shares the lock, and would keep a killed trainer's run looking alive.
    # Lock libraries neither do this nor let a reader look at a lock without write access.
    os.register_at_fork(after_in_child=_forget_in_child)


class RunLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def acquire(self, patience: float = 1.0) -> bool:
        """Take the lock. Waits `patience` seconds, since a reader that looks at it holds it for an instant."""
        deadline = time.monotonic() + patience
        while True:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            _held.add(self)
            # A launch that gave up removes its folder, and the lock on a removed file guards nothing.
            if try_lock(self._descriptor, shared=False) and os.fstat(self._descriptor).st_nlink:
                return True
            self.release()
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)

    def confirm(self) -> None:
        """Raise if the path now leads to another lock. Call it before each write to the run.

        A lock cannot keep its folder from being removed or moved, and a new run may then take the name.
        """
        descriptor = self._descriptor
        if descriptor is None:
            return
        try:
            is_ours = os.path.samestat(os.stat(self._path), os.fstat(descriptor))
        except FileNotFoundError:  # Any other launch would have made one. Cleaners of scratch disks remove old files.
            return
        if not is_ours:
            raise WriteError(errno.ESTALE, "another run has taken this folder's place", str(self._path.parent))

    def release(self) -> None:
        if self._descriptor is not None:
            _held.discard(self)
            os.close(self._descriptor)
            self._descriptor = None

    def is_held(self) -> bool:
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            return not try_lock(descriptor, shared=True)
        finally:
            os.close(descriptor)
