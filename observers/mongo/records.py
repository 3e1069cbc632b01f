"""Sending the exact records of attempts and artifacts, as JSON text, which holds what BSON cannot."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash
from bson import ObjectId
from pymongo import ReplaceOne

from milepost.core.errors import MilepostError
from milepost.core.store.records import Artifact, Attempt
from milepost.observers.mongo.connection import Document, Store
from milepost.observers.mongo.schema import FORMAT, RECORDS

_MAX_TEXT = 2**20


class RecordWriter:
    def __init__(self, database: Store, uid: str) -> None:
        self._collection, self._uid = database[RECORDS], uid
        stored = list(self._collection.find({"run": uid}, {"json": False, "zlib": False}))
        self._digests = {(one["kind"], one["attempt"], one["index"]): one["digest"] for one in stored}
        self._started = {one["attempt"]: one["started"] for one in stored if one["kind"] == "attempt"}

    def check_same_history(self, attempts: Sequence[Attempt]) -> None:
        """A copied folder keeps its uid. If both copies go on, their points must not be mixed."""
        started = {attempt.number: attempt.started for attempt in attempts}
        for number, stored in self._started.items():
            if number > attempts[-1].number or started.get(number, stored) != stored:
                raise MilepostError(
                    f"the database holds attempt {number} from another copy of this run folder. "
                    "Sync that copy, or send this one to another database."
                )

    def send_attempts(self, attempts: Sequence[Attempt]) -> None:
        self._send({("attempt", one.number, 0): (one.to_record(), {"started": one.started}) for one in attempts})

    def send_artifacts(self, artifacts: Sequence[Artifact], ids: Mapping[str, ObjectId]) -> None:
        records = {}
        counts: Counter[int] = Counter()
        for artifact in artifacts:
            fields = {"file": artifact.file, "file_id": ids.get(artifact.file)}
            records["artifact", artifact.attempt, counts[artifact.attempt]] = vars(artifact), fields
            counts[artifact.attempt] += 1
        self._send(records)

    def _send(self, records: Mapping[tuple[str, int, int], tuple[dict[str, Any], Document]]) -> None:
        writes, digests = [], {}
        for key, (record, fields) in records.items():
            text = json.dumps(record)
            digests[key] = xxhash.xxh3_64_hexdigest(f"{text}{fields}".encode())
            if digests[key] != self._digests.get(key):
                where = {"run": self._uid, "kind": key[0], "attempt": key[1], "index": key[2]}
                content = {"json": text} if len(text) <= _MAX_TEXT else {"zlib": zlib.compress(text.encode())}
                document = {"format": FORMAT, **where, **fields, "digest": digests[key], **content}
                writes.append(ReplaceOne(where, document, upsert=True))
        if writes:
            self._collection.bulk_write(writes)
        self._digests.update(digests)


def decode_record(document: Document) -> dict[str, Any]:
    return json.loads(document["json"] if "json" in document else zlib.decompress(document["zlib"]))
