"""Bringing a bucket's copy of one run up to date."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from milepost.core.errors import DamageError, NotFoundError
from milepost.core.store import lineage
from milepost.core.store.checkpoints.checkpoint_file import read_meta, verify_checkpoint
from milepost.core.store.checkpoints.holding import holding
from milepost.core.store.checkpoints.tensor_files import needed_by
from milepost.core.store.records import DEAD, RUNNING, AttemptRecord, Checkpoint, Retention
from milepost.core.store.upkeep.known_mirrors import note_mirror, noted_removals
from milepost.core.store.upkeep.verification import altered_records, records_without_checksum, refuse_altered
from milepost.observers.outlets.bucket.client import Bucket, OvertakenError
from milepost.observers.outlets.bucket.index import (
    Changes,
    ConflictError,
    Entry,
    Index,
    Piece,
    changed,
    checkpoints_in,
    history_of,
    parts_of_all,
    read_index,
    relative,
    tensor_path,
)
from milepost.observers.outlets.bucket.local_files import SNAPSHOTS, pins_taken_off, save_number
from milepost.observers.outlets.bucket.remote_copy import BucketCopy, is_intact_in
from milepost.observers.outlets.bucket.removal import dispensable, not_retained, pinned_in, remove
from milepost.observers.outlets.bucket.small_files import SmallFiles, send_pieces
from milepost.observers.outlets.followed import FollowedFolder

HEARTBEAT_SECONDS = 30.0
_TRIES = 3
_COMMIT_SECONDS = 2.0  # Older checkpoints that are sent within this time share a commit.


class RunUpload:
    """Keep it between calls to `update`, and each call reads only the files that have changed."""

    def __init__(self, path: Path, bucket: Bucket) -> None:
        self._folder = FollowedFolder(path)
        self._bucket = bucket
        self._index = Index(self._folder.name, "")
        self._small_files = SmallFiles(self._folder.path, bucket)
        self._passed_over: set[Checkpoint] = set()
        self._settled: set[Checkpoint] = set()  # They are in the bucket, and will not be saved again.
        self._newest_attempt = 0  # When those were judged.
        self._damaged: list[str] = []
        self._verified: dict[Checkpoint, bool] = {}  # Those that wait to be sent, and whether each is finite.
        self._kept_waiting: set[Checkpoint] = set()  # Those of them that an earlier update verified.
        self._judged: dict[Checkpoint, Entry] = {}  # What the bucket held when removals were last followed.
        self._intact: set[str] = set()  # The tensor files that were examined. That may outlast their checkpoint.
        self._sound: dict[str, Entry] = {}  # By name, the tensor files that were sent from here, or read back.
        self._tidy = False  # Whether no update that was cut short can have left pieces behind.
        self._status = DEAD  # As the update found it, before it read any file to send.

    @property
    def damage(self) -> list[str]:
        """What has been found damaged, and has replaced nothing in the bucket."""
        return [
            *dict.fromkeys(self._damaged),
            *(message for found in self._small_files.damage.values() for message in found),
        ]

    def update(self, give_way: Callable[[], bool] = lambda: False) -> None:
        """Once `give_way` says so, the older of the unsent checkpoints are left to the next call."""
        for tries_left in reversed(range(_TRIES)):
            try:
                return self._update(give_way)
            except BaseException as error:
                self._forget()
                if not (tries_left and isinstance(error, OvertakenError)):
                    raise

    def _forget(self) -> None:
        """What was sent may not count: an update was cut short, or another process has written."""
        self._small_files = SmallFiles(self._folder.path, self._bucket)
        self._settled.clear()
        self._tidy = False

    def _update(self, give_way: Callable[[], bool]) -> None:
        folder = self._folder
        bucket = self._bucket
        index = read_index(bucket, folder.name, self._index) or Index(folder.name, folder.manifest().uid)
        attempts = folder.attempts()
        self._status = attempts[-1].status
        if index.is_ahead_of(folder, history_of(attempts), bucket):
            raise ConflictError(
                f"run {folder.name!r} was continued elsewhere, so {bucket} is ahead of {folder.path}. "
                "A new launch continues from the bucket"
            )
        if index is not self._index:
            self._check_unaltered(index)
            self._index = index
            self._forget()
            note_mirror(folder.path, str(bucket))
        # The newest has a commit of its own, so that it is safe before time is spent on older ones.
        unsent = deque(self._unsent(attempts))
        patience = 0.0
        committed = False
        while unsent:
            changes = self._send_some(unsent, patience, give_way)
            if changes:
                self._commit(attempts, changes)
                committed = True
                patience = _COMMIT_SECONDS
            if give_way():
                break
        if not committed:
            self._commit(attempts, {})
        self._beat()
        self._follow_removals()
        for path, note in pins_taken_off(folder).items():
            if path not in self._index.files():  # From now on such a pin is a new one, from another machine.
                note.unlink(missing_ok=True)

    def _send_some(self, unsent: deque[Checkpoint], seconds: float, give_way: Callable[[], bool]) -> Changes:
        """At least one is taken from `unsent`."""
        changes: Changes = {}
        end = time.monotonic() + seconds
        while True:
            checkpoint = unsent.popleft()
            # A backlog or an outage may last for hours, and damage may come in that time.
            if checkpoint not in self._kept_waiting or self._examine(checkpoint) is not None:
                changes.update(self._send_whole(checkpoint.path, changes))
            if not unsent or time.monotonic() >= end or give_way():
                return changes

    def _beat(self) -> None:
        """Tell readers that the run is live, if no commit has lately; or that it no longer is.

        It is also called between the pieces of a checkpoint, which may take minutes to send.
        """
        index = self._index
        heartbeat = self._heartbeat()
        if heartbeat is None or index.heartbeat is None:
            is_due = heartbeat != index.heartbeat
        else:
            is_due = abs(heartbeat - index.heartbeat) >= HEARTBEAT_SECONDS
        if is_due and index.stored is not None:
            self._index = replace(index, heartbeat=heartbeat).commit(self._bucket, {}, index.history)

    def _heartbeat(self) -> float | None:
        if self._status == DEAD:  # This may be a fetched copy of a run that goes on elsewhere.
            return self._index.heartbeat
        return time.time() if self._status == RUNNING else None

    def _check_unaltered(self, index: Index) -> None:
        if index.stored is None or not records_without_checksum(self._folder):
            return
        with TemporaryDirectory() as scratch:
            try:
                copy = BucketCopy(self._bucket, index, Path(scratch))
                given = copy.manifest(), copy.attempts(), copy.all_artifacts()
            except DamageError:
                return  # The bucket has nothing good to lose.
        refuse_altered(altered_records(self._folder, *given), self._bucket)

    def _unsent(self, attempts: Sequence[AttemptRecord]) -> list[Checkpoint]:
        if attempts[-1].number != self._newest_attempt:  # The guard may have gone back to one that was expendable.
            self._newest_attempt = attempts[-1].number
            self._passed_over.clear()
            self._settled.clear()
        present = self._folder.all_checkpoints()
        sent = checkpoints_in(self._folder, self._index.files())
        # An attempt saves again only the step at which it is.
        last_step = max((one.step for one in present if one.attempt >= attempts[-1].number), default=0)
        unsent = {}
        for checkpoint in set(present) - self._settled - self._passed_over:
            if checkpoint in sent and save_number(checkpoint.path) <= sent[checkpoint].progress:
                if checkpoint.attempt < attempts[-1].number or checkpoint.step < last_step:
                    self._settled.add(checkpoint)
                continue
            if checkpoint in self._verified:
                unsent[checkpoint] = self._verified[checkpoint]
            elif checkpoint.attempt <= attempts[-1].number:
                finite = self._examine(checkpoint)
                if finite is not None:
                    unsent[checkpoint] = finite
        self._kept_waiting = set(self._verified)
        self._verified = unsent
        if not unsent:
            return []
        waiting = {one: Entry((), finite=finite) for one, finite in unsent.items()}
        self._passed_over.update(self._expendable(attempts, sent | waiting))
        wanted = unsent.keys() - self._passed_over
        on_branch = set(_on_branch(attempts, wanted))
        return sorted(wanted, key=lambda one: (one in on_branch, one.step), reverse=True)

    def _examine(self, checkpoint: Checkpoint) -> bool | None:
        """Whether it is finite. None if it is gone, or damaged: then it must not displace a good one."""
        try:
            verify_checkpoint(checkpoint.path, self._intact)
            return bool(read_meta(checkpoint.path).get("finite"))
        except NotFoundError:  # If it was saved again, the next update finds the new one.
            return None
        except (DamageError, OSError) as error:
            if not checkpoint.path.exists():
                return None
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise  # It says nothing about the checkpoint, which the next update tries again.
            self._damaged.append(str(error))
            self._passed_over.add(checkpoint)
            return None

    def _expendable(self, attempts: Sequence[AttemptRecord], held: Mapping[Checkpoint, Entry]) -> list[Checkpoint]:
        folder = self._folder
        notes = set(pins_taken_off(folder).values())
        taken_off = {one.position for one in held if notes and folder.unpinned_path(one) in notes}
        pinned = folder.pinned() | (pinned_in(folder, self._index) - taken_off)
        return not_retained(folder, attempts, Retention(**attempts[-1].retention), held, pinned)

    def _follow_removals(self) -> None:
        """What was removed here while the bucket was out of reach, or still needed it."""
        folder = self._folder
        noted = noted_removals(folder.path)
        if not noted:
            return
        held = checkpoints_in(folder, self._index.files())
        unwanted = [one for one in held if one.position in noted and not one.path.exists()]
        if not unwanted or held == self._judged:  # Judging may take a download.
            return
        removable = dispensable(self._bucket, self._index, folder, unwanted, verify=True)
        if removable:
            self._index = remove(self._bucket, self._index, folder, removable)
        self._judged = held

    def _commit(self, attempts: Sequence[AttemptRecord], checkpoints: Changes) -> None:
        """The checkpoints were read first, so that the snapshots and the journal that are read here cover them."""
        folder = self._folder
        index = self._index
        changes = dict(checkpoints)
        snapshots = set(folder.all_ema_snapshots())
        if snapshots:
            snapshots -= checkpoints_in(folder, index.files(), SNAPSHOTS).keys()
        for snapshot in snapshots - self._passed_over:
            if self._examine(snapshot) is not None:
                changes.update(self._send_whole(snapshot.path, changes))
        small, attempts = self._send_small_files(attempts)
        changes.update(small)
        files = changed(index.files(), changes)
        held = checkpoints_in(folder, files)
        if not any(_on_branch(attempts, held)) and lineage.has_saved(attempts):
            raise OvertakenError(f"run {folder.name!r} has no checkpoint yet that {self._bucket} could resume from")
        if checkpoints:  # By what the bucket holds, of which this machine may have only a part.
            units = {relative(folder, one.path) for one in self._expendable(attempts, held)}
            changes.update(dict.fromkeys(parts_of_all(units, files)))
        if not changes:
            return
        # Listed before the commit: whoever is still uploading one of these will fail to commit, and start over.
        present: set[str] = set()
        if not self._tidy:
            present = self._bucket.keys_under(f"{folder.name}/data")
        latest = replace(self._index, heartbeat=self._heartbeat())
        self._index = latest.commit(self._bucket, changes, history_of(attempts))
        replaced = {path: index.entry(path) for path in changes}
        unused = self._index.lacked_keys(index, files) | self._index.lacked_keys(index, replaced)
        if present:
            unused |= present - self._index.keys()
        self._bucket.remove(unused)
        self._tidy = True

    def _send_small_files(self, attempts: Sequence[AttemptRecord]) -> tuple[Changes, list[AttemptRecord]]:
        """Returns the attempts that they are of. The guard may have begun another while a checkpoint was sent."""
        for _ in range(_TRIES):
            changes = self._small_files.send(self._index)
            now = self._folder.attempts()
            if len(now) == len(attempts):
                return changes, now
            attempts = now
            self._status = now[-1].status
            self._forget()
        raise OvertakenError(f"run {self._folder.name!r} begins attempts faster than {self._bucket} takes them")

    def _send_whole(self, path: Path, sent: Changes) -> dict[str, Entry]:
        """A checkpoint or a snapshot; nothing if it is gone or just replaced. `sent` waits for the same commit."""
        progress = save_number(path)
        try:
            with ExitStack() as stack:
                paths = [path]
                if path.is_dir():
                    paths = sorted(path.glob("rank-*.h5"))
                # All are opened first, since pruning cannot take open files; except on NFS, from another machine.
                files = {relative(self._folder, one): stack.enter_context(open(one, "rb")) for one in paths}
                finite = bool(read_meta(path).get("finite"))
                needs = {relative(self._folder, one): tuple(sorted(needed_by(one))) for one in paths}
                if save_number(path) != progress:
                    return {}  # The ranks' files may be of two saves.
                names = {name for own in needs.values() for name in own if tensor_path(name) not in sent}
                entries = self._send_tensors(path, names)
                for name, file in files.items():
                    entries[name] = Entry(self._send_large(name, file), progress, finite, needs[name])
                return entries
        except (DamageError, NotFoundError, OSError):
            if path.exists() and save_number(path) == progress:
                raise
            self._tidy = False  # Some of its pieces may have been sent.
            return {}

    def _send_tensors(self, checkpoint: Path, names: set[str]) -> dict[str, Entry]:
        """Those that the bucket lacks. What an earlier launch sent is read back once, before more is built on it."""
        unsure = [name for name in sorted(names) if self._sound.get(name) != self._index.entry(tensor_path(name))]
        if not unsure:
            return {}
        entries = {}
        # They are too many to keep open. If pruning took one, all would be sent again, and maybe never arrive.
        with holding(lambda: checkpoint):
            for name in unsure:
                path = tensor_path(name)
                if is_intact_in(self._bucket, self._index, path):
                    self._sound[name] = self._index.entry(path)
                else:
                    entries[path] = self._send_tensor(name)
                    self._sound[name] = entries[path]
        return entries

    def _send_tensor(self, name: str) -> Entry:
        files = self._folder.tensor_files
        if not files.is_intact(name):  # It may be long since it was examined.
            self._intact.discard(name)
            self._verified.clear()
            raise DamageError(f"{files.path / name} is missing or damaged")
        with open(files.path / name, "rb") as file:
            return Entry(self._send_large(tensor_path(name), file))

    def _send_large(self, path: str, file: BinaryIO) -> tuple[Piece, ...]:
        size = os.fstat(file.fileno()).st_size
        return send_pieces(self._bucket, self._index, path, file, size, before_each=self._beat)


def _on_branch(attempts: Sequence[AttemptRecord], checkpoints: Iterable[Checkpoint]) -> Iterator[Checkpoint]:
    spans = {segment.attempt: segment for segment in lineage.branch(attempts)}
    return (one for one in checkpoints if one.attempt in spans and spans[one.attempt].holds(one.attempt, one.step))
