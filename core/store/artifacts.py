"""Storing an attempt's artifacts, resources and media, and reading their index."""

import hashlib
import io
import mimetypes
import os
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from milepost.core.errors import DamageError, UsageError
from milepost.core.store.files import md5_of, replacing, sync_folder, writing
from milepost.core.store.lock import appending
from milepost.core.store.names import artifact_file_name
from milepost.core.store.plain_data.plain import to_plain
from milepost.core.store.record_files import MAX_RECORD_BYTES, decode_record, encode_record
from milepost.core.store.records import MEDIA_FILES, Artifact, AttemptRecord

INDEX_NAME = "artifacts.jsonl"
_CHUNK_BYTES = 2**20


class EncodedMedium(NamedTuple):
    step: int
    name: str
    kind: str
    metadata: dict[str, Any]
    content: bytes


class ArtifactWriter:
    """Adds to the attempt in the folder `path`, from any thread. An `add` that fails leaves the run as it was."""

    def __init__(self, path: Path, attempt: int) -> None:
        self.count = 0  # The lines of the index that are durable.
        self._path = path
        self._attempt = attempt
        self._newest: dict[tuple[str, str], Artifact] = {}
        self._adding = threading.Lock()

    def add(
        self,
        step: int,
        name: str,
        content: bytes | BinaryIO,
        *,
        kind: str = "artifact",
        content_type: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Artifact:
        """Each step has a file of its own, so a rewind finds the version that it left."""
        if (
            not isinstance(name, str)
            or not isinstance(content_type, str | None)
            or not isinstance(metadata, Mapping | None)
        ):
            raise UsageError(
                f"artifact {name!r:.80} needs text as its name and content type, and a dict as its metadata"
            )
        metadata = to_plain(metadata, "an artifact's metadata")
        if isinstance(content, bytes):
            content = io.BytesIO(content)
        run = self._path.parents[1]
        with self._adding:
            replaced = self._newest.get((kind, name))
            if replaced is not None and replaced.step != step:
                replaced = None
            path = self._path / f"{kind}s" / f"{step:08d}-{artifact_file_name(name)}"
            if replaced is not None or path.exists():
                # The index names the old file until the new line is in it, so that file must stay until then.
                path = path.with_name(f"{step:08d}.{secrets.token_hex(4)}-{artifact_file_name(name)}")
            digest = _store(path, content)
            file = path.relative_to(run).as_posix()
            content_type = content_type or mimetypes.guess_type(name)[0]
            artifact = Artifact(name, self._attempt, step, file, digest, kind, content_type, metadata)
            self._list([artifact])
            self._newest[kind, name] = artifact
            if replaced is not None:
                with suppress(OSError):
                    (run / replaced.file).unlink()
        return artifact

    def add_media(self, media: Iterable[EncodedMedium]) -> None:
        """They share their syncs, since each system call has to win the GIL back from a busy training thread."""
        folders: dict[str, Path] = {}
        artifacts = []
        with writing(self._path):
            for medium in media:
                if medium.kind not in folders:
                    folders[medium.kind] = self._path / f"{medium.kind}s"
                    folders[medium.kind].mkdir(exist_ok=True)
                artifacts.append(self._store_medium(folders[medium.kind], medium))
            for folder in (*folders.values(), self._path):
                sync_folder(folder)
        if artifacts:
            with self._adding:
                self._list(artifacts)

    def _store_medium(self, folder: Path, medium: EncodedMedium) -> Artifact:
        """It needs no temporary name: its file is always a new one, and counts only once the index lists it."""
        ending, content_type = MEDIA_FILES[medium.kind]
        digest = md5_of(medium.content)
        start = f"{medium.step:08d}.{medium.metadata['number']}"
        end = artifact_file_name(medium.name) + ending
        try:
            file = open(folder / f"{start}-{end}", "xb")  # noqa: SIM115
        except FileExistsError:  # Some file systems do not tell `A` from `a`.
            file = open(folder / f"{start}.{secrets.token_hex(4)}-{end}", "xb")  # noqa: SIM115
        with file:
            file.write(medium.content)
            file.flush()
            os.fsync(file.fileno())
        path = Path(file.name).relative_to(self._path.parents[1]).as_posix()
        return Artifact(
            medium.name, self._attempt, medium.step, path, digest, medium.kind, content_type, medium.metadata
        )

    def _list(self, artifacts: Sequence[Artifact]) -> None:
        index = self._path / INDEX_NAME
        with writing(index):
            try:
                with open(index, "ab+") as file, appending(file):  # A replay adds media while the attempt is live.
                    _drop_torn_line(file)
                    file.write(encode_index(artifacts))
                    file.flush()
            except OSError:
                # The lines before the last may be whole, and their files must then stay.
                (self._path.parents[1] / artifacts[-1].file).unlink()
                raise
            with open(index, "ab") as written:
                os.fsync(written.fileno())
            if not self.count:
                sync_folder(self._path)
        self.count += len(artifacts)


def _store(path: Path, content: BinaryIO) -> str:
    """Returns the digest of what was copied, since another process may still be changing the original."""
    digest = hashlib.md5(usedforsecurity=False)
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as temporary, open(temporary, "wb") as file:
            while chunk := content.read(_CHUNK_BYTES):
                digest.update(chunk)
                file.write(chunk)
    return digest.hexdigest()


def _drop_torn_line(index: BinaryIO) -> None:
    """A write that failed may have left the start of a line, which would spoil the next one."""
    index.seek(max(index.seek(0, os.SEEK_END) - 1, 0))
    if index.read(1) not in (b"", b"\n"):
        index.seek(0)
        index.truncate(index.read().rfind(b"\n") + 1)


def _line(artifact: Artifact) -> bytes:
    return f"{encode_record(vars(artifact))}\n".encode()


def encode_index(artifacts: Iterable[Artifact]) -> bytes:
    return b"".join(map(_line, artifacts))


class ArtifactIndex(NamedTuple):
    artifacts: list[Artifact]  # Those of the intact lines.
    damage: list[str]


class _Parsed(NamedTuple):
    """The first `size` bytes of an index."""

    size: int
    checksum: int
    artifacts: Sequence[Artifact]
    damage: Sequence[str]


_NOTHING_PARSED = _Parsed(0, xxhash.xxh3_64_intdigest(b""), (), ())


class IndexReader:
    """Reads an index as often as it is asked to, and parses each line once: mirrors and live pages ask every second."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known = _NOTHING_PARSED

    def read(self, attempt: AttemptRecord) -> ArtifactIndex:
        """Read `attempt` first: the index may have grown since, but must have all that the record counts."""
        try:
            with open(self._path, "rb") as file:
                known = self._parse(file, self._known)
        except FileNotFoundError:
            known = _NOTHING_PARSED
        self._known = known
        damage = list(known.damage)
        if not damage and len(known.artifacts) < attempt.artifact_count:
            lists = f"it lists {len(known.artifacts)} of {attempt.artifact_count} artifacts"
            damage.append(f"{self._path} is damaged: {lists}")
        return ArtifactIndex(list(known.artifacts), damage)

    def _parse(self, file: BinaryIO, known: _Parsed) -> _Parsed:
        checksum = xxhash.xxh3_64(file.read(known.size))
        if checksum.intdigest() != known.checksum:  # It has been repaired, or damaged.
            file.seek(0)
            checksum.reset()
            known = _NOTHING_PARSED
        size = known.size
        artifacts = list(known.artifacts)
        damage = list(known.damage)
        line = file.readline(MAX_RECORD_BYTES)
        while line.endswith(b"\n"):  # What follows the last newline is a line that a kill has torn.
            where = f"line {len(artifacts) + len(damage) + 1} of {self._path}"
            try:
                artifacts.append(Artifact.from_record(decode_record(_after_failed_write(line), where), where))
            except DamageError as error:
                damage.append(str(error))
            checksum.update(line)
            size += len(line)
            line = file.readline(MAX_RECORD_BYTES)
        if len(line) == MAX_RECORD_BYTES:
            raise DamageError(f"{self._path} is damaged: a line is longer than {MAX_RECORD_BYTES >> 20} MiB")
        return _Parsed(size, checksum.intdigest(), artifacts, damage)


def _after_failed_write(line: bytes) -> bytes:
    """Format 1 went on behind the torn start of a line. Its last field shows that a line is not torn."""
    torn, start, rest = line.rpartition(b'{"name": ')
    if torn.startswith(b'{"n') and b'"metadata"' not in torn:
        return start + rest
    return line


def newest_versions(artifacts: Iterable[Artifact]) -> list[Artifact]:
    """Without those that were added again in the same step, and whose content is therefore gone."""
    return list({artifact.slot: artifact for artifact in artifacts}.values())


def absent_from(listed: Iterable[Artifact], artifacts: Iterable[Artifact]) -> list[Artifact]:
    known = {(artifact.file, artifact.digest) for artifact in listed}
    return [artifact for artifact in artifacts if (artifact.file, artifact.digest) not in known]


def joined(given: Sequence[Artifact], listed: Sequence[Artifact]) -> list[Artifact]:
    """An index only grows. If it lacks something that a mirror was `given`, that comes first, and then the rest."""
    if not absent_from(listed, given):
        return list(listed)
    return [*given, *absent_from(given, listed)]
