"""A run folder: where each of its files lies, and reading them (docs/reference/formats.md)."""

import errno
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

from milepost.core.errors import (
    DamageError,
    DamageWarning,
    MilepostError,
    NotFoundError,
    WriteError,
)
from milepost.core.store import lineage
from milepost.core.store.artifacts import INDEX_NAME, ArtifactIndex, IndexReader
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.checkpoints.tensor_files import TensorFiles
from milepost.core.store.code.code_archive import unzip_code
from milepost.core.store.files import (
    Stamp,
    StrPath,
    is_remains,
    md5_of,
    names_in,
    stamp_of,
    visible_names,
    write_file,
    writing,
)
from milepost.core.store.journal.blocks import Block, Points
from milepost.core.store.journal.journal_reader import OPEN_NAME, JournalReader, glance_at_last_step
from milepost.core.store.labels import LabelLog
from milepost.core.store.lease import is_lease
from milepost.core.store.lock import RunLock
from milepost.core.store.record_files import read_record, write_record
from milepost.core.store.records import (
    COMPLETED,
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
from milepost.core.store.source import RunSource

MANIFEST_NAME = "run.json"
ATTEMPT_NAME = "attempt.json"
LABELS_NAME = "labels.json"
# Marks a folder whose creation is not complete, so that only such a folder is ever cleared.
CREATING_NAME = ".creating"
_OWN_NAMES = (MANIFEST_NAME, LABELS_NAME, "lock", "attempts", "checkpoints", "ema-snapshots", "pins", "sources")
_LABELS_PATIENCE = 10.0  # Seconds. An edit holds their lock for one small write.
_POSITION_NAME = re.compile(r"step-(\d+)-attempt-(\d+)")
_CHECKPOINT_NAME = re.compile(rf"{_POSITION_NAME.pattern}\.h5")


def is_stock_folder(path: Path) -> bool:
    """Whether Sacred's `FileStorageObserver` wrote this folder. Its runs have a run.json too."""
    if not os.access(f"{path}/config.json", os.F_OK):  # The cheapest test, since a list asks this of every run.
        return False
    folder = RunFolder(path)
    return os.path.isfile(path / "config.json") and folder.exists() and not folder.attempt_numbers()


def _uid_of(path: Path) -> str | None:
    try:
        return RunFolder(path).manifest().uid
    except (MilepostError, OSError):
        return None


@lru_cache(maxsize=4)
def _names_by_uid(root: Path, stamp: Stamp | None) -> dict[str | None, str]:
    """Kept until the root changes, or each fork of a run that is gone would read every manifest."""
    return {_uid_of(root / name): name for name in reversed(visible_names(root))}


def _checkpoints_in(folder: Path) -> list[Checkpoint]:
    return checkpoints_named(folder, visible_names(folder))


def checkpoints_named(folder: Path, names: Iterable[str]) -> list[Checkpoint]:
    matches = filter(None, map(_CHECKPOINT_NAME.fullmatch, names))
    return [Checkpoint(int(match[2]), int(match[1]), folder / match[0]) for match in matches]


def positions_named(names: Iterable[str], ending: str) -> set[Position]:
    """Of checkpoints or of their pins, whose names differ in their ending."""
    matches = filter(None, (_POSITION_NAME.match(name) for name in names))
    return {Position(int(match[2]), int(match[1])) for match in matches if match.string == match[0] + ending}


def saved_steps(run: StrPath, attempt: int) -> list[int]:
    """The steps of one attempt's checkpoints. The others' names are not even parsed."""
    ending = f"-attempt-{attempt:04d}.h5"
    names = [name for name in names_in(f"{run}/checkpoints") if name.endswith(ending)]
    return [position.step for position in positions_named(names, ".h5")]


def _as_ended(attempt: AttemptRecord) -> AttemptRecord:
    if attempt.status == RUNNING:
        return replace(attempt, status=DEAD)
    return attempt


def _outline(attempt: AttemptRecord) -> AttemptRecord:
    """Without its bulk, which a list of thousands of runs would hold on to."""
    return replace(attempt, config={}, code={})


def _open_verified(path: Path, digest: str) -> BinaryIO:
    try:
        file = open(path, "rb")  # noqa: SIM115  # The caller closes it.
    except FileNotFoundError:
        raise DamageError(f"{path} is missing") from None
    if md5_of(file) != digest:
        file.close()
        raise DamageError(f"{path} is damaged: it fails its checksum")
    file.seek(0)
    return file


class RunFolder(RunSource):
    """Damage that costs only some points or artifacts is a `DamageWarning`, unless `warn` is false."""

    def __init__(self, path: Path, *, warn: bool = True) -> None:
        absolute = os.path.abspath(path)  # The training script may change directory.
        if not isinstance(path, Path) or str(path) != absolute:  # Making a `Path` is slow.
            path = Path(absolute)
        self.path = path
        self._warn = warn
        self._readers: dict[JournalId, JournalReader] = {}
        self._indexes: dict[int, IndexReader] = {}
        self._last_read: dict[int, AttemptRecord] = {}
        self._saved: dict[int, list[Checkpoint]] = {}  # By attempt, for `promised_rows`.
        self._outlined: tuple[object, list[AttemptRecord]] | None = None  # With the stamps of their files.

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def lock(self) -> RunLock:
        return RunLock(self.path / "lock")

    def exists(self) -> bool:
        return (self.path / MANIFEST_NAME).is_file()

    def contents(self) -> set[str]:
        """The names in the folder, apart from its lock and what is on its way out."""
        names = (path.name for path in self.path.glob("*"))
        return {name for name in names if name != "lock" and not is_lease(name) and not is_remains(name)}

    def owns(self, path: Path) -> bool:
        """Whether a path inside the folder belongs to the run's record, unlike a figure that a user puts beside it."""
        if is_stock_folder(self.path):
            return path.parent == self.path and path.exists()
        return path.relative_to(self.path).parts[0] in _OWN_NAMES and self.exists() and bool(self.attempt_numbers())

    def attempt_path(self, number: int) -> Path:
        return self.path / f"attempts/{number:04d}"

    def record_path(self, number: int) -> Path:
        return self.attempt_path(number) / ATTEMPT_NAME

    def index_path(self, number: int) -> Path:
        return self.attempt_path(number) / INDEX_NAME

    def journal_path(self, journal: JournalId) -> Path:
        if journal.side:
            return self.sides_path(journal.attempt) / journal.side
        return self.attempt_path(journal.attempt)

    def sides_path(self, number: int) -> Path:
        return self.attempt_path(number) / "side"

    @property
    def checkpoints_path(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensor_files(self) -> TensorFiles:
        return TensorFiles(self.checkpoints_path)

    def checkpoint_path(self, position: Position) -> Path:
        return self.checkpoints_path / f"step-{position.step:08d}-attempt-{position.attempt:04d}.h5"

    @property
    def ema_snapshots_path(self) -> Path:
        return self.path / "ema-snapshots"

    def ema_snapshot_path(self, position: Position) -> Path:
        return self.ema_snapshots_path / self.checkpoint_path(position).name

    def output_path(self, number: int) -> Path:
        return self.attempt_path(number) / "output.log"

    def fingerprints_path(self, number: int) -> Path:
        return self.attempt_path(number) / "fingerprints.jsonl"

    def sources_path(self, digest: str) -> Path:
        return self.inside(f"sources/{digest}.zip")

    @property
    def pins_path(self) -> Path:
        return self.path / "pins"

    def pin_path(self, checkpoint: Checkpoint) -> Path:
        return self.pins_path / checkpoint.path.stem

    def unpinned_path(self, checkpoint: Checkpoint) -> Path:
        """Where a pin that was taken off lies, until a bucket has lost it too."""
        return self.pins_path / f".{checkpoint.path.stem}.off"

    def inside(self, relative: str) -> Path:
        """The path of a file that a record names. A record from elsewhere must not lead out of the folder."""
        path = Path(os.path.normpath(self.path / relative))
        if not relative.isprintable() or not path.is_relative_to(self.path):
            raise DamageError(f"{self.path} is damaged: a record names {relative!r:.200}, which lies outside it")
        return path

    def manifest(self) -> Manifest:
        path = self.path / MANIFEST_NAME
        return Manifest.from_record(read_record(path), path)

    def name_now(self, other: Parent) -> str | None:
        root = self.path.parent
        if os.sep not in other.name and _uid_of(root / other.name) == other.uid:
            return other.name
        try:
            return _names_by_uid(root, stamp_of(root)).get(other.uid)
        except OSError:  # A run may be shared from a root that cannot be listed.
            return None

    def stored_labels(self) -> LabelLog | None:
        path = self.path / LABELS_NAME
        try:
            return LabelLog.from_record(read_record(path), path)
        except FileNotFoundError:
            return None

    def change_labels(self, change: Callable[[LabelLog], LabelLog], *, store_implied: bool = False) -> LabelLog:
        """Any process may, also while the run is live. Nothing is written unless something changes.

        With `store_implied`, also labels that so far only follow from the newest attempt's record are written.
        """
        path = self.path / LABELS_NAME
        before = self.label_log()
        is_due = store_implied and before.marks and not path.exists()
        if change(before) == before and not is_due:
            return before
        lock = RunLock(self.path / ".labels-lock")
        with writing(path):
            if not lock.acquire(_LABELS_PATIENCE):
                raise WriteError(errno.EBUSY, "another process keeps it locked", str(path))
            try:
                changed = change(self.label_log())
                self._set_damaged_labels_aside()
                self.write_labels(changed)
            finally:
                lock.release()
        return changed

    def join_labels(self, theirs: LabelLog) -> LabelLog:
        """Take in a mirror's labels, and return those of both."""
        try:
            return self.change_labels(theirs.joined, store_implied=True)
        except WriteError:  # A folder that is read-only can still be mirrored.
            return theirs.joined(self.label_log())

    def _set_damaged_labels_aside(self) -> None:
        try:
            self.stored_labels()
        except DamageError:
            os.replace(self.path / LABELS_NAME, self.path / f".{LABELS_NAME}.damaged")

    def write_labels(self, log: LabelLog) -> None:
        write_record(self.path / LABELS_NAME, log.to_record())

    def attempt_numbers(self) -> list[int]:
        """Including any whose launch was killed before it wrote its record."""
        return sorted(int(name) for name in visible_names(self.path / "attempts") if name.isascii() and name.isdigit())

    def attempts(self) -> list[AttemptRecord]:
        attempts = self._attempts_by(self.read_attempt)
        return [*map(_as_ended, attempts[:-1]), self._as_it_is_now(attempts[-1])]

    def _attempts_by(self, read: Callable[[int], AttemptRecord | None]) -> list[AttemptRecord]:
        attempts = list(filter(None, map(read, self.attempt_numbers())))
        if not attempts:
            self.manifest()  # A newer format would explain it.
            raise DamageError(f"{self.path} is damaged: it has no attempt")
        return attempts

    def outlines(self) -> list[AttemptRecord]:
        """Parsing the records takes longer than reading most curves, so they are kept until one changes."""
        stamps = [stamp_of(self.record_path(number)) for number in self.attempt_numbers()]
        if self._outlined is None or self._outlined[0] != stamps or None in stamps:
            attempts = self._attempts_by(partial(self._read_attempt, bulk=False))
            self._outlined = stamps, [_outline(attempt) for attempt in attempts]
        return self._outlined[1]

    def newest_attempt(self) -> tuple[AttemptRecord, int]:
        numbers = self.attempt_numbers()
        newest = self.read_attempt(numbers[-1]) if numbers else None
        if newest is None:
            return super().newest_attempt()
        return self._as_it_is_now(newest), 1 + sum(map(self._has_record, numbers[:-1]))

    def _as_it_is_now(self, newest: AttemptRecord) -> AttemptRecord:
        if newest.status != RUNNING or self.lock.is_held():
            return newest
        return _as_ended(self.read_attempt(newest.number) or newest)  # It may have ended well between the two looks.

    def _has_record(self, number: int) -> bool:
        return self.record_path(number).exists()

    def read_attempt(self, number: int) -> AttemptRecord | None:
        """None if its launch was killed before it wrote the record."""
        return self._read_attempt(number, bulk=True)

    def _read_attempt(self, number: int, *, bulk: bool) -> AttemptRecord | None:
        path = self.record_path(number)
        try:
            attempt = AttemptRecord.from_record(read_record(path, bulk=bulk), path)
        except FileNotFoundError:
            if saved_steps(self.path, number):
                raise DamageError(f"{path} is missing") from None
            return None
        if attempt.number != number:
            raise DamageError(f"{path} is damaged: it is the record of attempt {attempt.number}")
        self._last_read[number] = _outline(attempt)
        return attempt

    def write_attempt(self, attempt: AttemptRecord) -> None:
        if attempt.status == DEAD:  # Readers tell that from the lock.
            attempt = replace(attempt, status=RUNNING)
        write_record(self.record_path(attempt.number), attempt.to_record())

    def all_checkpoints(self) -> list[Checkpoint]:
        return _checkpoints_in(self.checkpoints_path)

    def all_ema_snapshots(self) -> list[Checkpoint]:
        return _checkpoints_in(self.ema_snapshots_path)

    def ema_snapshots(self, end: Position | None = None) -> list[Checkpoint]:
        """Those of the branch, oldest first."""
        return lineage.branch_checkpoints(self.branch(end), self.all_ema_snapshots())

    def pinned(self) -> set[Position]:
        return positions_named(names_in(self.pins_path), "")

    def artifact_index(self, attempt: AttemptRecord) -> ArtifactIndex:
        if attempt.number not in self._indexes:
            self._indexes[attempt.number] = IndexReader(self.index_path(attempt.number))
        return self._indexes[attempt.number].read(attempt)

    def artifacts_of(self, attempt: AttemptRecord) -> list[Artifact]:
        index = self.artifact_index(attempt)
        if self._warn:
            for message in index.damage:
                warnings.warn(f"{message}. The artifacts there are left out.", DamageWarning, stacklevel=2)
        return index.artifacts

    def all_artifacts(self) -> list[Artifact]:
        return [artifact for attempt in self.attempts() for artifact in self.artifacts_of(attempt)]

    def open_artifact(self, artifact: Artifact) -> BinaryIO:
        """Its file, verified. If it has been added again in its step, which may happen just now, the new file."""
        try:
            return _open_verified(self.inside(artifact.file), artifact.digest)
        except DamageError:
            if artifact.is_medium:  # None is ever replaced.
                raise
            attempt = self.read_attempt(artifact.attempt)
            if attempt is None:
                raise
            versions = [one for one in self.artifact_index(attempt).artifacts if one.slot == artifact.slot]
            if not versions or (versions[-1].file, versions[-1].digest) == (artifact.file, artifact.digest):
                raise
        return self.open_artifact(versions[-1])

    def read_artifact(self, artifact: Artifact) -> bytes:
        with self.open_artifact(artifact) as file:
            return file.read()

    def sources_archive(self, attempt: AttemptRecord) -> bytes | None:
        if "digest" not in attempt.code:
            return None
        path = self.sources_path(attempt.code["digest"])
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise DamageError(f"{path} is missing") from None
        unzip_code(data, attempt, path)
        return data

    def write_sources(self, attempt: AttemptRecord, archive: bytes) -> None:
        path = self.sources_path(attempt.code["digest"])
        path.parent.mkdir(exist_ok=True)
        write_file(path, archive)

    def journals(self) -> list[JournalId]:
        numbers = filter(self._has_record, self.attempt_numbers())
        return [journal for number in numbers for journal in self.journals_of(number)]

    def journals_of(self, number: int) -> list[JournalId]:
        return [JournalId(number, side) for side in ["", *visible_names(self.sides_path(number))]]

    def reader(self, journal: JournalId) -> JournalReader:
        """The journal, up to date. Readers are kept, so one `RunFolder` serves one thread."""
        reader = self._readers.get(journal)
        # A record that was read before the journal cannot promise more than that has, even while both grow.
        attempt = None if journal.side else self._last_read.get(journal.attempt)
        if reader is None:
            promised = self.promised_rows(attempt) if attempt else 0
            reader = JournalReader(self.journal_path(journal), warn=self._warn, promised=promised)
            self._readers[journal] = reader
        else:
            if attempt is not None:
                reader.promised = max(reader.promised, attempt.journal_rows)
            reader.refresh()
        return reader

    def promised_rows(self, attempt: AttemptRecord) -> int:
        """How many rows of an attempt's journal are known to have been durable."""
        if attempt.journal_rows or attempt.inherited_from or attempt.status == COMPLETED:
            return attempt.journal_rows
        # In format 1, only checkpoints say it. An attempt gains none once a later one has saved, so one list serves.
        if attempt.number >= max(self._saved, default=0):
            self._saved = {}
            for checkpoint in sorted(_checkpoints_in(self.checkpoints_path), key=lambda one: one.step):
                self._saved.setdefault(checkpoint.attempt, []).append(checkpoint)
        for checkpoint in reversed(self._saved.get(attempt.number, [])):
            with suppress(DamageError, NotFoundError, OSError):
                return int(read_meta(checkpoint.path).get("journal_rows", 0))
        return 0

    def blocks(self, journal: JournalId) -> Iterator[Block]:
        return self.reader(journal).blocks()

    def names_in(self, journal: JournalId) -> list[str]:
        return self.reader(journal).names

    def points_in(self, journal: JournalId, name: str) -> Points:
        return self.reader(journal).points(name)

    def points_by_name(self, journal: JournalId) -> Callable[[str], Points]:
        return self.reader(journal).points

    def progress(self, attempt: AttemptRecord) -> object:
        return stamp_of(self.attempt_path(attempt.number) / OPEN_NAME), stamp_of(self.index_path(attempt.number))

    def step(self) -> int:
        return self.step_of(self.newest_attempt()[0])

    def step_of(self, attempt: AttemptRecord, *, quick: bool = False) -> int:
        """How far an attempt got. One that is live or was killed has not said, so its files tell.

        With `quick`, the journal's end is enough, and damage before it goes unnoticed.
        """
        if attempt.step is not None:
            return attempt.step
        logged = None
        if quick:
            logged = glance_at_last_step(self.attempt_path(attempt.number))
        if not logged:
            logged = self.reader(JournalId(attempt.number)).last_step or 0
        return max([logged, lineage.first_step(attempt.base), *saved_steps(self.path, attempt.number)])
