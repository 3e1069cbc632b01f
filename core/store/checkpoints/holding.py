"""Keeping a checkpoint from being pruned while another process reads it.

The reader has a shared lock on the file. That needs no write access, and ends with the reader, however it ends.
Where files cannot be locked, it has a lease in the run folder instead, if it may write there.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from milepost.core.store.checkpoints.checkpoint_file import rank_file
from milepost.core.store.files import remove_path, sweep
from milepost.core.store.lease import OwnLease, leases_on
from milepost.core.store.lock import try_lock


@contextmanager
def holding(find: Callable[[], Path]) -> Iterator[Path]:
    """The checkpoint that `find` gives, until the block ends. If that is pruned first, `find` is asked again."""
    with ExitStack() as held:
        path = find()
        while not (_hold(path, held) and path.exists()):
            gone, path = path, find()
            if path == gone:  # It is missing for good, which the caller will find out.
                break
        yield path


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
        descriptor = os.open(file, os.O_RDONLY if shared else os.O_RDWR)  # NFS wants the mode to fit the lock.
        held.callback(os.close, descriptor)
        return try_lock(file, descriptor, shared=shared)
    return None
