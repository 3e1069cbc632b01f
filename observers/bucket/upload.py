"""Bringing a bucket's copy of one run up to date."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from milepost.core.errors import DamageError, NotFoundError, notice
from milepost.core.store import lineage
from milepost.core.store.checkpoint_file import read_meta, verify_checkpoint
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal_reader import OPEN_NAME, SEALED_NAME
from milepost.core.store.records import Attempt, Checkpoint, Retention
from milepost.core.store.retention import expendable, scores_of, unjudged
from milepost.observers.bucket.client import Bucket, OvertakenError
from milepost.observers.bucket.index import (
    Changes,
    ConflictError,
    Entry,
    Index,
    Piece,
    checkpoints_in,
    history_of,
    parts_of,
    read_index,
    relative,
)
from milepost.observers.bucket.local_files import (
    APPEND_ONLY,
    ARTIFACTS_NAME,
    PINS,
    SNAPSHOTS,
    decides_pins,
    progress_of,
    small_files,
)

PIECE_BYTES = 8 * 2**20
# A shorter last piece is sent again with what follows it, so that a growing file does not end up in crumbs.
TAIL_BYTES = 64 * 2**10
_TRIES = 3


class RunUpload:
    """Keep it between calls to `update`, and each call reads only the files that have changed."""

    def __init__(self, path: Path, bucket: Bucket) -> None:
        self._folder, self._bucket = RunFolder(path), bucket
        self._index = Index(self._folder.name, "")
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._passed_over: set[Checkpoint] = set()
        self._verified: dict[Checkpoint, bool] = {}  # Those that wait to be sent, and whether each is finite.
        self._tidy = False  # Whether no update that was cut short can have left pieces behind.

    def update(self, give_way: Callable[[], bool] = lambda: False) -> None:
        """Once `give_way` says so, the older of the unsent checkpoints are left to the next call."""
        for tries_left in reversed(range(_TRIES)):
            try:
                return self._update(give_way)
            except BaseException as error:
                self._stamps, self._tidy = {}, False
                if not (tries_left and isinstance(error, OvertakenError)):
                    raise

    def _update(self, give_way: Callable[[], bool]) -> None:
        folder, bucket = self._folder, self._bucket
        index = read_index(bucket, folder.name, self._index) or Index(folder.name, folder.manifest().uid)
        if index is not self._index:
            self._index, self._stamps, self._tidy = index, {}, False
        attempts = folder.attempts()
        if index.is_ahead_of(folder, history_of(attempts), bucket):
            raise ConflictError(
                f"run {folder.name!r} was continued elsewhere, so {bucket} is ahead of {folder.path}. "
                "A new launch continues from the bucket"
            )
        # One commit each, so that the newest is safe before time is spent on older ones.
        committed = False
        for checkpoint in self._unsent(attempts):
            committed |= self._commit(attempts, checkpoint)
            if give_way():
                break
        if not committed:
            self._commit(attempts, None)

    def _unsent(self, attempts: Sequence[Attempt]) -> list[Checkpoint]:
        sent = checkpoints_in(self._folder, self._index.files())
        unsent = {}
        for checkpoint in set(self._folder.all_checkpoints()) - sent.keys() - self._passed_over:
            if checkpoint in self._verified:
                unsent[checkpoint] = self._verified[checkpoint]
            elif checkpoint.attempt <= attempts[-1].number and (finite := self._examine(checkpoint)) is not None:
                unsent[checkpoint] = finite
        self._verified = unsent
        if unsent:
            self._passed_over.update(self._expendable(attempts, {**sent, **unsent}))
        branch = lineage.branch(attempts)
        wanted = unsent.keys() - self._passed_over
        return sorted(wanted, key=lambda one: (lineage.on_branch(branch, *one.position), one.step), reverse=True)

    def _examine(self, checkpoint: Checkpoint) -> bool | None:
        """Whether it is finite. None if it is gone, or damaged: then it must not displace a good one."""
        try:
            verify_checkpoint(checkpoint.path)
            return bool(read_meta(checkpoint.path).get("finite"))
        except (DamageError, NotFoundError, FileNotFoundError) as error:
            if checkpoint.path.exists():
                notice(f"warning: not sent to {self._bucket}: {error}")
                self._passed_over.add(checkpoint)
            return None

    def _expendable(self, attempts: Sequence[Attempt], finite: Mapping[Checkpoint, bool]) -> list[Checkpoint]:
        policy = Retention(**attempts[-1].retention)
        if policy.keep_last is None:
            return []
        checkpoints = lineage.branch_checkpoints(lineage.branch(attempts), finite)
        scores = scores_of(self._folder, policy.best_metric, checkpoints)
        folder, pinned = self._folder, self._folder.pinned()
        if not decides_pins(folder):
            files = self._index.files()
            pinned = {one.position for one in checkpoints if relative(folder, folder.pin_path(one)) in files}
        spared = pinned | unjudged(folder, policy, checkpoints, scores)
        return expendable(checkpoints, policy, scores, spared, finite.__getitem__)

    def _commit(self, attempts: Sequence[Attempt], checkpoint: Checkpoint | None) -> bool:
        """The checkpoint is read first, so that the snapshots and the journal that are read after it cover it."""
        folder, index = self._folder, self._index
        files = index.files()
        changes: Changes = {}
        if checkpoint is not None:
            changes.update(self._send_whole(checkpoint.path))
            if not changes:
                return False
        snapshots = set(folder.all_ema_snapshots()) - checkpoints_in(folder, files, SNAPSHOTS).keys()
        for snapshot in snapshots - self._passed_over:
            if self._examine(snapshot) is not None:
                changes.update(self._send_whole(snapshot.path))
        changes.update(self._send_small_files(files))
        files = {path: entry for path, entry in {**files, **changes}.items() if entry is not None}
        held, now = checkpoints_in(folder, files), folder.attempts()
        resumable = lineage.branch_checkpoints(lineage.branch(now), held)
        if len(now) != len(attempts) or (not resumable and any(one.saved or one.base for one in now)):
            raise OvertakenError(f"run {folder.name!r} has no checkpoint yet that {self._bucket} could resume from")
        if checkpoint is not None:  # By what the bucket holds, of which this machine may have only a part.
            for one in self._expendable(attempts, held):
                changes.update(dict.fromkeys(parts_of(relative(folder, one.path), files)))
        if changes:
            # Listed before the commit: whoever is still uploading one of these will fail to commit, and start over.
            present = set() if self._tidy else self._bucket.keys_under(f"{folder.name}/data")
            present |= {index.key(path, piece) for path, entry in files.items() for piece in entry.pieces}
            self._index = index.commit(self._bucket, changes, history_of(attempts))
            self._bucket.remove((present | index.keys()) - self._index.keys())
            self._tidy = True
        return True

    def _send_whole(self, path: Path) -> dict[str, Entry]:
        """A checkpoint or a snapshot; nothing if it is gone. Once its files are open, pruning cannot take them."""
        with ExitStack() as stack:
            try:
                paths = sorted(path.glob("rank-*.h5")) if path.is_dir() else [path]
                files = {relative(self._folder, one): stack.enter_context(open(one, "rb")) for one in paths}
                finite = bool(read_meta(path).get("finite"))
            except (DamageError, NotFoundError, FileNotFoundError):
                if path.exists():
                    raise
                return {}
            return {name: Entry(self._send(name, file, ()), finite=finite) for name, file in files.items()}

    def _send_small_files(self, files: Mapping[str, Entry]) -> Changes:
        """What refers to a file is read before it: the list before the artifacts, a head before the sealed blocks."""
        changes: Changes = {}
        for path in [path for path in small_files(self._folder) if path.endswith(f"/{ARTIFACTS_NAME}")]:
            changes.update(self._send_changed([path], files))
        paths = set(small_files(self._folder))
        for path in sorted(paths):
            if path.endswith(f"/{OPEN_NAME}"):
                changes.update(self._send_changed([path, path.removesuffix(OPEN_NAME) + SEALED_NAME], files))
            elif not path.endswith((f"/{ARTIFACTS_NAME}", f"/{SEALED_NAME}")):
                with suppress(FileNotFoundError):
                    changes.update(self._send_changed([path], files))
        lacking = [path for path in files if path.startswith(f"{PINS}/") and path not in paths]
        return changes | dict.fromkeys(lacking if decides_pins(self._folder) else ())

    def _send_changed(self, paths: Sequence[str], files: Mapping[str, Entry]) -> Changes:
        first = self._folder.path / paths[0]
        status = first.stat()
        stamp, known = (status.st_ino, status.st_size, status.st_mtime_ns), self._stamps.get(paths[0])
        if stamp == known:
            return {}
        changes: Changes = {}
        progress = progress_of(first)
        if progress >= files.get(paths[0], Entry(())).progress:
            for path in paths:
                old = files.get(path, Entry(())).pieces
                with open(self._folder.path / path, "rb") as file:
                    trusted = known is not None and Path(path).name in APPEND_ONLY
                    entry = Entry(self._send(path, file, _still_valid(file, old, trusted)), progress)
                if entry != files.get(path):
                    changes[path] = entry
            self._stamps[paths[0]] = stamp
        return changes

    def _send(self, path: str, file: BinaryIO, kept: Sequence[Piece]) -> tuple[Piece, ...]:
        """Send what follows `kept`, up to the size that the file has now."""
        pieces, size = list(kept), os.fstat(file.fileno()).st_size
        start = sum(piece.size for piece in pieces)
        if pieces and start < size and pieces[-1].size < TAIL_BYTES:
            start = pieces.pop().offset

        def objects() -> Iterator[tuple[str, bytes]]:
            file.seek(start)
            for offset in range(start, size, PIECE_BYTES):
                data = file.read(min(PIECE_BYTES, size - offset))
                pieces.append(Piece.of(offset, data))
                yield self._index.key(path, pieces[-1]), data

        self._bucket.write_many(objects())
        return tuple(pieces)


def _still_valid(file: BinaryIO, pieces: Sequence[Piece], trusted: bool) -> Sequence[Piece]:
    """The leading pieces that the file still has. If it is `trusted` only to have grown, the last is proof enough."""
    for number in range(max(len(pieces) - 1, 0) if trusted else 0, len(pieces)):
        file.seek(pieces[number].offset)
        if not pieces[number].matches(file.read(pieces[number].size)):
            return pieces[:number]
    return pieces
