"""Waiting for other ranks for as long as they live, however long their work takes."""

import atexit
import ctypes
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from milepost.core.errors import MilepostError
from milepost.core.notices import EVERY_RANK, logger

BEAT_SECONDS = 5.0
SILENT_BEATS = 60  # Generous, since a library that holds the GIL stops a rank's pulse too.
_BEATS_BEFORE_NOTICE = 120


class Pulse:
    """A thread counts this rank's beats in the store. The first rank listens to all others, and they to the first.

    A process that dies closes its sockets, which gloo reports at once. This is for a machine that freezes or vanishes.
    """

    def __init__(self, store: "dist.Store", rank: int, size: int) -> None:
        self._store = store
        self._key = f"pulse/{rank}"
        others = range(1, size) if rank == 0 else [0]
        self._heard = dict.fromkeys(others, b"")  # The last count of each.
        self._lost: int | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="milepost-pulse", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(1)  # A thread that comes back from torch while Python is exiting aborts the process.

    def wait(self, work: Any, group: Any) -> None:
        """Until `work`, a collective of `group`, is done. It fails if a rank is gone."""
        try:
            if not _ends_within_a_beat(work):
                self._wait_long(work)
        except BaseException:
            if not work.is_completed():  # The group's destructor would wait for it, and the process never exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
            raise
        work.wait()  # For its error.

    def _wait_long(self, work: Any) -> None:
        # Beats are counted, not seconds, so that a job that was suspended as a whole goes on.
        beats = 0
        last_news: dict[int, tuple[bytes, int]] = {}
        while self._lost is None:
            if _ends_within_a_beat(work):
                return
            beats += 1
            if beats == _BEATS_BEFORE_NOTICE:
                logger.info("still waiting for other ranks, which are alive", extra=EVERY_RANK)
            for rank, count in self._heard.items():
                if rank not in last_news or last_news[rank][0] != count:
                    last_news[rank] = count, beats
                elif beats - last_news[rank][1] >= SILENT_BEATS:
                    self._lost = rank
        raise MilepostError(
            f"rank {self._lost} has given no sign of life for {SILENT_BEATS * BEAT_SECONDS:g} s. "
            "Its machine, or the one with torch's store, has frozen or is gone"
        )

    def _beat(self) -> None:
        keys = [f"pulse/{rank}" for rank in self._heard]
        with suppress(RuntimeError):  # The store may have gone with its host.
            self._store.add(self._key, 1)
            while not self._stopping.wait(BEAT_SECONDS):
                self._store.add(self._key, 1)
                if self._store.check(keys):
                    self._heard = dict(zip(self._heard, self._store.multi_get(keys), strict=True))


def _ends_within_a_beat(work: Any) -> bool:
    with suppress(RuntimeError):  # gloo's work goes on after this timeout.
        work.wait(timedelta(seconds=BEAT_SECONDS))
    return work.is_completed()
