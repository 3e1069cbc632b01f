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
        self._collection, self._uid = database[RECORDS], uid
        stored = sorted(self._collection.find({"run": uid}), key=lambda one: (one["attempt"], one["index"]))
        self._digests = {}
        self._sent: dict[tuple[str, int, int], tuple[Artifact, ObjectId | None]] = {}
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

    def send_attempts(self, attempts: Sequence[AttemptRecord]) -> None:
        current = [attempt for attempt in attempts if not self._is_stale(attempt)]
        self._send({("attempt", one.number, 0): (one.to_record(), {"started": one.started}) for one in current})

    def _is_stale(self, attempt: AttemptRecord) -> bool:
        return attempt.number in self._ended and not attempt.stopped

    def send_artifacts(self, artifacts: Sequence[Artifact], ids: Mapping[str, ObjectId]) -> None:
        records = {}
        counts: Counter[int] = Counter()
        sent = {}
        for artifact in artifacts:
            key = "artifact", artifact.attempt, counts[artifact.attempt]
            counts[artifact.attempt] += 1
            file_id = ids.get(artifact.file)
            sent[key] = artifact, file_id
            if sent[key] != self._sent.get(key):  # Or each new medium would have all the others encoded again.
                records[key] = vars(artifact), {"file": artifact.file, "file_id": file_id}
        self._send(records)
        self._sent = sent

    def _send(self, records: Mapping[tuple[str, int, int], tuple[dict[str, Any], Document]]) -> None:
        writes, digests = [], {}
        for key, (record, fields) in records.items():
            text = encode_record(record)
            digests[key] = _digest(text, fields)
            if digests[key] != self._digests.get(key):
                where = {"run": self._uid, "kind": key[0], "attempt": key[1], "index": key[2]}
                content = {"json": text} if len(text) <= _MAX_TEXT else {"zlib": zlib.compress(text.encode())}
                document = {"format": FORMAT, **where, **fields, "digest": digests[key], **content}
                writes.append(ReplaceOne(where, document, upsert=True))
        if writes:
            self._collection.bulk_write(writes)
        self._digests.update(digests)


def record_in(document: Document, where: object) -> dict[str, Any]:
    try:
        text = document["json"] if "json" in document else zlib.decompress(document["zlib"]).decode()
    except zlib.error as error:
        raise DamageError(f"{where} is damaged: {error}") from None
    # In format 1 the record has no checksum of its own, but the digest serves.
    fields: Document = {key: document[key] for key in ("started", "file", "file_id") if key in document}
    if document["format"] == 1 and document["digest"] != _digest(text, fields):
        raise DamageError(f"{where} is damaged: a record fails its checksum")
    return decode_record(text, where)


def _digest(text: str, fields: Document) -> str:
    return xxhash.xxh3_64_hexdigest(f"{text}{fields}".encode())
