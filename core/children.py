"""Keeping the script from forking a child, such as a DataLoader's worker, while one of our threads holds a lock.

The child would have the lock but not the thread, and wait for ever. Python takes one for each module that it imports,
and torch takes some in the first call of each operator. h5py and `logging` look after their own.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# This imports `logging` first. The hook that is registered last runs first, so a block may log while a fork waits.
from milepost.core.notices import logger

_PATIENCE_SECONDS = 10.0

_gate = threading.RLock()  # A fork holds it, so that no block begins meanwhile.
_blocks: dict[int, threading.Event] = {}  # By thread, the end of its block.


@contextmanager
def delaying_children() -> Iterator[None]:
    """`os.fork` in other threads waits for this block. It must be short, and wait for no thread, device or server."""
    thread = threading.get_ident()
    if thread in _blocks:
        yield
        return
    ended = threading.Event()
    try:
        with _gate:
            _blocks[thread] = ended
        yield
    finally:
        _blocks.pop(thread, None)
        ended.set()


def _close_gate() -> None:
    _gate.acquire()
    for thread, ended in _blocks.copy().items():
        if thread != threading.get_ident() and not ended.wait(_PATIENCE_SECONDS):
            logger.debug(f"a child process is forked although thread {thread} is still busy")


def _open_gate() -> None:
    with suppress(RuntimeError):  # A signal's exception may have kept `_close_gate` from taking it.
        _gate.release()


def _forget_in_child() -> None:
    global _gate
    _gate = threading.RLock()
    _blocks.clear()


if os.name == "posix":
    os.register_at_fork(before=_close_gate, after_in_parent=_open_gate, after_in_child=_forget_in_child)
