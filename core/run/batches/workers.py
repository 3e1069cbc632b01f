"""DataLoader workers that live exactly as long as the training process needs them."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import connection, resource_tracker, util
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

from milepost.core.run.signals import STOP_SIGNALS


class Workers:
    """Processes that compute `dataset[request]` for each request, in order."""

    def __init__(self, dataset: Dataset[Any], requests: Iterable[Any], count: int, pin_memory: bool) -> None:
        loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=requests,
            num_workers=count,
            collate_fn=_unchanged,
            pin_memory=pin_memory,
            worker_init_fn=_set_up_worker,
            generator=torch.Generator(),  # Or the loader would draw its base seed from the global generator.
        )
        with _stop_signals_blocked():
            self._results = cast(Any, iter(loader))
            for worker in self._results._workers:
                worker.terminate = worker.kill  # How torch ends a worker that is stuck.
            # At exit, multiprocessing sends SIGTERM to its children and waits for ever, so ours must be gone by then.
            # Its finalizers also run in processes that skip atexit; atexit runs before torch disables its shutdown.
            self._stop = util.Finalize(self, self._results._shutdown_workers, exitpriority=100)
            atexit.register(self._stop)

    def __next__(self) -> Any:
        return next(self._results)

    def close(self) -> None:
        self._stop()
        atexit.unregister(self._stop)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Workers inherit the mask, which covers them until they have replaced our handlers and torch's."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    if (multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "spawn":
        resource_tracker.ensure_running()  # Starting it unblocks signals, so that must not happen below.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _unchanged(batch: Any) -> Any:
    return batch


def _set_up_worker(worker_id: int) -> None:
    # A terminal or a scheduler sends these to the whole process group, and the trainer needs data to finish its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, name="parent-watch", daemon=True).start()


def _exit_with_parent() -> None:
    # torch looks only every five seconds, and only between batches; meanwhile a worker holds the parent's open files.
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    # The sentinel tells at once, unless another child of the parent keeps it open.
    while not connection.wait([parent.sentinel], timeout=0.2) and os.getppid() == parent_id:
        pass
    os._exit(0)
