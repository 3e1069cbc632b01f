"""Keeping a checkpoint from being pruned, and a run from being renamed or removed, while another process reads it.

The reader has a shared lock on the file, which for a run is its run.json. That needs no write access, and ends with the
reader, however it ends. Where files cannot be locked, it has a lease in the run folder instead, if it may write there.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from milepost.core.errors import UsageError
from milepost.core.store.checkpoints.checkpoint_file import rank_file
from milepost.core.store.files import remove_path, sweep
from milepost.core.store.lease import OwnLease, leases_on
from milepost.core.store.lock import try_lock

_MANIFEST = "run.json"
_READERS_SECONDS = 3.0  # For so long they are waited for, since a board reads every run again and again.


class LeavingError(UsageError):
    """Another process is renaming or removing the run."""


@contextmanager
def holding(find: Callable[[], Path]) -> Iterator[Path]:
    """The checkpoint that `find` gives, until the block ends. If that is pruned first, `find` is asked again."""
    with ExitStack() as held:
        path = find()
        while not (_hold(path, held) and path.exists()):
            gone = path
            path = find()
            if path == gone:  # It is missing for good, which the caller will find out.
                break
        run = path.resolve().parent.parent
        if (run / "attempts").is_dir():
            with suppress(LeavingError):  # The caller will find out that it is gone.
                held.enter_context(holding_run(run))
        yield path


@contextmanager
def holding_run(run: Path, *, may_lease: bool = True) -> Iterator[None]:
    """A lease costs a file and a thread, which is too much for one who reads every run."""
    with ExitStack() as held:
        has_flock = _lock(run / _MANIFEST, held, shared=True)
        if has_flock is False:
            raise LeavingError(f"run {run.name!r} is being renamed or removed")
        if has_flock is None and may_lease:
            with suppress(OSError):
                held.callback(OwnLease(run, _MANIFEST).release)
        yield


@contextmanager
def excluding_readers(run: Path) -> Iterator[None]:
    deadline = time.monotonic() + _READERS_SECONDS
    while True:
        with ExitStack() as held:
            is_free = _lock(run / _MANIFEST, held, shared=False) is not False
            if is_free and not any(lease.looks_live() for lease in leases_on(run, _MANIFEST)):
                yield
                return
        if time.monotonic() > deadline:
            raise UsageError(
                f"run {run.name!r} is being read, as by a replay, an export, a sync, or a fork or a student "
                "that is starting. Try again once that is done"
            )
        time.sleep(0.05)


def remove_unless_held(path: Path) -> bool:
    """Whether it is gone. `path` lies in a run's folder of checkpoints or of snapshots."""
    with ExitStack() as held:
        if _lock(path, held, shared=False) is False:
            return False
        for lease in leases_on(path.parent.parent, path.name):
            if lease.looks_live():
                return False
            lease.revoke()
        is_folder = path.is_dir()
        remove_path(path)
    if is_folder:
        sweep(path.parent)  # On NFS, the file that was opened for the lock has kept its folder.
    return not path.exists()


def _hold(path: Path, held: ExitStack) -> bool:
    """False only if the checkpoint is being removed."""
    has_flock = _lock(path, held, shared=True)
    if has_flock is not None:
        return has_flock
    real = path.resolve()
    run = real.parent.parent
    if (run / "attempts").is_dir():  # Nothing prunes a checkpoint that lies in no run.
        with suppress(OSError):
            held.callback(OwnLease(run, real.name).release)
    return True


def _lock(path: Path, held: ExitStack, *, shared: bool) -> bool | None:
    """As `try_lock`."""
    if sys.platform == "win32":  # Its locks keep everyone from reading.
        return None
    with suppress(OSError):
        file = rank_file(path, 0) if path.is_dir() else path
        mode = os.O_RDONLY if shared else os.O_RDWR  # NFS wants the mode to fit the lock.
        descriptor = os.open(file, mode)
        held.callback(os.close, descriptor)
        return try_lock(file, descriptor, shared=shared)
    return None
