"""The index of a run in a bucket. Only what it names counts, and replacing it is what commits an update."""

import json
import re
import secrets
import shlex
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired, Self, TypedDict, cast

import msgspec
import xxhash

from milepost.core.errors import DamageError, NewerFormatError, UsageError
from milepost.core.store.checkpoints.checkpoint_file import TENSORS, TensorName
from milepost.core.store.folder import RunFolder, checkpoints_named
from milepost.core.store.records import DEAD_AFTER_SECONDS, AttemptRecord, Checkpoint
from milepost.core.store.validation import Count, Seconds, parse_record
from milepost.observers.outlets.bucket.client import Bucket

INDEX_FORMAT = 2
_TENSORS = f"checkpoints/{TENSORS}/"
_WITH_TENSORS = ("checkpoints/", "ema-snapshots/")
_PAGE_ENTRIES = 32
_needs_of = attrgetter("needs")
_MALFORMED = (DamageError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class ConflictError(UsageError):
    """The bucket's run and the local one cannot be taken for each other."""


class IndexDamageError(DamageError):
    """Nothing of the run in the bucket can be read or added to."""


class Piece(NamedTuple):
    """A stretch of a file, as an object that is never written twice."""

    offset: Count
    size: Count
    checksum: str
    token: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]+\Z")]  # It is part of a key, and must not lead elsewhere.

    @classmethod
    def of(cls, offset: int, data: bytes) -> Self:
        return cls(offset, len(data), xxhash.xxh3_64_hexdigest(data), secrets.token_hex(6))

    def matches(self, data: bytes) -> bool:
        return len(data) == self.size and xxhash.xxh3_64_hexdigest(data) == self.checksum


class Entry(NamedTuple):
    pieces: tuple[Piece, ...]
    progress: Count = 0  # Of two copies of a file, the one with less never replaces the other.
    finite: bool = True  # Whether a checkpoint's parameters are.
    needs: tuple[TensorName, ...] = ()  # The tensor files that this file of a checkpoint refers to.


Changes = dict[str, Entry | None]  # By path in the run folder. None is a removal.


class _Body(TypedDict):
    """What index.json holds beside its format and checksum."""

    uid: str
    history: dict[str, Seconds]
    pages: list[Piece]
    recent: Changes
    heartbeat: NotRequired[Seconds | None]


def is_mirrored(path: str) -> bool:
    """Whether a path may be in an index. None that may leads out of a run folder."""
    plain = not re.search(r"[\\:?\x00-\x1f\ud800-\udfff]", path)
    return plain and path != "lock" and all(part and not part.startswith(".") for part in path.split("/"))


@dataclass(frozen=True)
class Index:
    """The files are those of the `pages`, each overruling the ones before, and then the `recent` changes."""

    name: str
    uid: str
    history: dict[str, float] = field(default_factory=dict)  # When each attempt started, by its number.
    pages: tuple[tuple[Piece, Changes], ...] = ()
    recent: Changes = field(default_factory=dict)
    stored: bytes | None = None  # As it is in the bucket.
    heartbeat: float | None = None  # When the run was last seen to train. None once it is known to have stopped.
    merged: dict[str, Entry] = field(default_factory=dict, compare=False, repr=False)  # The files.

    @property
    def is_live(self) -> bool:
        return self.heartbeat is not None and time.time() - self.heartbeat <= DEAD_AFTER_SECONDS

    def files(self) -> dict[str, Entry]:
        """The caller must not change it."""
        return self.merged

    def entry(self, path: str) -> Entry:
        """One without pieces if the bucket has no such file."""
        return self.merged.get(path) or Entry(())

    def key(self, path: str | None, piece: Piece) -> str:
        """Where a piece of a file lies, or without a path a page."""
        place = ".pages" if path is None else path
        return f"{self.name}/data/{place}/{piece.offset:012d}-{piece.token}"

    def keys(self) -> set[str]:
        keys = {self.key(path, piece) for path, entry in self.files().items() for piece in entry.pieces}
        return keys | {self.key(None, piece) for piece, _ in self.pages}

    def lacked_keys(self, earlier: "Index", files: Mapping[str, Entry]) -> set[str]:
        """The keys of these files and of an earlier index's pages that this one does not have."""
        ours = self.files()
        keys = {self.key(None, piece) for piece in {piece for piece, _ in earlier.pages} - dict(self.pages).keys()}
        for path, entry in files.items():
            if ours.get(path) is not entry:
                keys.update(self.key(path, piece) for piece in set(entry.pieces) - set(self.entry(path).pieces))
        return keys

    def commit(self, bucket: Bucket, changes: Changes, history: dict[str, float]) -> Self:
        """Older changes move into pages, which merge when they are of a size, so the index itself stays small.

        A tensor file leaves in the same commit as the last checkpoint that needs it.
        """
        pages = list(self.pages)
        recent = {**self.recent, **changes}
        files = changed(self.files(), changes)
        if any(path.startswith(_WITH_TENSORS) for path in changes):
            for path in unneeded_in(files):
                recent[path] = None
                del files[path]
        if len(recent) > _PAGE_ENTRIES:
            while pages and len(pages[-1][1]) <= len(recent):
                recent = {**pages.pop()[1], **recent}
            page = {path: entry for path, entry in recent.items() if pages or entry is not None}
            data = _encode(_rows(page))
            piece = Piece.of(0, data)
            bucket.write_many([(self.key(None, piece), data)])
            pages.append((piece, page))
            recent = {}
        body: dict[str, Any] = {"uid": self.uid, "history": history, "pages": [piece for piece, _ in pages]}
        body["recent"] = _rows(recent)
        body["heartbeat"] = self.heartbeat
        body["token"] = secrets.token_hex(6)  # No two commits are equal, or a swap could miss one.
        parts = (recent, *(page for _, page in pages))
        has_needs = any(any(map(_needs_of, filter(None, part.values()))) for part in parts)
        version = 2 if has_needs else 1  # Older readers refuse what they must.
        stored = _encode({"format": version, "checksum": xxhash.xxh3_64_hexdigest(_encode(body)), **body})
        bucket.swap(index_key(self.name), self.stored, stored)
        return replace(self, history=history, pages=tuple(pages), recent=recent, stored=stored, merged=files)

    def is_ahead_of(self, folder: RunFolder, history: Mapping[str, float], bucket: Bucket) -> bool:
        """Whether the bucket has attempts that the folder lacks. Raises unless one history continues the other."""
        if folder.manifest().uid != self.uid:
            problem = f"{bucket} holds another run named {self.name!r}"
        elif history.items() >= self.history.items():
            return False
        elif history.items() <= self.history.items():
            return True
        else:
            problem = f"run {self.name!r} was continued both here and, apart from that, in {bucket}"
        raise ConflictError(
            f"{problem}. To go on with the bucket's, move {folder.path} away. "
            "To keep both, rename that folder: the run is then mirrored under its new name"
        )


def index_key(name: str) -> str:
    return f"{name}/index.json"


def changed(files: Mapping[str, Entry], changes: Changes) -> dict[str, Entry]:
    result = dict(files)
    for path, entry in changes.items():
        if entry is None:
            result.pop(path, None)
        else:
            result[path] = entry
    return result


def history_of(attempts: Sequence[AttemptRecord]) -> dict[str, float]:
    return {str(attempt.number): attempt.started for attempt in attempts}


def parts_of(unit: str, paths: Iterable[str]) -> list[str]:
    """The files of a checkpoint or a snapshot, which is one file or a folder of them."""
    return parts_of_all({unit}, paths)


def parts_of_all(units: Collection[str], paths: Iterable[str]) -> list[str]:
    if not units:
        return []
    return [path for path in paths if path in units or path.rpartition("/")[0] in units]


def tensor_path(name: str) -> str:
    return _TENSORS + name


def needed_in(files: Mapping[str, Entry], paths: Iterable[str]) -> set[str]:
    """The paths of the tensor files that those at `paths` refer to."""
    return set(map(tensor_path, set().union(*(files[path].needs for path in paths))))


def unneeded_in(files: dict[str, Entry]) -> list[str]:
    unneeded = {path.removeprefix(_TENSORS) for path in files if path.startswith(_TENSORS)}
    for entry in reversed(files.values()):  # The newest checkpoint mostly needs them all.
        if not unneeded:
            break
        unneeded.difference_update(entry.needs)
    return sorted(map(tensor_path, unneeded))


def relative(folder: RunFolder, path: Path) -> str:
    return path.relative_to(folder.path).as_posix()


def checkpoints_in(folder: RunFolder, files: Mapping[str, Entry], kind: str = "checkpoints") -> dict[Checkpoint, Entry]:
    """The checkpoints among `files`, with the paths that they have in `folder`, each with the entry of one rank."""
    start = f"{kind}/"
    place = str(folder.path)
    found = {_checkpoint_at(place, path): entry for path, entry in files.items() if path.startswith(start)}
    found.pop(None, None)
    return cast(dict[Checkpoint, Entry], found)


@lru_cache(maxsize=65_536)
def _checkpoint_at(folder: str, path: str) -> Checkpoint | None:
    kind, name, *_ = path.split("/")
    return next(iter(checkpoints_named(Path(folder, kind), [name])), None)


def read_index(bucket: Bucket, name: str, known: Index | None = None) -> Index | None:
    """None if the bucket has no such run."""
    stored = bucket.read(index_key(name))
    if stored is None:
        return None
    if known is not None and known.stored == stored:
        return known
    known_pages = dict(known.pages) if known else {}
    try:
        return _decode(bucket, name, stored, known_pages)
    except _MALFORMED as error:
        if bucket.read(index_key(name)) != stored:
            return read_index(bucket, name)  # A page was merged away while it was read.
        command = shlex.join(["milepost", "rm", name, "--root", str(bucket)])
        raise IndexDamageError(
            f"{bucket}/{index_key(name)} is damaged: {error}. "
            f"If you have the run's folder, clear the bucket's copy with `{command}`, and sync again"
        ) from None


def _rows(changes: Changes) -> dict[str, Any]:
    """Format 1 has no `needs`."""
    rows: dict[str, Any] = dict(changes)
    for path, entry in changes.items():
        if entry is not None and not entry.needs:
            rows[path] = entry[:3]
    return rows


def _encode(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _decode(bucket: Bucket, name: str, stored: bytes, known_pages: Mapping[Piece, Changes]) -> Index:
    where = f"{bucket}/{index_key(name)}"
    record = json.loads(stored)
    version = record.pop("format")
    if version > INDEX_FORMAT:
        raise NewerFormatError(where, version, INDEX_FORMAT)
    if record.pop("checksum") != xxhash.xxh3_64_hexdigest(_encode(record)):
        raise ValueError("it fails its checksum")
    body = parse_record(record, _Body, where)
    _check_paths(body["recent"])
    index = Index(name, body["uid"], body["history"], (), body["recent"], stored, body.get("heartbeat"))

    pages = dict(known_pages)
    new = [piece for piece in body["pages"] if piece not in pages]
    for piece, data in zip(new, bucket.read_many([index.key(None, piece) for piece in new]), strict=True):
        if data is None or not piece.matches(data):
            raise ValueError(f"its page {piece.token} is missing or fails its checksum")
        pages[piece] = parse_record(json.loads(data), Changes, where)
        _check_paths(pages[piece])
    merged: Changes = {}
    for piece in body["pages"]:
        merged.update(pages[piece])
    merged.update(body["recent"])
    return replace(index, pages=tuple((piece, pages[piece]) for piece in body["pages"]), merged=changed({}, merged))


def _check_paths(changes: Changes) -> None:
    for path in changes:
        if not is_mirrored(path):
            raise ValueError(f"it names {path!r:.200}, which is no file of a run")
