"""Reading mirrored runs from MongoDB, as the same records and numbers that their folders hold."""

import json
import time
import weakref
from dataclasses import replace
from datetime import UTC
from functools import cached_property
from pathlib import Path

from gridfs import GridFSBucket
from gridfs.errors import CorruptGridFile, NoFile

from milepost.analysis.stock import well_formed
from milepost.analysis.stock_mongo import StockMongoRun
from milepost.core.errors import DamageError, MilepostError, NotFoundError
from milepost.core.store.blocks import Points, concatenate
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import (
    DEAD,
    DEAD_AFTER_SECONDS,
    RUNNING,
    Artifact,
    Attempt,
    Checkpoint,
    JournalId,
    Manifest,
    Position,
)
from milepost.core.store.source import RunSource
from milepost.observers.mongo import schema
from milepost.observers.mongo.address import Address
from milepost.observers.mongo.connection import Document, connect, explained
from milepost.observers.mongo.records import decode_record

_READ_TRIES = 20


class MongoRuns:
    """The runs of one database, ours and stock. The connection lasts until `close`, or while this or a run is used."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.database = connect(address)
        self.close = weakref.finalize(self, self.database.client.close)

    def sources(self) -> "list[MongoRun | StockMongoRun]":
        """In the order of their ids. Nothing is checked until a run is read, so a malformed one hides no other."""
        fields = ["milepost.format", "milepost.name", "milepost.manifest", "experiment.name"]
        with explained(self.address):
            found = list(self.database.runs.find({}, fields).sort("_id"))
        return [MongoRun(self, one) if "milepost" in one else StockMongoRun(self, one) for one in found]


class MongoRun(RunSource):
    def __init__(self, runs: MongoRuns, document: Document) -> None:
        self.id: int = document["_id"]
        self._runs, self._database = runs, runs.database
        self._where = f"run {self.id} in {runs.address}"
        self._stored = document["milepost"] if isinstance(document["milepost"], dict) else {}

    @property
    def name(self) -> str:
        return str(self._stored.get("name", self.id))

    def manifest(self) -> Manifest:
        with well_formed(self._where):
            schema.check_format(self._stored, self._where)
            return Manifest.from_record(json.loads(self._stored["manifest"]), self._where)

    @cached_property
    def _uid(self) -> str:
        return self.manifest().uid

    def attempts(self) -> list[Attempt]:
        with well_formed(self._where):
            records = self._records({"kind": "attempt"})
            attempts = [Attempt.from_record(decode_record(one), self._where) for one in records]
        if not attempts:
            raise DamageError(f"{self._where} is damaged: it has no attempt")
        live = attempts[-1].status == RUNNING and self._has_heartbeat()
        return [
            replace(one, status=DEAD) if one.status == RUNNING and not (live and one is attempts[-1]) else one
            for one in attempts
        ]

    def all_checkpoints(self) -> list[Checkpoint]:
        """Their paths are those on the machine that wrote them."""
        stored = self._run("milepost.folder", "milepost.checkpoints")["milepost"]
        folder = RunFolder(Path(stored["folder"]))
        positions = (Position(one["attempt"], one["step"]) for one in stored["checkpoints"])
        return [Checkpoint(*position, folder.checkpoint_path(position)) for position in positions]

    def pinned(self) -> set[Position]:
        return {Position(**one) for one in self._run("milepost.pins")["milepost"].get("pins", ())}

    def all_artifacts(self) -> list[Artifact]:
        return [Artifact.from_record(decode_record(one), self._where) for one in self._records({"kind": "artifact"})]

    def read_artifact(self, artifact: Artifact) -> bytes:
        records = self._records({"kind": "artifact", "attempt": artifact.attempt, "file": artifact.file})
        with explained(self._runs.address):
            try:
                file_id = records[-1]["file_id"] if records else None
                with GridFSBucket(self._database).open_download_stream(file_id) as file:
                    return file.read()
            except (NoFile, CorruptGridFile):
                raise DamageError(f"artifact {artifact.name!r} of {self._where} is missing or cut short") from None

    def read_source(self, attempt: Attempt, name: str) -> bytes | None:
        file_id = schema.derived_id("source", name, dict(attempt.code["sources"])[name])
        with explained(self._runs.address):
            try:
                with GridFSBucket(self._database).open_download_stream(file_id) as file:
                    return file.read()
            except (NoFile, CorruptGridFile):
                return None

    def journals(self) -> list[JournalId]:
        found = self._find(schema.JOURNALS, {"run": self._uid}, {"names": False})
        return sorted(JournalId(one["attempt"], one["side"]) for one in found)

    def names_in(self, journal: JournalId) -> list[str]:
        found = self._find(schema.JOURNALS, schema.journal_key(self._uid, journal))
        return found[0]["names"] if found else []

    def points_in(self, journal: JournalId, name: str) -> Points:
        key = schema.journal_key(self._uid, journal)
        before = self._find(schema.JOURNALS, key, {"names": False})
        if not before:
            return concatenate([])
        for _ in range(_READ_TRIES):
            chunks = self._find(schema.CHUNKS, {**key, "name": name, "block": {"$lte": before[0]["block"]}})
            # A writer that replaces small chunks by a large one could have made the query miss both.
            if before == (before := self._find(schema.JOURNALS, key, {"names": False})):
                return schema.assemble(chunks)
        raise MilepostError(f"{self._where} is being synced faster than it can be read. Try again in a moment.")

    def step(self) -> int:
        return int(self._run("milepost.step")["milepost"]["step"])

    def _has_heartbeat(self) -> bool:
        heartbeat = self._run("heartbeat")["heartbeat"].replace(tzinfo=UTC)
        return bool(time.time() - heartbeat.timestamp() <= DEAD_AFTER_SECONDS)

    def _run(self, *fields: str) -> Document:
        with explained(self._runs.address):
            found = self._database.runs.find_one({"milepost.uid": self._uid}, [*fields, "milepost.format"])
        if found is None:
            raise NotFoundError(f"{self._where} has been deleted")
        schema.check_format(found["milepost"], self._where)
        return found

    def _records(self, where: Document) -> list[Document]:
        found = self._find(schema.RECORDS, {"run": self._uid, **where})
        return sorted(found, key=lambda one: (one["attempt"], one["index"]))

    def _find(self, collection: str, where: Document, projection: Document | None = None) -> list[Document]:
        with explained(self._runs.address):
            found = list(self._database[collection].find(where, projection))
        for document in found:
            schema.check_format(document, self._where)
        return found
