"""DataLoader workers that live exactly as long as the training process needs them."""

import atexit
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import connection, resource_tracker, util
from typing import Any, Self, cast

import torch
from torch.utils.data import DataLoader, get_worker_info

from milepost.core.run.batches.fetching import Fetcher, Request
from milepost.core.run.signals import STOP_SIGNALS


class Workers:
    """Iterates a loader that has workers. They outlast a stop signal, and never their parent."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        set_up = loader.worker_init_fn
        loader.worker_init_fn = partial(_set_up_worker, set_up)
        try:
            with _stop_signals_blocked(loader.multiprocessing_context):
                self._results = cast(Any, iter(loader))
                for worker in self._results._workers:
                    worker.terminate = worker.kill  # How torch ends a worker that is stuck.
                # At exit, multiprocessing sends SIGTERM to its children and waits for ever, so ours must be gone then.
                # Its finalizers also run in processes that skip atexit; atexit runs before torch disables its shutdown.
                self._stop = util.Finalize(self, self._results._shutdown_workers, exitpriority=100)
                atexit.register(self._stop)
        finally:
            loader.worker_init_fn = set_up

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._results)

    def stop_asking(self) -> None:
        """The pass ends with the batches that the workers have been asked for."""
        self._results._sampler_iter = iter(())

    def close(self) -> None:
        self._stop()
        atexit.unregister(self._stop)


class FetchingWorkers:
    """Processes that turn requests into batches, in order. `options` are those of `DataLoader`."""

    def __init__(self, fetcher: Fetcher, count: int, **options: Any) -> None:
        self._requests = _Requests()
        self._workers: Workers | None = None
        self._loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=self._requests,
            num_workers=count,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Or the loader would draw its base seed from the global generator.
            **options,
        )

    def fetch(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Only persistent workers can be asked again."""
        self._requests.waiting = iter(requests)
        if self._workers is None:
            self._workers = Workers(self._loader)
        else:
            iter(self._loader)  # That sets its one iterator back to the start.
        return self._workers

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()


def worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    names = ("pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    return {name: getattr(loader, name) for name in (*names, "persistent_workers")}


class _Requests:
    waiting: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.waiting


@contextmanager
def _stop_signals_blocked(context: Any) -> Iterator[None]:
    """Workers inherit the mask, which covers them until they have replaced our handlers and torch's."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    method = (context or multiprocessing).get_start_method(allow_none=True)
    if (method or multiprocessing.get_all_start_methods()[0]) == "spawn":
        resource_tracker.ensure_running()  # Starting it unblocks signals, so that must not happen below.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _unchanged(batch: Any) -> Any:
    return batch


def _set_up_worker(scripts_own: Callable[[int], None] | None, worker_id: int) -> None:
    # A terminal or a scheduler sends these to the whole process group, and the trainer needs data to finish its step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_with_parent, name="parent-watch", daemon=True).start()
    info = get_worker_info()
    if info is not None and isinstance(info.dataset, Fetcher):
        object.__setattr__(info, "dataset", info.dataset.dataset)  # The script looks for its own there. It is frozen.
    if scripts_own is not None:
        scripts_own(worker_id)


def _exit_with_parent() -> None:
    # torch looks only every five seconds, and only between batches; meanwhile a worker holds the parent's open files.
    parent = multiprocessing.parent_process()
    parent_id = os.getppid()
    assert parent is not None
    # The sentinel tells at once, unless another child of the parent keeps it open.
    while not connection.wait([parent.sentinel], timeout=0.2) and os.getppid() == parent_id:
        pass
    os._exit(0)
