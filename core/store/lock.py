"""The lock that lets one process hold a run, and that ends when the process dies, however it dies.

The kernel's `flock` tells of a death at once, but not every machine has it on every file system. So a holder also
has a lease, which decides wherever one of the two sides cannot lock.
"""

import errno
import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

from milepost.core.errors import WriteError
from milepost.core.store.lease import Lease, OwnLease, leases_on

# With these options, Lustre and NFS grant a lock that other machines know nothing of.
_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
_MAX_TIES = 20

_held: set["RunLock"] = set()
_locks_locally: dict[int, bool] = {}  # By device.

if sys.platform == "win32":
    import msvcrt

    def _lock_file(descriptor: int, shared: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock_file(descriptor: int, shared: bool) -> None:
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)

    def _forget_in_child() -> None:
        for lock in list(_held):
            lock.release()

    # A forked data worker shares the lock, and would keep a killed trainer's run looking alive.
    # Lock libraries neither do this nor let a reader look at a lock without write access.
    os.register_at_fork(after_in_child=_forget_in_child)


def try_lock(path: Path, descriptor: int, *, shared: bool) -> bool | None:
    """Lock an open file. False if another process is in the way; None if no lock here holds across machines."""
    try:
        _lock_file(descriptor, shared)
    except OSError as error:
        if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
            return False
        return None  # Lustre says ENOSYS, NFS ENOLCK, others EOPNOTSUPP or a number that has no name.
    device = os.fstat(descriptor).st_dev
    if device not in _locks_locally:
        _locks_locally[device] = not _LOCAL_LOCKS.isdisjoint(_mount_options(path))
    return None if _locks_locally[device] else True


@contextmanager
def appending(file: BinaryIO) -> Iterator[bool]:
    """Keep other processes from appending to an open file meanwhile. Gives False where no lock can do that."""
    if sys.platform == "win32":  # Its locks keep everyone from reading.
        yield False
        return
    while (is_locked := try_lock(Path(file.name), file.fileno(), shared=False)) is False:
        time.sleep(0.01)
    try:
        yield bool(is_locked)
    finally:
        with suppress(OSError):  # To close the file would not do, if a child has been forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


def _mount_options(path: Path) -> list[str]:
    try:
        options = {Path(mount.mountpoint): mount.opts for mount in psutil.disk_partitions(all=True)}
    except OSError:  # There is no /proc.
        return []
    return next((options[folder].split(",") for folder in path.resolve().parents if folder in options), [])


class RunLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._lease: OwnLease | None = None

    def acquire(self, patience: float = 1.0) -> bool:
        """Take the lock. Waits `patience` seconds, since a reader that looks at it holds it for an instant.

        Without `flock`, it also waits out the lease of a holder that was killed on another machine.
        """
        deadline = time.monotonic() + patience
        ties = 0
        while True:
            is_ours: bool | None = None
            try:
                is_ours = self._try()
            finally:
                if not is_ours:
                    self.release()
            if is_ours:
                return True
            if is_ours is None and ties < _MAX_TIES:  # However impatient both are, one of two must get it.
                ties += 1
            elif time.monotonic() >= deadline:
                return False
            time.sleep(0.02 + secrets.randbelow(60) / 1000)  # Unevenly, or two launches would tie again.

    def _try(self) -> bool | None:
        """None if it was a tie, or the folder has changed meanwhile."""
        folder = self._path.parent
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self)
        has_flock = try_lock(self._path, self._descriptor, shared=False)
        if has_flock is False:
            return False
        # A launch that gave up removes its folder, and the lock on a removed file guards nothing.
        if not self._is_at_path(self._descriptor):
            return None
        for lease in self._leases():
            if lease.proves_live(flock_is_free=bool(has_flock)):
                return False
            lease.revoke()
        try:
            self._lease = OwnLease(folder, self._path.name, has_flock=bool(has_flock))
        except FileNotFoundError:
            return None
        except OSError:
            if not has_flock:  # With it, `milepost gc` must still work on a disk that is too full for a lease.
                raise
        # Each shows its lease before it looks for others, so of two at once, at least one sees the other.
        own = None if self._lease is None else self._lease.path
        if any(lease.path != own for lease in self._leases()) or not self._is_at_path(self._descriptor):
            return None
        return True

    def _is_at_path(self, descriptor: int) -> bool | None:
        """Whether the open file is the one that others would lock. None if there is none."""
        try:
            return os.path.samestat(os.stat(self._path), os.fstat(descriptor))
        except FileNotFoundError:
            return None

    def confirm(self) -> None:
        """Raise if another process has got the lock after all. Call it before each write to the run.

        A lock cannot keep its folder from being removed or moved, and a new run may then take the name.
        And without `flock`, a holder that stalls for long is taken for dead.
        """
        descriptor = self._descriptor
        lease = self._lease
        if descriptor is None:
            return
        folder = str(self._path.parent)
        is_ours = self._is_at_path(descriptor)
        if is_ours is None:  # Any other launch would have made one. Cleaners of scratch disks remove old files.
            return
        if not is_ours:
            raise WriteError(errno.ESTALE, "another run has taken this folder's place", folder)
        # Another thread may be releasing the lease just now.
        if lease is not None and not lease.renew() and self._lease is lease:
            raise WriteError(errno.ESTALE, "another process has taken this one for dead, and taken over", folder)

    def release(self) -> None:
        lease = self._lease
        if lease is not None:
            self._lease = None
            lease.release()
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
            has_flock = try_lock(self._path, descriptor, shared=True)
        finally:
            os.close(descriptor)
        if has_flock is False:
            return True
        return any(lease.looks_live(flock_is_free=bool(has_flock)) for lease in self._leases())

    def _leases(self) -> list[Lease]:
        return leases_on(self._path.parent, self._path.name)
