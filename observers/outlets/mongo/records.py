"""Sending the exact records of attempts and artifacts, as JSON text, which holds what BSON cannot."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash
from bson import ObjectId
from pymongo import ReplaceOne

from milepost.core.errors import DamageError, MilepostError
from milepost.core.store.record_files import decode_record, encode_record
from milepost.core.store.records import Artifact, AttemptRecord
from milepost.observers.outlets.mongo.connection import Document, Store
from milepost.observers.outlets.mongo.schema import FORMAT, RECORDS

_MAX_TEXT = 2**20


class RecordWriter:
    """Make it before the folder is read, so that a folder which is behind what it finds is truly behind."""

    def __init__(self, database: Store, uid: str) -> None:
        self._collection = database[RECORDS]
        self._uid = uid
        stored = sorted(self._collection.find({"run": uid}), key=lambda one: (one["attempt"], one["index"]))
        self._digests = {}
        self._sent_attempts: dict[int, AttemptRecord] = {}
        self._sent_artifacts: dict[tuple[str, int, int], tuple[Artifact, ObjectId | None]] = {}
        self._artifact_counts: Counter[int] = Counter()  # By attempt.
        self.attempts: list[AttemptRecord] = []  # As the database had them at first.
        self.artifacts: list[Artifact] = []
        for document in stored:
            try:
                record = record_in(document, RECORDS)
                if document["kind"] == "attempt":
                    self.attempts.append(AttemptRecord.from_record(record, RECORDS))
                else:
                    self.artifacts.append(Artifact.from_record(record, RECORDS))
            except DamageError:
                continue  # It is sent again.
            self._digests[document["kind"], document["attempt"], document["index"]] = document["digest"]
        self._ended = {attempt.number for attempt in self.attempts if attempt.stopped}

    def check_same_history(self, attempts: Sequence[AttemptRecord]) -> None:
        """A copied folder keeps its uid. If both copies go on, their points must not be mixed."""
        newest = attempts[-1]
        started = {attempt.number: attempt.started for attempt in attempts}
        for stored in self.attempts:
            is_ahead = stored.number > newest.number or (stored.number == newest.number and self._is_stale(newest))
            if is_ahead or started.get(stored.number, stored.started) != stored.started:
                raise MilepostError(
                    f"the database holds attempt {stored.number} from another copy of this run folder. "
                    "Sync that copy, or send this one to another database."
                )

    def send_attempts(self, attempts: Sequence[AttemptRecord]) -> list[AttemptRecord]:
        """Returns those that are not as they were at the last call."""
        changed = [one for one in attempts if not _is_same(one, self._sent_attempts.get(one.number))]
        current = [attempt for attempt in changed if not self._is_stale(attempt)]
        self._send({("attempt", one.number, 0): (one.to_record(), {"started": one.started}) for one in current})
        self._sent_attempts.update({one.number: one for one in changed})
        return changed

    def _is_stale(self, attempt: AttemptRecord) -> bool:
        return attempt.number in self._ended and not attempt.stopped

    def send_artifacts(self, artifacts: Sequence[Artifact], ids: Mapping[str, ObjectId], *, from_start: bool) -> None:
        """All of the run's, or those that follow the ones of the last call."""
        if from_start:
            self._artifact_counts.clear()
        records = {}
        for artifact in artifacts:
            key = "artifact", artifact.attempt, self._artifact_counts[artifact.attempt]
            self._artifact_counts[artifact.attempt] += 1
            file_id = ids.get(artifact.file)
            if self._sent_artifacts.get(key) != (artifact, file_id):
                self._sent_artifacts[key] = artifact, file_id
                records[key] = vars(artifact), {"file": artifact.file, "file_id": file_id}
        self._send(records)

    def _send(self, records: Mapping[tuple[str, int, int], tuple[dict[str, Any], Document]]) -> None:
        writes = []
        digests = {}
        for key, (record, fields) in records.items():
            text = encode_record(record)
            digests[key] = _digest(text, fields)
            if digests[key] != self._digests.get(key):
                where = {"run": self._uid, "kind": key[0], "attempt": key[1], "index": key[2]}
                document = {"format": FORMAT, **where, **fields, "digest": digests[key]}
                if len(text) <= _MAX_TEXT:
                    document["json"] = text
                else:
                    document["zlib"] = zlib.compress(text.encode())
                writes.append(ReplaceOne(where, document, upsert=True))
        if writes:
            self._collection.bulk_write(writes)
        self._digests.update(digests)


def _is_same(attempt: AttemptRecord, other: AttemptRecord | None) -> bool:
    """Whether both come from one reading of its file. Equality would take longer, and take 1 for True."""
    if other is None or attempt is other:
        return attempt is other
    return attempt.status == other.status and attempt.config is other.config


def record_in(document: Document, where: object) -> dict[str, Any]:
    try:
        if "json" in document:
            text = document["json"]
        else:
            text = zlib.decompress(document["zlib"]).decode()
    except zlib.error as error:
        raise DamageError(f"{where} is damaged: {error}") from None
    # In format 1 the record has no checksum of its own, but the digest serves.
    fields: Document = {key: document[key] for key in ("started", "file", "file_id") if key in document}
    if document["format"] == 1 and document["digest"] != _digest(text, fields):
        raise DamageError(f"{where} is damaged: a record fails its checksum")
    return decode_record(text, where)


def _digest(text: str, fields: Document) -> str:
    return xxhash.xxh3_64_hexdigest(f"{text}{fields}".encode())
