"""Keeping the `metrics` documents that Omniboard draws equal to a run's reduced curves."""

from collections.abc import Mapping

import numpy as np
import xxhash
from bson import ObjectId
from pymongo import ReplaceOne, UpdateOne

from milepost.core.store.journal.blocks import Points
from milepost.observers.outlets.mongo.connection import Document, Store
from milepost.observers.outlets.mongo.schema import derived_id

_DIGESTS = {"name": True, "digest": True}
_AT_ONCE = 100  # Curves. As Python objects, points take many times the memory of their arrays.


class MetricWriter:
    """Sends only the end of a curve that changed. A digest in each document tells if someone else has written."""

    def __init__(self, database: Store, uid: str) -> None:
        self._collection = database.metrics
        self._uid = uid
        self._sent: dict[str, tuple[Points, str]] = {}
        self._entries: dict[str, Document] = {}
        self._others: set[str] = set()  # Stored, but no longer among the curves.

    def send(self, run_id: int, curves: Mapping[str, Points], *, verify: bool) -> list[Document]:
        """Returns the entries of `info.metrics`. With `verify`, nothing is assumed about what is stored."""
        if verify:
            stored = {one["name"]: one.get("digest", "") for one in self._collection.find({"run_id": run_id}, _DIGESTS)}
            self._others = stored.keys() - curves.keys()
            self._sent = {name: sent for name, sent in self._sent.items() if stored.get(name) == sent[1]}
            self._sent.update(
                {name: (points, stored[name]) for name, points in curves.items() if stored.get(name) == _digest(points)}
            )
        for name in self._sent.keys() - curves.keys():
            self._others.add(name)
            del self._sent[name]
        changed = {
            name: (points, _digest(points))
            for name, points in curves.items()
            if name not in self._sent or self._sent[name][0] is not points
        }
        known = [name for name in changed if name in self._sent]
        whole = [name for name in changed if name not in self._sent]
        edits = [self._edit(run_id, name, *changed[name]) for name in known]
        if edits and self._collection.bulk_write(edits, ordered=False).matched_count < len(edits):
            whole += known
        for start in range(0, len(whole), _AT_ONCE):
            documents = [_document(run_id, name, *changed[name]) for name in whole[start : start + _AT_ONCE]]
            writes = [ReplaceOne({"_id": self._id(one["name"])}, one, upsert=True) for one in documents]
            self._collection.bulk_write(writes, ordered=False)
        self._sent.update(changed)
        if list(curves) != list(self._entries):
            self._entries = {name: self._entries.get(name) or self._entry(name) for name in curves}
        return list(self._entries.values())

    def remove_others(self, run_id: int) -> int:
        """Remove the curves that a rewind has left behind, once the run no longer refers to them. Counts them."""
        others = list(self._others)
        self._others = set()
        if not others:
            return 0
        return self._collection.delete_many({"run_id": run_id, "name": {"$in": others}}).deleted_count

    def _id(self, name: str) -> ObjectId:
        return derived_id(self._uid, name)

    def _entry(self, name: str) -> Document:
        return {"name": name, "id": str(self._id(name))}

    def _edit(self, run_id: int, name: str, new: Points, digest: str) -> UpdateOne | ReplaceOne[Document]:
        old, old_digest = self._sent[name]
        size = min(len(old.steps), len(new.steps))
        same = np.logical_and.reduce([one[:size] == other[:size] for one, other in zip(old[:3], new[:3], strict=True)])
        kept = size if same.all() else int(same.argmin())
        where = {"_id": self._id(name), "digest": old_digest}
        if kept < 0.8 * len(new.steps):  # Splicing a point in costs the server several times as much as storing it.
            return ReplaceOne(where, _document(run_id, name, new, digest))
        arrays = {
            key: {"$concatArrays": [{"$slice": [f"${key}", kept]}, {"$literal": tail}]}
            for key, tail in _arrays(new.take(slice(kept, None))).items()
        }
        return UpdateOne(where, [{"$set": {**arrays, "digest": digest}}])


def _digest(points: Points) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(column.tobytes() for column in points[:3]))


def _document(run_id: int, name: str, points: Points, digest: str) -> Document:
    return {"run_id": run_id, "name": name, "digest": digest, **_arrays(points)}


def _arrays(points: Points) -> Document:
    timestamps = (points.times * 1000).astype(np.int64).astype("datetime64[ms]")
    return {"steps": points.steps.tolist(), "values": points.values.tolist(), "timestamps": timestamps.tolist()}
