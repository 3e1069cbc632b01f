"""Checkpoints that go to the run folder: copied on the training thread, written and committed behind it."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from milepost.core.checkpoint.once import StoreOnce
from milepost.core.checkpoint.snapshot import Snapshot, Snapshotter
from milepost.core.checkpoint.state import frozen_paths, parameter_paths
from milepost.core.checkpoint.write_sharded import write_together
from milepost.core.ranks.group import ALONE, Ranks
from milepost.core.run.launch import Launch
from milepost.core.run.saving.background import BackgroundWriter
from milepost.core.run.saving.bookkeeper import Bookkeeper
from milepost.core.run.saving.policy import SavePolicy
from milepost.core.run.saving.run_state import RunState
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Position


class SaveListener(Protocol):
    """Is called on the training thread."""

    def before_copy(self, step: int) -> None: ...
    def after_copy(self, step: int) -> None: ...
    def after_commit(self, step: int, path: Path) -> None: ...


class _Copy(NamedTuple):
    position: Position
    snapshot: Snapshot
    parameters: list[Any]  # The paths of the tensors that must be finite for a resume to take it.
    seconds: float
    is_autosave: bool


class _Write(NamedTuple):
    position: Position
    done: Future[None]


class SavedCheckpoints:
    """The checkpoints of attempt `number`, which began at `base`. Every rank has one; the first has the bookkeeper."""

    def __init__(
        self,
        launch: Launch,
        folder: RunFolder,
        state: RunState,
        ranks: Ranks,
        background: BackgroundWriter,
        *,
        number: int,
        base: Position | None,
        bookkeeper: Bookkeeper | None,
        listener: SaveListener | None,
    ) -> None:
        self.state = state
        self.policy = SavePolicy(launch.save_every, launch.save_minutes, launch.clock)
        self.saved_step = None if base is None else base.step
        self.durable_step = self.saved_step
        self.stall = 0.0
        self._launch = launch
        self._folder = folder
        self._ranks = ranks
        self._writing_ranks = ranks.in_background
        self._number = number
        self._durable = base
        self._bookkeeper = bookkeeper
        self._listener = listener
        self._saves = 0  # A step may be saved again, and a mirror must be able to tell which is the later.
        self._held: _Copy | None = None
        self._in_flight: _Write | None = None
        self._snapshot_written: Future[None] | None = None
        # Each keeps the buffers of its last copy, so the write of that copy must be over before it takes the next.
        self._checkpoint_buffers = Snapshotter()
        self._snapshot_buffers = Snapshotter()
        self._background = background
        self._once = StoreOnce(folder.checkpoints_path, self.saved_step) if launch.store_once else None

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    @property
    def is_writing(self) -> bool:
        return self._in_flight is not None

    @property
    def has_news(self) -> bool:
        return self._in_flight is not None and self._in_flight.done.done()

    def expect(self, first: int, last: int) -> None:
        if self._bookkeeper is not None:
            self._bookkeeper.expect(first, last)

    def copy(self, step: int, capture: Callable[[], Mapping[Any, Any]], *, autosave: bool, together: bool) -> None:
        clock = self.policy.clock
        started = clock()
        self._collect()
        self.drop_copy()  # Its buffers are about to be overwritten, maybe only in part.
        copying_since = clock()
        if self._listener is not None:
            self._listener.before_copy(step)
        sift = None
        if self._once is not None:
            sift = partial(self._once.sift, frozen=frozen_paths(self.state.objects))
        ranks = self._ranks if together else ALONE
        snapshot = self._checkpoint_buffers.take(capture(), ranks, sift)
        parameters = parameter_paths(self.state.objects)
        now = clock()
        self._held = _Copy(Position(self._number, step), snapshot, parameters, now - copying_since, autosave)
        self.saved_step = step
        self.stall += now - started
        if self._listener is not None:
            self._listener.after_copy(step)

    def drop_copy(self) -> None:
        if self._held is not None:
            self._held = None
            self.saved_step = self.durable_step  # A copy is only taken when no write is in flight.

    def release(self, covers_until: float, on_news: Callable[[], None]) -> None:
        held = self._held
        assert held is not None
        self._held = None
        self._saves += 1
        meta = {**self._describe(held.position), "save_number": self._saves, "covers_until": covers_until}
        self.policy.note_save(self.policy.clock(), held.seconds)
        commit = partial(self._commit, held, meta, self._snapshot_written)
        self._in_flight = _Write(held.position, self._background.submit(commit))
        self._in_flight.done.add_done_callback(lambda _: on_news())

    def poll(self) -> None:
        if self.has_news:
            self._collect()

    def wait(self) -> None:
        self._collect()
        self._wait_for_snapshot()

    def save_snapshot(self, step: int, state: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        self._wait_for_snapshot()
        position = Position(self._number, step)
        snapshot = self._snapshot_buffers.take(state, self._ranks)
        write = partial(self._write_snapshot, position, snapshot, {**self._describe(position), **meta})
        self._snapshot_written = self._background.submit(write)

    def close(self) -> None:
        # They are as large as the state, and after the guard has gone back, the next attempt has its own.
        self._checkpoint_buffers = Snapshotter()
        self._snapshot_buffers = Snapshotter()
        if self._bookkeeper is not None and not self.is_writing:  # A second stop signal does not wait for a write.
            self._bookkeeper.tidy()

    def _describe(self, position: Position) -> dict[str, Any]:
        """What a stored state says about itself. The first rank's words count."""
        durable = self._durable
        parent = None if durable is None else durable._asdict()
        journal_rows = 0 if self._bookkeeper is None else self._bookkeeper.journal_rows
        meta = {
            **position._asdict(),
            "run": self._folder.name,
            "method": self._launch.method,
            "config": self._launch.config,
            "parent": parent,
            "journal_rows": journal_rows,
        }
        if self._launch.classes:
            meta["classes"] = self._launch.classes
        return meta

    def _collect(self) -> None:
        """Wait for the save in flight and announce it, or raise its failure."""
        write = self._in_flight
        if write is None:
            return
        failure = write.done.exception()
        self._in_flight = None  # Only now, since a stop signal may end the wait.
        if failure is not None:
            self.saved_step = self.durable_step
            raise failure
        if self._listener is not None:
            self._listener.after_commit(write.position.step, self._folder.checkpoint_path(write.position))

    def _wait_for_snapshot(self) -> None:
        if self._snapshot_written is not None:
            self._snapshot_written.result()

    # The rest runs on the background thread.

    def _commit(self, held: _Copy, meta: dict[str, Any], snapshot_written: Future[None] | None) -> None:
        def prepare() -> None:
            meta["finite"] = held.snapshot.all_finite(held.parameters)
            # No resume repeats the steps before a checkpoint, so their snapshots and points must be on disk first.
            if snapshot_written is not None:
                snapshot_written.result()
            if self._bookkeeper is not None:
                self._bookkeeper.before_commit(held.position, held.is_autosave)

        self._writing_ranks.each(prepare)
        started = self.policy.clock()
        path = self._folder.checkpoint_path(held.position)
        write_together(path, held.snapshot, meta, self._writing_ranks, self._once)
        if self.policy.is_automatic:
            self.policy.note_save(started, held.seconds, self.policy.clock() - started)
        self._durable = held.position
        self.durable_step = held.position.step
        if self._bookkeeper is not None:
            self._bookkeeper.after_commit(held.position, held.is_autosave)

    def _write_snapshot(self, position: Position, snapshot: Snapshot, meta: dict[str, Any]) -> None:
        def prepare() -> None:
            if self._bookkeeper is not None:
                self._bookkeeper.before_snapshot()

        self._writing_ranks.each(prepare)
        write_together(self._folder.ema_snapshot_path(position), snapshot, meta, self._writing_ranks)
