"""Reading runs where they lie in a bucket, through a scratch copy of the files that are read."""

import math
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from milepost.core.errors import DamageError, DamageWarning, MilepostError, NewerFormatError, NotFoundError, UsageError
from milepost.core.store.files import remove_path
from milepost.core.store.journal.blocks import Points
from milepost.core.store.journal.journal_reader import OPEN_NAME, JournalReader
from milepost.core.store.labels import LabelLog
from milepost.core.store.names import check_run_name
from milepost.core.store.records import (
    DEAD,
    RUNNING,
    Artifact,
    AttemptRecord,
    Checkpoint,
    JournalId,
    Manifest,
    Parent,
    Position,
)
from milepost.core.store.scratch import Scratch
from milepost.core.store.source import RunSource
from milepost.observers.outlets.bucket.client import Bucket, BucketError
from milepost.observers.outlets.bucket.index import Index, index_key, read_index, relative
from milepost.observers.outlets.bucket.remote_copy import BucketCopy
from milepost.observers.outlets.bucket.removal import pinned_in

# For so long, one look at a run's index serves all reads. A single curve takes several, and a page takes hundreds.
FRESH_SECONDS = 0.5
_NEVER = (-math.inf, 0)  # A look: when it was, and how often this process had written an index by then.
_AT_ONCE = 8

_Result = TypeVar("_Result")


class BucketRuns:
    """The runs under one prefix. Each is kept with what it has fetched."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._scratch = Scratch()
        self._directory = _Directory(bucket)
        self._known: dict[str, BucketRun] = {}

    def sources(self) -> "list[BucketRun]":
        """In the order of their names. It takes one request, and a few for each run that is new."""
        names = self._bucket.folders()
        unsure = [name for name in names if name not in self._known or self._known[name].is_gone]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(self.source, unsure))  # Which also raises what went wrong.
        self._known = {name: self._known[name] for name in names if name in self._known}
        return list(self._known.values())

    def source(self, name: str) -> "BucketRun | None":
        try:
            check_run_name(name)  # Else it could lead to another prefix.
        except UsageError:
            return None
        run = self._known.get(name) or BucketRun(self._bucket, name, self._scratch, self._directory)
        if not run.exists():
            self._known.pop(name, None)
            return None
        self._known[name] = run
        return run


class BucketRun(RunSource):
    """It never fetches a checkpoint, and fetches of a growing file only what is new."""

    def __init__(self, bucket: Bucket, name: str, scratch: Scratch, directory: "_Directory") -> None:
        self._bucket = bucket
        self._name = name
        self._scratch = scratch
        self._directory = directory
        self._lock = threading.RLock()
        self._copy: BucketCopy | None = None
        self._tag: str | None = None  # The index's at the last look.
        self._followed: str | None = None  # That of the index which the copy follows.
        self._looked = _NEVER

    @property
    def name(self) -> str:
        return self._name

    @property
    def bucket_url(self) -> str:
        return str(self._bucket)

    @property
    def is_gone(self) -> bool:
        """As of the last look."""
        return self._tag is None

    def exists(self) -> bool:
        """One that cannot be read does exist, and says why when it is read."""
        try:
            self._read(lambda copy: None)
        except NotFoundError:
            return False
        except BucketError:
            raise
        except MilepostError:
            pass
        return True

    def manifest(self) -> Manifest:
        return self._read(BucketCopy.manifest)

    def name_now(self, other: Parent) -> str | None:
        return self._directory.name_now(other)

    def stored_labels(self) -> LabelLog | None:
        return self._read(BucketCopy.stored_labels)

    def attempts(self) -> list[AttemptRecord]:
        def read(copy: BucketCopy) -> list[AttemptRecord]:
            attempts = copy.attempts()
            if attempts[-1].status == DEAD and copy.index.is_live:  # The copy has no lock that would tell.
                attempts[-1] = replace(attempts[-1], status=RUNNING)
            return attempts

        return self._read(read)

    def outlines(self) -> list[AttemptRecord]:
        return self._read(BucketCopy.outlines)

    def all_checkpoints(self) -> list[Checkpoint]:
        """Their paths say where they are in the bucket, and cannot be opened."""
        place = Path(str(self._bucket), self._name, "checkpoints")
        return [Checkpoint(*one.position, place / one.path.name) for one in self._read(BucketCopy.all_checkpoints)]

    def pinned(self) -> set[Position]:
        return self._read(lambda copy: pinned_in(copy, copy.index))

    def all_artifacts(self) -> list[Artifact]:
        def read(copy: BucketCopy) -> list[Artifact]:
            indexes = [copy.artifact_index(attempt) for attempt in copy.attempts()]
            _warn(copy, (message for index in indexes for message in index.damage), "artifacts")
            return [artifact for index in indexes for artifact in index.artifacts]

        return self._read(read)

    def read_artifact(self, artifact: Artifact) -> bytes:
        return self._read(lambda copy: copy.read_artifact(artifact))

    def sources_archive(self, attempt: AttemptRecord) -> bytes | None:
        return self._read(lambda copy: copy.sources_archive(attempt))

    def journals(self) -> list[JournalId]:
        return sorted(self._read(BucketCopy.journals))

    def names_in(self, journal: JournalId) -> list[str]:
        return self._read_journal(journal, lambda reader: reader.names)

    def points_in(self, journal: JournalId, name: str) -> Points:
        return self._read_journal(journal, lambda reader: reader.points(name))

    def step(self) -> int:
        def read(copy: BucketCopy) -> int:
            newest, _ = copy.newest_attempt()
            if newest.step is None:  # The journal's end tells, so a list of runs need not fetch all of it.
                copy.fetch(relative(copy, copy.attempt_path(newest.number) / OPEN_NAME))
            return copy.step_of(newest, quick=True)

        return self._read(read)

    def progress(self, attempt: AttemptRecord) -> object:
        def read(copy: BucketCopy) -> object:
            paths = (copy.attempt_path(attempt.number) / OPEN_NAME, copy.index_path(attempt.number))
            return [copy.index.entry(relative(copy, path)).progress for path in paths]

        return self._read(read)

    def _read_journal(self, journal: JournalId, take: Callable[[JournalReader], _Result]) -> _Result:
        def read(copy: BucketCopy) -> _Result:
            reader = copy.reader(journal)
            taken = take(reader)
            _warn(copy, reader.damage, "points")
            return taken

        return self._read(read)

    def _read(self, read: Callable[[BucketCopy], _Result]) -> _Result:
        with self._lock:
            while True:
                try:
                    return read(self._current())
                except (DamageError, FileNotFoundError) as error:
                    if self._bucket.tag_of(index_key(self._name)) == self._tag:
                        if self._copy is None:
                            raise DamageError(str(error)) from None
                        raise DamageError(self._copy.explain(str(error))) from None
                self._looked = _NEVER  # The run is live, and has replaced a piece since the last look.

    def _current(self) -> BucketCopy:
        """The copy, following the index as it is now. If that is unchanged, this takes one request without a body."""
        looked_at, swaps = self._looked
        if time.monotonic() - looked_at > FRESH_SECONDS or swaps != Bucket.swaps:
            self._looked = _NEVER
            swaps = Bucket.swaps
            self._tag = self._bucket.tag_of(index_key(self._name))
            if self._tag != self._followed:
                known = self._copy.index if self._copy else None
                self._follow(read_index(self._bucket, self._name, known))
                self._followed = self._tag
            self._looked = (time.monotonic(), swaps)
        if self._copy is None:
            raise NotFoundError(f"run {self._name!r} has been deleted from {self._bucket}")
        return self._copy

    def _follow(self, index: Index | None) -> None:
        if self._copy is not None and (index is None or index.uid != self._copy.index.uid):
            remove_path(self._copy.path)
            self._copy = None
        if index is not None and self._copy is not None:
            self._copy.follow(index)
        elif index is not None:
            self._copy = BucketCopy(self._bucket, index, self._scratch.path / secrets.token_hex(8))


def _warn(copy: BucketCopy, damage: Iterable[str], lost: str) -> None:
    for message in damage:
        warnings.warn(f"{copy.explain(message)}. The {lost} there are left out.", DamageWarning, stacklevel=2)


class _Directory:
    """Finds a run by its uid. All indexes are read only if it has lost its name, and again if the names change."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._uids: dict[str, str | None] = {}

    def name_now(self, run: Parent) -> str | None:
        if self._uid_of(run.name) == run.uid:
            return run.name
        names = self._bucket.folders()
        if names != list(self._uids):
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                self._uids = dict(zip(names, pool.map(self._uid_of, names), strict=True))
        return next((name for name, uid in self._uids.items() if uid == run.uid), None)

    def _uid_of(self, name: str) -> str | None:
        try:
            index = read_index(self._bucket, check_run_name(name))
        except (DamageError, NewerFormatError, UsageError):
            return None
        return None if index is None else index.uid
