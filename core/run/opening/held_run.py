"""Taking hold of a run folder: creating, forking, rewinding or resuming it."""

import os
import shlex
import socket
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from milepost.core.errors import DamageError, NotFoundError, UsageError
from milepost.core.notices import logger
from milepost.core.run.launch import Launch
from milepost.core.run.opening.foreign import refuse_foreign
from milepost.core.run.opening.resuming import is_new_rewind, resumable_attempts
from milepost.core.run.saving.origin import Start
from milepost.core.store import lineage
from milepost.core.store.checkpoints.checkpoint_file import verify_checkpoint
from milepost.core.store.checkpoints.holding import holding, holding_run
from milepost.core.store.checkpoints.tensor_files import TensorFiles
from milepost.core.store.files import copy_path, remove_leftovers, remove_path, sweep, sync_folder, writing
from milepost.core.store.folder import CREATING_NAME, MANIFEST_NAME, RunFolder
from milepost.core.store.history.inheritance import Forkable, inherit
from milepost.core.store.journal.journal_writer import seal_abandoned
from milepost.core.store.labels import LabelLog, given_in
from milepost.core.store.record_files import write_record
from milepost.core.store.records import (
    COMPLETED,
    AttemptRecord,
    Checkpoint,
    Incident,
    JournalId,
    Manifest,
    Parent,
    Position,
)
from milepost.core.store.references import find_fork_point, find_position


class RunIsLiveError(UsageError):
    """Another process holds the run."""


class HeldRun:
    """The lock on the run folder at `path`, and all that must be settled before an attempt can be recorded in it."""

    def __init__(self, launch: Launch, path: Path) -> None:
        self.folder = RunFolder(path, warn=False)
        self.lock = self.folder.lock
        self.attempts: list[AttemptRecord] = []  # Those before this launch. A fork has its parent's.
        self.rewind: str | None = None  # What this launch rewinds to, unless an earlier one has done that.
        self._launch = launch
        self._wanted: Position | None = None
        self._new: Manifest | None = None
        refuse_foreign(self.folder)
        with writing(self.folder.path):
            if not self.lock.acquire(launch.lock_seconds):
                raise RunIsLiveError(f"run {path.name!r} is live{self._holder()}, and a run has one writer at a time")
            try:
                if self.folder.exists():
                    self._resume()
                else:
                    self._create()
            except BaseException:
                self.release()
                raise

    def attempt(self, number: int) -> AttemptRecord:
        return next(attempt for attempt in self.attempts if attempt.number == number)

    def start(self) -> Start | None:
        """Where this launch continues. None only if the run is new, or was stopped before it had saved anything."""
        if not self.attempts:
            return None
        inherited = {attempt.number for attempt in self.attempts if attempt.inherited_from is not None}
        if self._wanted is not None:
            checkpoint = Checkpoint(*self._wanted, self.folder.checkpoint_path(self._wanted))
            return Start([checkpoint], chosen=True, inherited=inherited)
        checkpoints = lineage.branch_checkpoints(lineage.branch(self.attempts), self.folder.all_checkpoints())
        if not checkpoints and not lineage.has_saved(self.attempts):
            return None
        last_sound = self.attempts[-1].goes_back_to
        if last_sound is not None:
            checkpoints = [one for one in checkpoints if one.step <= last_sound] or checkpoints[:1]
        return Start(checkpoints, inherited=inherited)

    def incidents_at(self, base: Position | None) -> list[Incident]:
        """Those that an attempt from `base` takes over. A rewind leaves the later ones behind, with their decisions."""
        if base is None:
            return []
        return [one for one in self.attempts[-1].incidents if self._wanted is None or one.step <= base.step]

    def sound_step_at(self, base: Position | None) -> int:
        """The last step that is beyond doubt for an attempt from `base`."""
        if base is None:
            return 0
        return min(self.attempts[-1].sound_step or 0, base.step)

    def move_on(self) -> None:
        """This launch has had an attempt, so the next is a plain resume."""
        newest, _ = self.folder.newest_attempt()
        if not self.attempts or newest.number > self.attempts[-1].number:  # The earlier ones no longer change.
            self.attempts = [*self.attempts, newest]
        self.rewind = None
        self._wanted = None
        self._new = None

    @property
    def is_complete_unsaved(self) -> bool:
        """Whether it has completed without a checkpoint. Even a launch with a state need not redo its points."""
        return bool(self.attempts) and self.attempts[-1].status == COMPLETED and not lineage.has_saved(self.attempts)

    def last_counted(self) -> Position | None:
        """The last step, if the script has counted the steps itself. A launch without a state goes on from there."""
        if not self.attempts or self._wanted is not None:
            return None
        last = self.attempts[-1]
        if not last.loopless and self.folder.step_of(last):
            return None
        # A script that never left step 0 has not shown how it counts. In format 1, none without a loop ever left it.
        if not (last.loopless or self.folder.metric_names() or self.folder.media()):
            return None
        media = [one.step for one in self.folder.artifact_index(last).artifacts if one.is_medium]
        return Position(last.number, max([self.folder.step_of(last), *media]))

    def publish(self) -> None:
        """Make a new run visible, now that it has an attempt."""
        if self._new is not None:
            with writing(self.folder.path):
                write_record(self.folder.path / MANIFEST_NAME, self._new.to_record())
                (self.folder.path / CREATING_NAME).unlink()
                sync_folder(self.folder.path.parent)

    def release(self) -> None:
        """A new run that never got an attempt leaves nothing behind."""
        if (self.folder.path / CREATING_NAME).exists() and not self.folder.exists():
            with suppress(OSError):
                self.lock.confirm()
                self._clear()  # The mark goes last, so that a kill leaves a folder that may still be cleared.
                if not self.folder.path.is_symlink():
                    remove_path(self.folder.path)
        self.lock.release()
        # Only now, since the lock and the mirrors had files open.
        path = self.folder.path
        for place in (path / "checkpoints", self.folder.ema_snapshots_path, path, path.parent):
            sweep(place)

    def _create(self) -> None:
        launch = self._launch
        name = self.folder.name
        if launch.rewind is not None:
            raise NotFoundError(f"there is no run {name!r} in {launch.root} to rewind")
        (self.folder.path / CREATING_NAME).touch()
        self._clear()
        (self.folder.path / "checkpoints").mkdir()
        parent = None
        inputs = launch.inputs
        labels = LabelLog()
        if launch.fork is not None:
            with ExitStack() as held:
                source, self._wanted = self._copy_fork_point(launch.fork, held)
                manifest = source.manifest()
                labels = source.label_log().forked()
                inherit(source, self._wanted, self.folder)
            self.attempts = self.folder.attempts()
            parent = Parent(source.name, manifest.uid, self._wanted.step, launch.fork)
            inputs = manifest.inputs
        labels = self._with_given_labels(labels)
        if labels.marks or launch.fork is not None:  # Else a fork would seem to have the tags of an inherited config.
            self.folder.write_labels(labels)
        self._new = Manifest(uuid.uuid4().hex, name, time.time(), launch.experiment, launch.method, parent, inputs)

    def _copy_fork_point(self, reference: str, held: ExitStack) -> tuple[Forkable, Position]:
        """The parent stays where it is until `held` is closed."""
        found = []

        def find() -> Path:
            source, position = find_fork_point(self._launch.root, reference)
            found.append((source, position))
            if isinstance(source, RunFolder):
                return source.checkpoint_path(position)
            return source.path

        with holding(find):  # The parent may be training, and pruning.
            source, position = found[-1]
            manifest = source.manifest()
            if manifest.method != self._launch.method:
                raise UsageError(f"run {source.name!r} belongs to the experiment {manifest.experiment!r}")
            if isinstance(source, RunFolder):
                held.enter_context(holding_run(source.path))
                self._provide(source, position)
            else:
                _copy_verified(source.path, self.folder.checkpoint_path(position))
        return source, position

    def _resume(self) -> None:
        self.attempts = resumable_attempts(self.folder, self._launch)
        newest = max((checkpoint.attempt for checkpoint in self.folder.all_checkpoints()), default=0)
        if newest > self.attempts[-1].number:  # The next attempt would get its number, and pass for their maker.
            raise DamageError(
                f"{self.folder.record_path(newest)} is missing, but its checkpoints are there. "
                f"Remove them, or bring it back: milepost verify {shlex.quote(self.folder.name)} --repair"
            )
        (self.folder.path / CREATING_NAME).unlink(missing_ok=True)
        (self.folder.path / "checkpoints").mkdir(exist_ok=True)
        remove_leftovers(self.folder.path / "checkpoints")
        remove_leftovers(self.folder.tensor_files.path)
        remove_leftovers(self.folder.ema_snapshots_path)
        for index, attempt in enumerate(self.attempts):
            # In format 1 only checkpoints tell of a journal that has lost its end, and they may be pruned from now on.
            rows = self.folder.promised_rows(attempt)
            if rows != attempt.journal_rows and self.folder.reader(JournalId(attempt.number)).damage:
                self.attempts[index] = replace(attempt, journal_rows=rows)
                self.folder.write_attempt(self.attempts[index])
        seal_abandoned(self.folder.reader(JournalId(self.attempts[-1].number)))
        if is_new_rewind(self.attempts, self._launch.rewind):
            self.rewind = self._launch.rewind
            _, self._wanted = find_position(self._launch.root, f"{self.folder.name}@{self.rewind}")
            self._provide(self.folder, self._wanted)
        self.folder.change_labels(self._with_given_labels, store_implied=True)  # The next record may not imply them.

    def _with_given_labels(self, log: LabelLog) -> LabelLog:
        launch = self._launch
        return log.launched(given_in(launch.config, launch.meta, launch.labels))

    def _provide(self, source: RunFolder, position: Position) -> None:
        """See to it that this run has the checkpoint of a position in `source`."""
        stored = source.checkpoint_path(position)
        target = self.folder.checkpoint_path(position)
        if stored.exists():
            if stored != target:
                _copy_verified(stored, target)
        elif self._launch.reach is not None:
            self._launch.reach(source, position, target)
        else:
            steps = ", ".join(str(checkpoint.step) for checkpoint in source.checkpoints()[-12:])
            raise NotFoundError(f"run {source.name!r} has no checkpoint at step {position.step}. It has: {steps}")

    def check_journal(self, start: Position) -> None:
        if self._new is None and self.folder.reader(JournalId(start.attempt)).damage:
            path = self.folder.attempt_path(start.attempt)
            logger.warning(f"points are missing from {path}. See: milepost verify {self.folder.name} --repair")

    def _clear(self) -> None:
        for name in self.folder.contents() - {CREATING_NAME}:
            remove_path(self.folder.path / name)

    def _holder(self) -> str:
        if not self.folder.exists():
            return ""
        host = self.folder.newest_attempt()[0].host
        if (host.get("pid"), host.get("hostname")) == (os.getpid(), socket.gethostname()):
            return " in this process (end it with run.close())"
        return f" (process {host.get('pid')} on {host.get('hostname')})"


def _copy_verified(checkpoint: Path, target: Path) -> None:
    verify_checkpoint(checkpoint)
    TensorFiles(target.parent).copy_for(checkpoint)
    copy_path(checkpoint, target)
