"""Storing sources, artifacts and resources in GridFS."""

import io
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from typing import IO, NamedTuple

from bson import ObjectId

from milepost.core.errors import DamageError
from milepost.core.store.artifacts import newest_versions
from milepost.core.store.code.code_archive import unzip_code
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Artifact, AttemptRecord
from milepost.observers.outlets.mongo.connection import Document, Store
from milepost.observers.outlets.mongo.display import displayable, text
from milepost.observers.outlets.mongo.schema import artifact_id, derived_id, insert_missing

_CHUNK_BYTES = 255 * 1024
_BATCH_BYTES = 8 * 2**20


class _File(NamedTuple):
    id: ObjectId
    fields: Document
    open: Callable[[], IO[bytes]]  # It verifies the file first: what is stored under an id stays there for good.


class FileWriter:
    """Stores each file once, under an id derived from its digest.

    The `gridfs` package cannot do this: after an upload was cut short, it refuses that id for good.
    """

    def __init__(self, database: Store, folder: RunFolder, uid: str) -> None:
        self._files = database["fs.files"]
        self._chunks = database["fs.chunks"]
        self._folder = folder
        self._uid = uid
        self._stored: set[ObjectId] = set()
        self._artifact_ids: dict[tuple[str, str], ObjectId] = {}  # Of those that are stored, by file and digest.
        self._sources: dict[str, list[list[object]]] = {}
        self.damage: dict[str, None] = {}

    def send_sources(self, attempt: AttemptRecord) -> list[list[object]]:
        """Sacred's [name, file id] for each of the attempt's sources that is now stored."""
        digest = attempt.code.get("digest", "")
        if digest not in self._sources:
            ids = {name: (derived_id("source", name, md5), md5) for name, md5 in attempt.code.get("sources", ())}
            self._look_up([id_ for id_, _ in ids.values()])
            contents = self._read_sources(attempt, digest) if digest else {}
            self._send(
                _File(id_, _fields(name, md5, "text/plain"), partial(io.BytesIO, contents[name]))
                for name, (id_, md5) in ids.items()
                if name in contents
            )
            self._sources[digest] = [[text(name), id_] for name, (id_, _) in ids.items() if id_ in self._stored]
        return self._sources[digest]

    def _read_sources(self, attempt: AttemptRecord, digest: str) -> dict[str, bytes]:
        try:
            path = self._folder.sources_path(digest)
            return unzip_code(path.read_bytes(), attempt, path)
        except FileNotFoundError:
            self.damage[f"{path} is missing"] = None
        except (DamageError, OSError) as error:
            self.damage[str(error)] = None
        return {}

    def send_artifacts(self, artifacts: Iterable[Artifact]) -> dict[str, ObjectId]:
        """The id of each file that is now stored, by its path in the run folder."""
        ids = self._artifact_ids
        current = {(artifact.file, artifact.digest): artifact for artifact in newest_versions(artifacts)}
        files = {}
        for key, artifact in current.items():
            if key in ids:
                continue
            id_ = artifact_id(self._uid, artifact)
            fields = _fields(artifact.name, artifact.digest, artifact.content_type)
            fields["metadata"] = displayable(artifact.metadata)
            files[key] = _File(id_, fields, partial(self._folder.open_artifact, artifact))
        self._look_up([file.id for file in files.values()])
        self._send(files.values())
        ids.update({key: file.id for key, file in files.items() if file.id in self._stored})
        return {key[0]: ids[key] for key in current if key in ids}

    def _look_up(self, ids: Iterable[ObjectId]) -> None:
        unknown = [id_ for id_ in ids if id_ not in self._stored]
        if unknown:
            self._stored.update(one["_id"] for one in self._files.find({"_id": {"$in": unknown}}, {"_id": True}))

    def _send(self, files: Iterable[_File]) -> None:
        chunks: list[Document] = []
        waiting = 0  # The bytes in `chunks`.
        complete: list[Document] = []
        for file in [file for file in files if file.id not in self._stored]:
            length = 0
            try:
                with file.open() as content:
                    while data := content.read(_CHUNK_BYTES):
                        chunks.append({"files_id": file.id, "n": length // _CHUNK_BYTES, "data": data})
                        length += len(data)
                        waiting += len(data)
                        if waiting >= _BATCH_BYTES:
                            insert_missing(self._chunks, chunks)
                            chunks = []
                            waiting = 0
            except (DamageError, OSError) as error:
                self.damage[str(error)] = None
                continue
            sizes = {"length": length, "chunkSize": _CHUNK_BYTES}
            complete.append({"_id": file.id, **sizes, "uploadDate": datetime.now(UTC), **file.fields})
        insert_missing(self._chunks, chunks)
        insert_missing(self._files, complete)  # Last, since this is what makes a file exist.
        self._stored.update(one["_id"] for one in complete)


def _fields(name: str, md5: str, content_type: str | None) -> Document:
    return {"filename": text(name), "md5": md5, "contentType": content_type or "application/octet-stream"}
