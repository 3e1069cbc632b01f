"""The collections, indexes and encodings that the mirror and its readers share (docs/reference/formats.md)."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import xxhash
from bson import ObjectId
from pymongo.collection import Collection
from pymongo.errors import BulkWriteError

from milepost.core.errors import NewerFormatError
from milepost.core.store.journal.blocks import Block, Points, concatenate
from milepost.core.store.journal.mending import block_of
from milepost.core.store.records import Artifact, JournalId
from milepost.observers.outlets.mongo.connection import Document, Store

FORMAT = 2
RECORDS = "milepost.records"
JOURNALS = "milepost.journals"
CHUNKS = "milepost.chunks"
NAMES = "milepost.names"  # By these, what is left of a run is found once its `runs` document is gone.
OFFERED_COLUMNS = "milepost.columns"  # Omniboard's columns that have been added once, and never are again.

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
    database.runs.create_index("milepost.name")
    database.metrics.create_index([("run_id", 1), ("name", 1)])
    for collection, keys in _UNIQUE.items():
        database[collection].create_index([(key, 1) for key in keys], unique=True)


def check_format(document: Document, where: str) -> None:
    if document["format"] > FORMAT:
        raise NewerFormatError(where, document["format"], FORMAT)


def derived_id(*parts: object) -> ObjectId:
    """An id that every writer arrives at by itself."""
    return ObjectId(hashlib.sha256(json.dumps(parts).encode()).digest()[:12])


def artifact_id(uid: str, artifact: Artifact) -> ObjectId:
    """That of its file. Runs share none, since deleting a run in Omniboard deletes its artifacts."""
    return derived_id(uid, artifact.file, artifact.digest)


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
    fields = {key: array.astype(dtype, copy=False).tobytes() for (key, dtype), array in columns if array is not None}
    return {**fields, "checksum": _checksum(fields)}


def is_intact(chunk: Document) -> bool:
    """A chunk of format 1 has no checksum, and is taken on trust."""
    return chunk["format"] == 1 or chunk.get("checksum") == _checksum(chunk)


def _checksum(chunk: Document) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(chunk.get(key, b"") for key in _COLUMNS))


def assemble(chunks: Iterable[Document], start: tuple[int, int] = (-1, 0)) -> Points:
    """One metric's points in one journal. Chunks of an open block may overlap, since writers do not take turns.

    `start` is a block, and how many of its points the caller has already.
    """
    parts: list[Points] = []
    block, filled = start
    intact = filter(is_intact, chunks)
    for chunk in sorted(intact, key=lambda one: (one["block"], not one["sealed"], one["start"], -one["stop"])):
        if chunk["block"] != block:
            block = chunk["block"]
            filled = 0
        if chunk["start"] <= filled < chunk["stop"]:
            steps, values, times, *at = (np.frombuffer(chunk[key], _COLUMNS[key]) for key in _COLUMNS if key in chunk)
            parts.append(Points(steps, values, times, *at).take(slice(filled - chunk["start"], None)))
            filled = -1 if chunk["sealed"] else chunk["stop"]
    points = concatenate(parts)
    if len(parts) == 1:  # A lone chunk is a read-only view of its document, and a folder's arrays can be written to.
        return points.take(np.arange(len(points.steps)))
    return points


def assemble_blocks(chunks: Iterable[Document]) -> list[Block]:
    """A journal's blocks, from all its chunks."""
    by_block: dict[int, list[Document]] = defaultdict(list)
    for chunk in chunks:
        by_block[chunk["block"]].append(chunk)
    blocks = []
    for number, own in sorted(by_block.items()):
        by_name: dict[str, list[Document]] = defaultdict(list)
        for chunk in own:
            by_name[chunk["name"]].append(chunk)
        columns = {name: assemble(its) for name, its in by_name.items()}
        whole = all(is_intact(chunk) and chunk.get("whole", True) for chunk in own)
        sealed = all(any(chunk["sealed"] for chunk in its) for its in by_name.values())
        columns = {name: points for name, points in columns.items() if len(points.steps)}
        blocks.append(block_of(number, columns, sealed=sealed, whole=whole))
    return blocks
