"""The collections, indexes and encodings that the mirror and its readers share (docs/formats.md)."""

import hashlib
import json
from collections.abc import Iterable, Sequence

import numpy as np
from bson import ObjectId
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError

from milepost.core.errors import NewerFormatError
from milepost.core.store.blocks import Points, concatenate
from milepost.core.store.records import JournalId
from milepost.observers.mongo.connection import Document, Store

FORMAT = 1
RECORDS, JOURNALS, CHUNKS = "milepost.records", "milepost.journals", "milepost.chunks"

_COLUMNS = {"steps": "<i8", "values": "<f8", "times": "<f8", "at": "<i8"}
_DUPLICATE_KEY = 11000
_UNIQUE = {
    RECORDS: ("run", "kind", "attempt", "index"),
    JOURNALS: ("run", "attempt", "side"),
    CHUNKS: ("run", "attempt", "side", "name", "block", "start", "stop", "sealed"),
    "fs.chunks": ("files_id", "n"),
}


def create_indexes(database: Store) -> None:
    """The unique ones are what makes a repeated or concurrent write harmless."""
    database.runs.create_index("milepost.uid", unique=True, sparse=True)
    database.metrics.create_index([("run_id", 1), ("name", 1)])
    for collection, keys in _UNIQUE.items():
        database[collection].create_index([(key, 1) for key in keys], unique=True)


def check_format(document: Document, where: str) -> None:
    if document["format"] > FORMAT:
        raise NewerFormatError(where, document["format"], FORMAT)


def derived_id(*parts: object) -> ObjectId:
    """An id that every writer arrives at by itself."""
    return ObjectId(hashlib.sha256(json.dumps(parts).encode()).digest()[:12])


def insert_missing(collection: Collection[Document], documents: Sequence[Document]) -> None:
    """Insert documents whose unique key determines their content, passing over those that are there."""
    try:
        if documents:
            collection.insert_many(documents, ordered=False)
    except BulkWriteError as error:
        failures = error.details["writeErrors"]
        if error.details.get("writeConcernErrors") or any(one["code"] != _DUPLICATE_KEY for one in failures):
            raise


def journal_key(uid: str, journal: JournalId) -> Document:
    # Not the integer id, which another run may be given once this one has been deleted in Omniboard.
    return {"run": uid, "attempt": journal.attempt, "side": journal.side}


def encode_points(points: Points) -> Document:
    columns = zip(_COLUMNS.items(), points, strict=True)
    return {key: array.astype(dtype, copy=False).tobytes() for (key, dtype), array in columns if array is not None}


def assemble(chunks: Iterable[Document]) -> Points:
    """One metric's points in one journal. Chunks of an open block may overlap, since writers do not take turns."""
    parts: list[Points] = []
    block, filled = -1, 0
    for chunk in sorted(chunks, key=lambda one: (one["block"], not one["sealed"], one["start"], -one["stop"])):
        if chunk["block"] != block:
            block, filled = chunk["block"], 0
        if chunk["start"] <= filled < chunk["stop"]:
            steps, values, times, *at = (np.frombuffer(chunk[key], _COLUMNS[key]) for key in _COLUMNS if key in chunk)
            parts.append(Points(steps, values, times, *at).take(slice(filled - chunk["start"], None)))
            filled = -1 if chunk["sealed"] else chunk["stop"]
    points = concatenate(parts)
    # A lone chunk is a read-only view of its document, and a folder's arrays can be written to.
    return points.take(np.arange(len(points.steps))) if len(parts) == 1 else points
