"""The writer that restores and saves checkpoints. On every rank but the first, that is all there is to do."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from milepost.core.checkpoint.snapshot import Snapshot
from milepost.core.checkpoint.state import parameter_paths
from milepost.core.checkpoint.write_sharded import write_together
from milepost.core.ranks.group import reminding
from milepost.core.run.opening.launch import Launch
from milepost.core.run.saving.cadence import saves_automatically, seconds_to_next_save
from milepost.core.run.saving.origin import Origin, Start, load_start
from milepost.core.run.saving.saver import Saver
from milepost.core.run.signals import Stopped
from milepost.core.run.writer import Adapter, Writer
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import check_run_name
from milepost.core.store.records import Position


class SavingWriter(Writer):
    def __init__(self, launch: Launch, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(launch.name, clock)
        self.folder = RunFolder(launch.root / check_run_name(launch.name))
        self.path = self.folder.path
        self._launch = launch
        self.before_commit: Callable[[], None] = lambda: None  # Awaits files that no checkpoint may overtake.
        self.number: int | None = None  # The attempt's, once it is recorded.
        self._saver = Saver()
        self._saved_step: int | None = None
        self._save_due = clock() + seconds_to_next_save(launch)
        self._copy_seconds = 0.0
        self._is_autosave = False  # Whether nobody asked for the newest copy.
        self._durable: Position | None = None  # The newest checkpoint on disk.
        self._unannounced: Position | None = None
        self._saves = 0  # A step may be saved again, and a mirror must be able to tell which is the later.
        # After this gather every rank has read the run as it was, before the first one changes it.
        self._token = self.ranks.gather(uuid.uuid4().hex)[0]
        self._take_run()
        self.has_history = self.ranks.once(lambda: bool(self.folder.all_checkpoints()))

    def begin(
        self,
        state: Mapping[Any, Any],
        *,
        adapt: Adapter | None = None,
        arithmetic: Mapping[str, Any] | None = None,
        strategies: Sequence[str] = (),
    ) -> None:
        super().begin(state)
        origin = None
        if start := self.ranks.once(self._find_start):
            with ExitStack() as closing:
                origin = found = load_start(self.name, start, state, self.ranks, closing)
                forking = found.position.attempt in start.inherited
                self.ranks.each(lambda: self._restore(found, adapt, forking=forking))
            self._saved_step, self._durable = self.step, origin.position
        self.number = self.ranks.once(lambda: self._begin_attempt(origin, arithmetic or {}, strategies))

    def save(self) -> None:
        self._require_open()
        if self._log_step < self._first_step:
            return  # Set-up code that runs again after a resume: the state has long moved on.
        self._copy()
        if not self._in_step:
            self._write_now()
        if self._in_set_up:
            self._saved_step = None  # Step 0 is saved again when set-up is over.

    def _holds_copy(self) -> bool:
        return self._saver.holding

    def _copy(self) -> None:
        started, self._idle_until = self._clock(), 0
        self._collect()
        copying_since = self._clock()
        if self.listener:
            self.listener.before_copy(self.step)
        self._saver.copy(self._capture())
        now = self._clock()
        self._saved_step = self.step
        self._is_autosave = False
        self._copy_seconds = now - copying_since
        self._save_due = now + seconds_to_next_save(self._launch, self._copy_seconds)
        self.stall += now - started
        if self.listener:
            self.listener.after_copy(self.step)

    def _write_now(self) -> None:
        if self.ranks.size > 1:
            with reminding("waiting for the other ranks. Each must call run.wait(), and run.save() outside a step"):
                self._agree("write")
            self.exchange_points()
        self._release()

    def wait(self) -> None:
        self._require_open()
        self._write_now()
        self._collect()

    def ensure_saved(self) -> None:
        if self._saved_step != self.step:
            self.save()
        self.wait()

    def _take_run(self) -> None:
        """While the first rank claims the run, it may need all of them to re-execute steps."""
        while (job := self.ranks.once(lambda: None)) is not None and self._launch.reach is not None:
            source, position, target = job
            self._launch.reach(RunFolder(source), position, target)

    def _find_start(self) -> Start | None:
        raise NotImplementedError("only the first rank looks")

    def _begin_attempt(self, origin: Origin | None, arithmetic: Mapping[str, Any], strategies: Sequence[str]) -> int:
        raise NotImplementedError("only the first rank records")

    def _save_is_overdue(self) -> bool:
        if saves_automatically(self._launch) and self._saver.writing:
            return False  # Waiting for a slow disk would cost more than an autosave may.
        return self._clock() >= self._save_due

    def _between_steps(self, last: int, overdue: bool) -> None:
        if self._saver.done:
            self._collect()
        if self._saved_step == self.step and not self._saver.holding:
            self.exchange_points()  # This step's checkpoint went ahead of them, so no resume would log them again.
        every = self._launch.save_every
        if self._saved_step != self.step:
            if self._saved_step is None or self.step == last or (every and self.step % every == 0):
                self.save()
            elif overdue and self._log_step >= self._first_step:
                self._copy()
                self._is_autosave = saves_automatically(self._launch)
        self._release()
        if self._pool is None and self._unannounced is None:
            self._idle_until = min(last, self.step - self.step % every + every) if every else last

    def _release(self) -> None:
        """Let the held copy be written, now that its step has no more points to log."""
        if self._saver.holding and self.number is not None and self._saved_step is not None:
            self.exchange_points()
            self._unannounced = position = Position(self.number, self._saved_step)
            self._saves += 1
            meta = {**self.describe(position), "save_number": self._saves}
            self._saver.start(partial(self._commit, position, meta, parameter_paths(self._state)))

    def describe(self, position: Position) -> dict[str, Any]:
        """What a stored state says about itself. The first rank's words count."""
        return {**position._asdict(), "run": self.name, "method": self._launch.method, "config": self._launch.config}

    def _commit(self, position: Position, meta: dict[str, Any], parameters: list[Any], snapshot: Snapshot) -> None:
        """Runs on the saver's thread."""
        ranks = self.ranks.lane("checkpoints")
        ranks.each(self.before_commit)
        ranks.each(partial(self._prepare_commit, position))
        path = self.folder.checkpoint_path(position)
        started = self._clock()
        write_together(path, snapshot, {**meta, "finite": snapshot.all_finite(parameters)}, ranks)
        if saves_automatically(self._launch):
            self._save_due = started + seconds_to_next_save(self._launch, self._copy_seconds, self._clock() - started)
        self._durable = position

    def _prepare_commit(self, position: Position) -> None:
        """Make all that the checkpoint covers durable."""

    def _collect(self) -> None:
        """Wait for the save in flight and announce it, or raise its failure."""
        position, self._unannounced = self._unannounced, None
        try:
            self._saver.wait()
        except Exception:
            self._saved_step = self._durable.step if self._durable else None
            raise
        if position is not None and self.listener:
            self.listener.after_commit(position.step, self.folder.checkpoint_path(position))

    def _close(self, error: BaseException | None) -> None:
        if self.number is not None:
            self._settle(error)

    def _settle(self, error: BaseException | None) -> None:
        """Bring to disk what is sound. After an exception that is no new state, only a copy taken before it."""
        if error is None:
            self._in_step = False
            self._agree("leave")
            self.ensure_saved()
            if number := self.ranks.highest(self._signals.received or 0)[0]:
                raise Stopped(number)
        elif not (isinstance(error, Stopped) and error.at_once):
            try:
                self.wait_after_failure()
            finally:
                for row in self._pool.salvage(self._token) if self._pool else ():
                    self._record_row(row)

    def wait_after_failure(self) -> None:
        if self.ranks.size == 1:  # The other ranks know nothing of the failure, and would never join a new save.
            self._release()
        self._collect()
