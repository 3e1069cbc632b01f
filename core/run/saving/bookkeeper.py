"""What the first rank does around each write: syncing points, keeping the attempt's record, and pruning."""

import math
from collections.abc import Sequence
from contextlib import suppress

from milepost.core.errors import MilepostError
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.guard import Guarding
from milepost.core.run.launch import Launch
from milepost.core.run.saving.disk_space import DiskWatch
from milepost.core.run.saving.pruner import Pruner
from milepost.core.store.files import sync_folder, writing
from milepost.core.store.records import COMPLETED, AttemptRecord, Position


class Bookkeeper:
    def __init__(
        self, launch: Launch, files: AttemptFiles, earlier: Sequence[AttemptRecord], guarding: Guarding | None
    ) -> None:
        self._launch = launch
        self._files = files
        self._pruner = Pruner(files.folder.path, launch.retention, earlier, files.record)
        self._guarding = guarding
        self._disk = DiskWatch(files.folder, launch)
        self._is_uncommitted = False  # Whether the last save has begun to write, and has not come to its commit.

    @property
    def journal_rows(self) -> int:
        return self._files.journal.rows

    def expect(self, first: int, last: int) -> None:
        if last > first:
            self._files.create()  # A finished run is being extended.
        self._disk.expect(first, last)

    def before_commit(self, position: Position, is_autosave: bool) -> None:
        files = self._files
        files.create()
        self._is_uncommitted = True
        late_saves = files.record.late_saves
        if self._has_passed_milestone(files.saved_step or 0, position.step):
            late_saves = [*late_saves, position.step]
        files.saved_step = position.step  # Before the sync, so that no point of this step falls between the two.
        files.sync()
        # A step may be saved again, and then on request.
        autosaves = [step for step in files.record.autosaves if step != position.step]
        if is_autosave:
            autosaves.append(position.step)
        sound_step = None if self._guarding is None else self._guarding.sound_step
        files.update_with_counts(autosaves=autosaves, late_saves=late_saves, sound_step=sound_step)
        self._pruner.expect(position, files.record)

    def _has_passed_milestone(self, previous: int, step: int) -> bool:
        """Whether a save that `keep_every` wanted was due after the previous one, and before this."""
        every = self._launch.save_every
        kept_every = self._launch.retention.keep_every
        if not every or not kept_every:
            return False
        period = math.lcm(every, kept_every)
        return (step - 1) // period > previous // period

    def after_commit(self, position: Position, is_autosave: bool) -> None:
        files = self._files
        self._is_uncommitted = False
        files.update(saved=True)
        with writing(files.folder.path / "checkpoints"):
            files.lock.confirm()
            self._pruner.prune(files.record)
        if not is_autosave:
            self._disk.after_save(position, self._pruner.count)

    def tidy(self) -> None:
        """At the end, with no save under way: remove what a reader or the guard has held, and a failed save's part."""
        record = self._files.record
        is_behind = self._pruner.is_behind or (record.sound_step is not None and record.status == COMPLETED)
        if not (is_behind or self._is_uncommitted):
            return
        with suppress(MilepostError, OSError):  # The attempt has its status by now, and `gc` can do the same.
            self._files.lock.confirm()
            if is_behind:
                self._pruner.prune(record)
            self._files.folder.tensor_files.remove_unneeded()

    def before_snapshot(self) -> None:
        self._files.flush()  # Whoever reads a snapshot checks it against the logged betas.
        folder = self._files.folder.ema_snapshots_path
        with writing(folder):
            self._files.lock.confirm()
            if not folder.is_dir():
                folder.mkdir()
                sync_folder(folder.parent)
