"""Reading mirrored runs from MongoDB, as the same records and numbers that their folders hold."""

import re
import time
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from gridfs import GridFSBucket
from gridfs.errors import CorruptGridFile, NoFile

from milepost.analysis.reading.mongo_connection import MongoConnection
from milepost.analysis.reading.stock.mongo_storage import StockMongoRun
from milepost.analysis.reading.stock.stock_run import well_formed
from milepost.core.errors import DamageError, DamageWarning, MilepostError, NotFoundError
from milepost.core.store import lineage
from milepost.core.store.code.code_archive import zip_code
from milepost.core.store.files import md5_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Block, Points, concatenate
from milepost.core.store.labels import LabelLog
from milepost.core.store.record_files import decode_record
from milepost.core.store.records import (
    DEAD,
    DEAD_AFTER_SECONDS,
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
from milepost.observers.outlets.mongo import labels, schema
from milepost.observers.outlets.mongo.address import Address
from milepost.observers.outlets.mongo.connection import Document, explained
from milepost.observers.outlets.mongo.display import text
from milepost.observers.outlets.mongo.identity import of_any_copy
from milepost.observers.outlets.mongo.records import record_in

_READ_TRIES = 20
_BLOCKS_AT_ONCE = 128  # Names times blocks, which is at most a million points.
_FIELDS = ["milepost.format", "milepost.uid", "milepost.name", "milepost.manifest", "experiment.name"]


class MongoRuns:
    """The runs of one database, ours and stock. The connection lasts until `close`, or while this or a run is used."""

    def __init__(self, address: Address) -> None:
        self._connection = MongoConnection(address)

    def close(self) -> None:
        self._connection.close()

    def sources(self) -> "list[MongoRun | StockMongoRun]":
        """In the order of their ids. Nothing is checked until a run is read, so a malformed one hides no other."""
        return self._matching({})

    def candidates(self, key: str) -> "list[MongoRun | StockMongoRun]":
        """Those that have this name, or the id that it ends in. Both are indexed."""
        last = text(key.rpartition("#")[2])
        ids: list[str | int] = [last]
        if re.fullmatch(r"[0-9]{1,18}", last):
            ids.append(int(last))
        return self._matching({"$or": [{"milepost.name": text(key)}, {"_id": {"$in": ids}}]})

    def _matching(self, query: Document) -> "list[MongoRun | StockMongoRun]":
        with explained(self._connection.address):
            documents = list(self._connection.database.runs.find(query, _FIELDS).sort("_id"))
        sources: list[MongoRun | StockMongoRun] = []
        for document in documents:
            if "milepost" in document:
                sources.append(MongoRun(self._connection, document))
            else:
                sources.append(StockMongoRun(self._connection, document))
        return sources

    def copies_of(self, folder: RunFolder) -> "list[MongoRun]":
        """The runs that may be this folder's, those of its name first."""
        queries = [{"milepost.name": text(folder.name)}]
        with suppress(DamageError, FileNotFoundError):
            queries.append(of_any_copy(folder.manifest().uid))
        runs = self._connection.database.runs
        with explained(self._connection.address):
            return [MongoRun(self._connection, one) for query in queries for one in runs.find(query, _FIELDS)]


class _Fetched(NamedTuple):
    """A metric's points in one journal, up to and including the first `filled` of `block`."""

    points: Points
    block: int = 0
    filled: int = 0

    def continued(self, chunks: list[Document]) -> "_Fetched":
        last = max((chunk["block"] for chunk in chunks), default=self.block)
        start = self.block, self.filled
        earlier = schema.assemble([chunk for chunk in chunks if chunk["block"] < last], start)
        latest = schema.assemble([chunk for chunk in chunks if chunk["block"] == last], start)
        filled = len(latest.steps)
        if last == self.block:
            filled += self.filled
        return _Fetched(concatenate([self.points, earlier, latest]), last, filled)


_NOTHING = _Fetched(concatenate([]))


class MongoRun(RunSource):
    def __init__(self, connection: MongoConnection, document: Document) -> None:
        self.id: int = document["_id"]
        self._connection = connection
        self._database = connection.database
        self._where = f"run {self.id} in {connection.address}"
        self._stored: Document = {}
        if isinstance(document["milepost"], dict):
            self._stored = document["milepost"]
        self._outlined: tuple[list[Document], list[AttemptRecord]] | None = None
        self._parsed: dict[str, Artifact] = {}  # By their text. A live page asks for thousands again and again.
        self._fetched: dict[tuple[JournalId, str], _Fetched] = {}  # So that a poll fetches only what is new.

    @property
    def name(self) -> str:
        return str(self._stored.get("name", self.id))

    def manifest(self) -> Manifest:
        with well_formed(self._where):
            schema.check_format(self._stored, self._where)
            return Manifest.from_record(decode_record(self._stored["manifest"], self._where), self._where)

    def name_now(self, other: Parent) -> str | None:
        with explained(self._connection.address):
            found = self._database.runs.find_one({"milepost.uid": other.uid}, ["milepost.name"])
        if found is None:
            return None
        return cast(str | None, found["milepost"].get("name"))

    @property
    def _uid(self) -> str:
        """The manifest's, but for a copied folder."""
        with well_formed(self._where):
            schema.check_format(self._stored, self._where)
            return str(self._stored["uid"])

    def attempts(self) -> list[AttemptRecord]:
        with well_formed(self._where):
            return self._attempts_in(self._records({"kind": "attempt"}))

    def newest_attempt(self) -> tuple[AttemptRecord, int]:
        listed = self._list_attempts()
        numbers = [one["attempt"] for one in listed[-1:]]
        return self._attempts_in(self._records({"kind": "attempt", "attempt": {"$in": numbers}}))[-1], len(listed)

    def outlines(self) -> list[AttemptRecord]:
        """Fetching the records takes longer than reading most curves, so they are kept until one changes."""
        listed = self._list_attempts()
        if self._outlined is None or self._outlined[0] != listed:
            self._outlined = listed, [replace(attempt, config={}, code={}) for attempt in self.attempts()]
        return self._outlined[1]

    def _list_attempts(self) -> list[Document]:
        fields = {"_id": False, "format": True, "attempt": True, "digest": True}
        found = self._find(schema.RECORDS, {"run": self._uid, "kind": "attempt"}, fields)
        with well_formed(self._where):
            return sorted(found, key=lambda one: one["attempt"])

    def _attempts_in(self, records: list[Document]) -> list[AttemptRecord]:
        """The last of `records` is the run's newest."""
        with well_formed(self._where):
            attempts = [AttemptRecord.from_record(record_in(one, self._where), self._where) for one in records]
        if not attempts:
            raise DamageError(f"{self._where} is damaged: it has no attempt")
        live = attempts[-1].status == RUNNING and self._has_heartbeat()
        for index, attempt in enumerate(attempts):
            is_live = live and index == len(attempts) - 1
            if attempt.status == RUNNING and not is_live:
                attempts[index] = replace(attempt, status=DEAD)
        return attempts

    def all_checkpoints(self) -> list[Checkpoint]:
        """Their paths are those on the machine that wrote them."""
        stored = self._run("milepost.folder", "milepost.checkpoints")["milepost"]
        folder = RunFolder(Path(stored["folder"]))
        positions = (Position(one["attempt"], one["step"]) for one in stored["checkpoints"])
        return [Checkpoint(*position, folder.checkpoint_path(position)) for position in positions]

    def stored_labels(self) -> LabelLog:
        return labels.labels_in(self._run(*labels.FIELDS), self._where)

    def pinned(self) -> set[Position]:
        return {Position(**one) for one in self._run("milepost.pins")["milepost"].get("pins", ())}

    def all_artifacts(self) -> list[Artifact]:
        artifacts = []
        for document in self._records({"kind": "artifact"}):
            artifact = self._parsed.get(document.get("json", ""))
            if artifact is None:
                artifact = Artifact.from_record(record_in(document, self._where), self._where)
                if artifact.is_medium and "json" in document:
                    self._parsed[document["json"]] = artifact
            artifacts.append(artifact)
        return artifacts

    def artifacts(self) -> list[Artifact]:
        promised = sum(attempt.artifact_count for attempt in self.attempts())
        listed = self.all_artifacts()
        if len(listed) < promised:
            warnings.warn(f"{self._where} lists {len(listed)} of {promised} artifacts", DamageWarning, stacklevel=2)
        return lineage.branch_artifacts(self.branch(), listed)

    def read_artifact(self, artifact: Artifact) -> bytes:
        """If it was added again in its step, the new content."""
        if artifact.is_medium:  # None is ever replaced, so the records need not be searched.
            what = f"the {artifact.kind} {artifact.name!r} at step {artifact.step}"
            return self._read_file(schema.artifact_id(self._uid, artifact), artifact.digest, what)
        where = {"kind": "artifact", "attempt": artifact.attempt}
        stored = [one for one in self._records({**where, "file": artifact.file}) if one["file_id"]]
        for document in reversed(stored or self._records(where)):
            version = Artifact.from_record(record_in(document, self._where), self._where)
            if version.slot == artifact.slot:
                return self._read_file(document["file_id"], version.digest, f"artifact {artifact.name!r}")
        raise DamageError(f"artifact {artifact.name!r} of {self._where} is missing")

    def sources_archive(self, attempt: AttemptRecord) -> bytes:
        return zip_code({name: self._read_source(name, digest) for name, digest in attempt.code.get("sources", ())})

    def read_source(self, attempt: AttemptRecord, name: str) -> bytes | None:
        try:
            return self._read_source(name, dict(attempt.code["sources"])[name])
        except DamageError as error:
            warnings.warn(str(error), DamageWarning, stacklevel=2)
            return None

    def _read_source(self, name: str, digest: str) -> bytes:
        return self._read_file(schema.derived_id("source", name, digest), digest, f"the source file {name!r}")

    def _read_file(self, file_id: object, digest: str, what: str) -> bytes:
        with explained(self._connection.address):
            try:
                with GridFSBucket(self._database).open_download_stream(file_id) as file:
                    content = file.read()
            except (NoFile, CorruptGridFile):
                raise DamageError(f"{what} of {self._where} is missing or cut short") from None
        if md5_of(content) != digest:
            raise DamageError(f"{what} of {self._where} is damaged: it fails its checksum")
        return content

    def journals(self) -> list[JournalId]:
        found = self._find(schema.JOURNALS, {"run": self._uid}, {"names": False})
        return sorted(JournalId(one["attempt"], one["side"]) for one in found)

    def names_in(self, journal: JournalId) -> list[str]:
        found = self._find(schema.JOURNALS, schema.journal_key(self._uid, journal))
        if not found:
            return []
        return list(dict.fromkeys(found[0]["names"]))  # Two writers may have added the same name.

    def metric_names(self) -> list[str]:
        attempts = [segment.attempt for segment in self.branch()]
        found = self._find(schema.JOURNALS, {"run": self._uid, "attempt": {"$in": attempts}})
        return sorted({name for journal in found for name in journal["names"]})

    def points_in(self, journal: JournalId, name: str) -> Points:
        return self.points_by_name(journal)(name)

    def points_by_name(self, journal: JournalId) -> Callable[[str], Points]:
        """Whoever asks for a second name mostly wants all, in order. So short curves are then fetched together."""
        found = self._find(schema.JOURNALS, schema.journal_key(self._uid, journal))
        if not found:
            return lambda name: concatenate([])
        state = found[0]
        names = sorted(set(state.pop("names")))
        where = f"the journal of attempt {journal.attempt} of {self._where}"
        ready: dict[str, tuple[Points, bool]] = {}

        def points_of(name: str) -> Points:
            nonlocal state
            if state["damaged"]:
                warnings.warn(f"{where} lacks points that its folder had lost", DamageWarning, stacklevel=2)
            place = bisect_left(names, name)
            if names[place : place + 1] != [name]:
                return concatenate([])
            if name not in ready:
                count = 1
                if ready:
                    count = max(_BLOCKS_AT_ONCE // (state["block"] + 1), 1)
                wanted = [one for one in names[place : place + count] if one not in ready]
                state, chunks = self._new_chunks(journal, wanted, state)
                for one in wanted:
                    ready[one] = self._take_in(journal, one, chunks[one], keep=not state["damaged"])
            points, is_intact = ready[name]
            if not is_intact:
                warnings.warn(f"{where} is damaged: points of {name!r} are left out", DamageWarning, stacklevel=2)
            return points.take(np.arange(len(points.steps)))  # A copy, which the caller may change.

        return points_of

    def _new_chunks(
        self, journal: JournalId, names: list[str], state: Document
    ) -> tuple[Document, dict[str, list[Document]]]:
        """By name, and with the journal's document that they go with. `state` is that as it was last seen."""
        key = schema.journal_key(self._uid, journal)
        by_place = defaultdict(list)
        for name in names:
            known = self._fetched.get((journal, name), _NOTHING)
            by_place[known.block, known.filled].append(name)
        for _ in range(_READ_TRIES):
            chunks = defaultdict(list)
            for (block, filled), own in by_place.items():
                blocks = {"$gte": block, "$lte": state["block"]}
                later = [{"block": {"$gt": block}}, {"stop": {"$gt": filled}}]
                for chunk in self._find(schema.CHUNKS, {**key, "name": {"$in": own}, "block": blocks, "$or": later}):
                    chunks[chunk["name"]].append(chunk)
            # A writer that replaces small chunks by a large one could have made the query miss both.
            after = self._find(schema.JOURNALS, key, {"names": False})
            if not after:
                raise NotFoundError(f"{self._where} has been deleted")
            if after[0] == state:
                return state, chunks
            state = after[0]
        raise MilepostError(f"{self._where} is being synced faster than it can be read. Try again in a moment.")

    def _take_in(self, journal: JournalId, name: str, chunks: list[Document], *, keep: bool) -> tuple[Points, bool]:
        """All points so far, and whether the new chunks are intact. A repair may put points among those not kept."""
        known = self._fetched.get((journal, name), _NOTHING).continued(chunks)
        is_intact = all(map(schema.is_intact, chunks))
        if keep and is_intact:
            self._fetched[journal, name] = known
        return known.points, is_intact

    def blocks(self, journal: JournalId) -> list[Block]:
        return schema.assemble_blocks(self._find(schema.CHUNKS, schema.journal_key(self._uid, journal)))

    def fetch_checkpoint(self, checkpoint: Checkpoint) -> bool:
        return False  # MongoDB holds no weights.

    def step(self) -> int:
        return int(self._run("milepost.step")["milepost"]["step"])

    def progress(self, attempt: AttemptRecord) -> object:
        key = schema.journal_key(self._uid, JournalId(attempt.number))
        journals = self._find(schema.JOURNALS, key, {"names": False})
        latest = {**key, "block": {"$gte": max((one["block"] for one in journals), default=0)}}
        artifacts = {"run": self._uid, "kind": "artifact", "attempt": attempt.number}
        with explained(self._connection.address):
            chunks = self._database[schema.CHUNKS].count_documents(latest)
            return journals, chunks, self._database[schema.RECORDS].count_documents(artifacts)

    def _has_heartbeat(self) -> bool:
        heartbeat = self._run("heartbeat")["heartbeat"].replace(tzinfo=UTC)
        return bool(time.time() - heartbeat.timestamp() <= DEAD_AFTER_SECONDS)

    def _run(self, *fields: str) -> Document:
        with explained(self._connection.address):
            found = self._database.runs.find_one({"milepost.uid": self._uid}, [*fields, "milepost.format"])
        if found is None:
            raise NotFoundError(f"{self._where} has been deleted")
        schema.check_format(found["milepost"], self._where)
        return found

    def _records(self, where: Document) -> list[Document]:
        found = self._find(schema.RECORDS, {"run": self._uid, **where})
        return sorted(found, key=lambda one: (one["attempt"], one["index"]))

    def _find(self, collection: str, where: Document, projection: Document | None = None) -> list[Document]:
        with explained(self._connection.address):
            found = list(self._database[collection].find(where, projection))
        for document in found:
            schema.check_format(document, self._where)
        return found
