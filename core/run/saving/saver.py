"""Writing checkpoints in the background, one at a time."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from milepost.core.checkpoint.snapshot import Snapshot, Snapshotter


class Saver:
    """`copy` takes the state now; `start` hands that copy to a thread, once its step has logged its last point."""

    def __init__(self) -> None:
        self._snapshotter = Snapshotter()
        self._held: Snapshot | None = None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def holding(self) -> bool:
        return self._held is not None

    @property
    def writing(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def done(self) -> bool:
        """Whether a save has ended that nobody has waited for yet."""
        return self._thread is not None and not self._thread.is_alive()

    def copy(self, state: Mapping[Any, Any]) -> None:
        self.wait()
        self._held = None  # Its buffers are about to be overwritten, maybe only in part.
        self._held = self._snapshotter.take(state)

    def start(self, commit: Callable[[Snapshot], None]) -> None:
        snapshot, self._held = self._held, None
        self._thread = threading.Thread(target=self._run, args=(commit, snapshot), name="milepost-save", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Return once the save in flight is durable, or raise what kept it from that."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self, commit: Callable[[Snapshot], None], snapshot: Snapshot) -> None:
        try:
            commit(snapshot)
        except BaseException as error:
            self._error = error
