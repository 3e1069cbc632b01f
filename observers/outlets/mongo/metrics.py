"""Keeping the `metrics` documents that Omniboard draws equal to a run's reduced curves."""

from collections.abc import Mapping

import numpy as np
import xxhash
from pymongo import ReplaceOne, UpdateOne

from milepost.core.store.journal.blocks import Points
from milepost.observers.outlets.mongo.connection import Document, Store
from milepost.observers.outlets.mongo.schema import derived_id

_DIGESTS = {"name": True, "digest": True}


class MetricWriter:
    """Sends only the end of a curve that changed. A digest in each document tells if someone else has written."""

    def __init__(self, database: Store, uid: str) -> None:
        self._collection, self._uid = database.metrics, uid
        self._sent: dict[str, tuple[Points, str]] = {}

    def send(self, run_id: int, curves: Mapping[str, Points], *, verify: bool) -> list[Document]:
        """Returns the entries of `info.metrics`. With `verify`, nothing is assumed about what is stored."""
        if verify:
            stored = {one["name"]: one.get("digest", "") for one in self._collection.find({"run_id": run_id}, _DIGESTS)}
            self._sent = {name: sent for name, sent in self._sent.items() if stored.get(name) == sent[1]}
            self._sent.update(
                {name: (points, stored[name]) for name, points in curves.items() if stored.get(name) == _digest(points)}
            )
        self._sent = {name: sent for name, sent in self._sent.items() if name in curves}
        changed = {
            name: (points, _digest(points))
            for name, points in curves.items()
            if name not in self._sent or self._sent[name][0] is not points
        }
        edits = [self._edit(run_id, name, *changed[name]) for name in changed if name in self._sent]
        edited = not edits or self._collection.bulk_write(edits, ordered=False).matched_count == len(edits)
        for name, (points, digest) in changed.items():
            if not edited or name not in self._sent:
                document = _document(run_id, name, points, digest)
                self._collection.replace_one({"_id": derived_id(self._uid, name)}, document, upsert=True)
        self._sent.update(changed)
        return [{"name": name, "id": str(derived_id(self._uid, name))} for name in curves]

    def remove_others(self, run_id: int) -> int:
        """Remove the curves that a rewind has left behind, once the run no longer refers to them. Counts them."""
        return self._collection.delete_many({"run_id": run_id, "name": {"$nin": list(self._sent)}}).deleted_count

    def _edit(self, run_id: int, name: str, new: Points, digest: str) -> UpdateOne | ReplaceOne[Document]:
        old, old_digest = self._sent[name]
        size = min(len(old.steps), len(new.steps))
        same = np.logical_and.reduce([one[:size] == other[:size] for one, other in zip(old[:3], new[:3], strict=True)])
        kept = size if same.all() else int(same.argmin())
        where = {"_id": derived_id(self._uid, name), "digest": old_digest}
        if kept < len(new.steps) / 4:  # Splicing a point in costs the server more than storing it.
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
