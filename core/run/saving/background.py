"""The thread that writes checkpoints and EMA snapshots, one at a time and in the order in which they were taken."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue


class BackgroundWriter:
    """Unlike a `ThreadPoolExecutor`, it still takes work in `atexit`, and never keeps a stopped process alive."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        threading.Thread(target=self._work, name="milepost-save", daemon=True).start()

    def submit(self, write: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        self._jobs.put((write, done))
        return done

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        for write, done in iter(self._jobs.get, None):
            try:
                write()
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)
            del write  # It holds a copy of the state, which may be the last hold on its buffers.
