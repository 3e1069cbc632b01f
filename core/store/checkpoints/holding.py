"""Keeping a checkpoint from being pruned while another process reads it.

The reader has a shared lock on the file. That needs no write access, and ends with the reader, however it ends.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from milepost.core.store.checkpoints.checkpoint_file import rank_file
from milepost.core.store.files import remove_path
from milepost.core.store.lock import try_lock


@contextmanager
def holding(find: Callable[[], Path]) -> Iterator[Path]:
    """The checkpoint that `find` gives, until the block ends. If that is pruned first, `find` is asked again."""
    with ExitStack() as held:
        path = find()
        while not (_lock(path, held, shared=True) and path.exists()):
            gone, path = path, find()
            if path == gone:  # It is missing for good, which the caller will find out.
                break
        yield path


def remove_unless_held(path: Path) -> bool:
    with ExitStack() as held:
        if not _lock(path, held, shared=False):
            return False
        remove_path(path)
    return True


def _lock(path: Path, held: ExitStack, *, shared: bool) -> bool:
    """False only if another process is in the way. Where files cannot be locked, work goes on without."""
    if sys.platform == "win32":  # Its locks keep everyone from reading.
        return True
    with suppress(OSError):
        file = rank_file(path, 0) if path.is_dir() else path
        descriptor = os.open(file, os.O_RDONLY if shared else os.O_RDWR)  # NFS wants the mode to fit the lock.
        held.callback(os.close, descriptor)
        return try_lock(descriptor, shared=shared)
    return True
