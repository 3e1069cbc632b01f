"""The bucket's copy of a run, fetched piece by piece into a scratch folder."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from milepost.core.errors import DamageError, NotFoundError
from milepost.core.notices import logger
from milepost.core.store.artifacts import INDEX_NAME, ArtifactIndex, IndexReader
from milepost.core.store.checkpoints.checkpoint_file import verify_checkpoint
from milepost.core.store.checkpoints.tensor_files import TensorFiles, needed_by
from milepost.core.store.files import remove_path, replacing, sync_folder, write_file
from milepost.core.store.folder import ATTEMPT_NAME, LABELS_NAME, MANIFEST_NAME, RunFolder
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.labels import LabelLog
from milepost.core.store.records import Artifact, AttemptRecord, Checkpoint, JournalId
from milepost.core.store.upkeep.verification import verify_run_checkpoint
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import (
    Index,
    Piece,
    checkpoints_in,
    parts_of,
    read_index,
    relative,
    tensor_path,
)
from milepost.observers.outlets.bucket.local_files import is_intact, journal_at, save_number


class BucketCopy(RunFolder):
    """Reads as the run does in the bucket. The records are fetched at once, and any other file when it is read."""

    def __init__(self, bucket: Bucket, index: Index, scratch: Path) -> None:
        super().__init__(scratch, warn=False)
        self._bucket = bucket
        self._fetched: dict[str, tuple[Piece, ...]] = {}
        self._read_at: dict[JournalId, object] = {}
        self.follow(index)

    def follow(self, index: Index) -> None:
        """Go on to a later index of the run. What has been fetched is kept as far as it still holds."""
        self.index = index
        self._files = index.files()
        self._current: set[JournalId] = set()  # Those whose readers follow this index.
        for path in self._fetched.keys() - self._files.keys():
            del self._fetched[path]
            remove_path(self.inside(path))
        records = [path for path in self._files if path.rpartition("/")[2] in (MANIFEST_NAME, ATTEMPT_NAME)]
        changed = [path for path in records if self._fetched.get(path) != self._files[path].pieces]
        self.fetch_together(changed)
        for path in changed:
            self.fetch(path)

    def fetch(self, path: str) -> None:
        if path not in self._files:
            return
        target = self.inside(path)
        pieces = self._files[path].pieces
        had = None
        if target.exists():
            had = self._fetched.get(path)
        if had == pieces:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        kept = tuple(old for old, _ in takewhile(lambda pair: pair[0] == pair[1], zip(had or (), pieces, strict=False)))
        self._fetched[path] = kept  # In case this is cut short.
        if kept:
            with open(target, "r+b") as file:
                file.truncate(sum(piece.size for piece in kept))
                file.seek(0, os.SEEK_END)
                _write_pieces(self._bucket, self.index, path, pieces[len(kept) :], file)
        else:
            _fetch_file(self._bucket, self.index, path, target)
        self._fetched[path] = pieces

    def fetch_together(self, paths: Sequence[str]) -> None:
        """The files of one piece among `paths`, many at a time. One that fails is left for `fetch` to explain."""
        single = [path for path in paths if len(self._files[path].pieces) == 1]
        keys = [self.index.key(path, self._files[path].pieces[0]) for path in single]
        for path, data in zip(single, self._bucket.read_many(keys), strict=True):
            if data is not None and self._files[path].pieces[0].matches(data):
                self.inside(path).parent.mkdir(parents=True, exist_ok=True)
                write_file(self.inside(path), data)
                self._fetched[path] = self._files[path].pieces

    def explain(self, message: str) -> str:
        """A message about the scratch folder, as one about the bucket."""
        return message.replace(str(self.path), f"{self._bucket}/{self.index.name}")

    def stored_labels(self) -> LabelLog | None:
        self.fetch(LABELS_NAME)
        return super().stored_labels()

    def artifact_index(self, attempt: AttemptRecord) -> ArtifactIndex:
        self.fetch(relative(self, self.index_path(attempt.number)))
        return super().artifact_index(attempt)

    def open_artifact(self, artifact: Artifact) -> BinaryIO:
        self.fetch(artifact.file)
        return super().open_artifact(artifact)

    def sources_archive(self, attempt: AttemptRecord) -> bytes | None:
        self.fetch(relative(self, self.sources_path(attempt.code.get("digest", ""))))
        return super().sources_archive(attempt)

    def all_checkpoints(self) -> list[Checkpoint]:
        return list(checkpoints_in(self, self._files))

    def _saved_by(self, number: int) -> list[Checkpoint]:
        return sorted((one for one in self.all_checkpoints() if one.attempt == number), key=lambda one: one.step)

    def journals(self) -> list[JournalId]:
        return list(filter(None, (journal_at(path) for path in self._files if path.endswith(OPEN_NAME))))

    def reader(self, journal: JournalId) -> JournalReader:
        if journal in self._current:
            return self._readers[journal]
        paths = [relative(self, self.journal_path(journal) / name) for name in (SEALED_NAME, OPEN_NAME)]
        for path in paths:
            self.fetch(path)
        version = [self._fetched.get(path) for path in paths]
        if self._read_at.get(journal) != version:  # A mended journal has not only grown, so it is read anew.
            self._readers.pop(journal, None)
            self._read_at[journal] = version
        reader = super().reader(journal)
        self._current.add(journal)
        return reader

    def fetch_checkpoint(self, checkpoint: Checkpoint) -> bool:
        intact: set[str] = set()
        # It may lack only tensors, which the bucket can have from other checkpoints.
        with suppress(DamageError, NotFoundError):
            if _fetch_tensors(self._bucket, self.index, checkpoint.path, intact):
                verify_run_checkpoint(checkpoint, intact)
                return True
        return fetch_checkpoint(self._bucket, self.index, checkpoint, intact)


def fetch_checkpoint(bucket: Bucket, index: Index, checkpoint: Checkpoint, intact: set[str]) -> bool:
    """A checkpoint or a snapshot appears whole or not at all, and never replaces a later one, so it needs no lock.

    `intact` is as for `verify_checkpoint`.
    """
    unit = "/".join(checkpoint.path.parts[-2:])
    paths = parts_of(unit, index.files())
    if not paths:
        return False
    hidden = checkpoint.path.with_name(f".{checkpoint.path.name}.{secrets.token_hex(6)}.tmp")
    place = hidden.parent if paths == [unit] else hidden
    place.mkdir(parents=True, exist_ok=True)
    try:
        for path in paths:
            _fetch_file(bucket, index, path, hidden / Path(path).relative_to(unit))
        _fetch_tensors(bucket, index, hidden, intact)  # Only now: a live run removes those that no checkpoint needs.
        verify_checkpoint(hidden, intact)  # The pieces' checksums only tell that they are what was sent.
        # Another launch may have fetched it meanwhile.
        if save_number(checkpoint.path) < save_number(hidden) or not is_intact(checkpoint):
            remove_path(checkpoint.path)
            hidden.rename(checkpoint.path)
        sync_folder(checkpoint.path.parent)
    except DamageError as error:
        message = str(error).replace(str(hidden), f"{bucket}/{index.name}/{unit}")
        logger.warning(f"passing over a damaged checkpoint: {message}")
        return False
    finally:
        remove_path(hidden)
    return True


def _fetch_tensors(bucket: Bucket, index: Index, checkpoint: Path, intact: set[str]) -> bool:
    """Those that a checkpoint on this machine lacks, as far as the bucket has them. Returns whether there was one."""
    tensors = TensorFiles(checkpoint.parent)
    intact &= tensors.names()  # A live run may have pruned some since.
    has_fetched = False
    for name in needed_by(checkpoint) - intact:
        if tensors.is_intact(name):
            intact.add(name)
        elif index.entry(tensor_path(name)).pieces:
            tensors.make_folder()
            _fetch_file(bucket, index, tensor_path(name), tensors.path / name)
            has_fetched = True
    return has_fetched


def fetch_artifact_list(bucket: Bucket, index: Index, path: str, attempt: AttemptRecord) -> list[Artifact]:
    """What is intact of the bucket's copy of an index of artifacts."""
    with TemporaryDirectory() as scratch:
        _fetch_file(bucket, index, path, Path(scratch, INDEX_NAME))
        return IndexReader(Path(scratch, INDEX_NAME)).read(attempt).artifacts


def is_intact_in(bucket: Bucket, index: Index, path: str) -> bool:
    """Whether the bucket has the file as it was sent. This downloads it."""
    pieces = index.entry(path).pieces
    contents = bucket.read_many([index.key(path, piece) for piece in pieces])
    pairs = zip(pieces, contents, strict=True)
    return bool(pieces) and all(data is not None and piece.matches(data) for piece, data in pairs)


def _fetch_file(bucket: Bucket, index: Index, path: str, target: Path) -> None:
    with replacing(target) as temporary, open(temporary, "wb") as file:
        _write_pieces(bucket, index, path, index.entry(path).pieces, file)


def _write_pieces(bucket: Bucket, index: Index, path: str, pieces: Sequence[Piece], file: BinaryIO) -> None:
    """A bad piece is an error, except in a file whose readers lose only its damaged part, and say so."""
    keys = [index.key(path, piece) for piece in pieces]
    name = Path(path).name
    for key, piece, data in zip(keys, pieces, bucket.read_many(keys), strict=True):
        if data is None or not piece.matches(data):
            fault = "is missing" if data is None else "fails its checksum"
            problem = f"{bucket}/{key} {fault}"
            is_replaced = read_index(bucket, index.name, index) != index  # The run is live elsewhere.
            if is_replaced or name not in (INDEX_NAME, OPEN_NAME, SEALED_NAME):
                raise DamageError(problem)
            logger.warning(problem)
            if name == INDEX_NAME:
                data = None
            data = _spoilt(piece.size, data)
        file.write(data)


def _spoilt(size: int, data: bytes | None) -> bytes:
    """Give `data` only if all of it has checksums of its own, which the lines of a format 1 index do not."""
    if data is not None and len(data) == size:
        return data
    return b"\n".rjust(size, b"\0")
