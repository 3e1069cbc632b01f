"""Finding a run's documents in MongoDB, and renaming or removing them."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC
from functools import cache
from pathlib import Path

from bson import ObjectId

from milepost.core.errors import DamageError, UsageError, listed
from milepost.core.notices import logger
from milepost.core.store.folder import RunFolder
from milepost.core.store.labels import LabelLog
from milepost.core.store.records import DEAD_AFTER_SECONDS, RUNNING, AttemptRecord
from milepost.core.store.upkeep.known_mirrors import holds_run, is_same_place
from milepost.observers.outlets.copies import Copy
from milepost.observers.outlets.mongo import labels
from milepost.observers.outlets.mongo.address import Address
from milepost.observers.outlets.mongo.connection import Document, Store, connect, explained
from milepost.observers.outlets.mongo.display import text
from milepost.observers.outlets.mongo.identity import find_document, note_name, of_any_copy
from milepost.observers.outlets.mongo.overview import NON_FINITE
from milepost.observers.outlets.mongo.records import record_in
from milepost.observers.outlets.mongo.schema import (
    CHUNKS,
    JOURNALS,
    NAMES,
    RECORDS,
    check_format,
    derived_id,
    insert_missing,
)

_BATCH = 10_000  # Ids in one request.
# Without these, the next sync assumes nothing about what is stored.
_START_AFRESH = {"$unset": {"milepost.fingerprint": True, "milepost.writer": True}}
_FIELDS = [
    *("status", "heartbeat", "info.run_name", *labels.FIELDS),
    *(f"milepost.{field}" for field in ("format", "uid", "name", "folder", "step")),
]

_Source = tuple[str, str]  # A file's name and digest.


class DatabaseKeeper:
    def __init__(self, address: Address, database: Store | None = None) -> None:
        self._address = address
        self._database = connect(address) if database is None else database
        self._say_once = cache(logger.info)

    def __str__(self) -> str:
        return str(self._address)

    def close(self) -> None:
        self._database.client.close()

    def names(self) -> list[str]:
        """Those that several runs share are `name#id`."""
        with explained(self._address):
            ids: dict[str, list[object]] = {one["name"]: [] for one in self._database[NAMES].find({}, ["name"])}
            for document in self._database.runs.find({"milepost.name": {"$exists": True}}, ["milepost.name"]):
                ids.setdefault(document["milepost"]["name"], []).append(document["_id"])
        shared = [f"{name}#{one}" for name, its in ids.items() if len(its) > 1 for one in its]
        return [*(name for name, its in ids.items() if len(its) <= 1), *shared]

    def named(self, name: str, root: Path | None = None, uid: str | None = None) -> list[Copy]:
        runs = self._database.runs

        def is_meant(key: str, place: str) -> bool:
            """People share databases, and their runs share names."""
            if root is None:
                return True
            if uid is None:
                return is_same_place(Path(place), root / name)
            return key.partition("-")[0] == uid and not holds_run(Path(place), uid)

        with explained(self._address):
            documents = list(runs.find({"milepost.name": text(name)}, _FIELDS))
            noted = list(self._database[NAMES].find({"name": text(name)}))
            left = [one for one in noted if not runs.find_one({"milepost.uid": one["_id"]}, ["_id"])]
            documents = [one for one in documents if is_meant(one["milepost"]["uid"], one["milepost"]["folder"])]
            left = [one for one in left if is_meant(one["_id"], one["folder"])]
            if root is None and not documents and not left:
                documents = self._with_id(name)
        if len(documents) > 1:
            choices = listed([f"'{name}#{one['_id']}' --root {self}" for one in documents])
            raise UsageError(f"{len(documents)} runs in {self} are named {name!r}. Choose one of: {choices}")
        keys = [*(one["milepost"]["uid"] for one in documents), *(one["_id"] for one in left)]
        return [self._copy_at(key, name) for key in keys]

    def _with_id(self, name: str) -> list[Document]:
        before, _, number = name.rpartition("#")
        if not re.fullmatch(r"[0-9]{1,18}", number):
            return []
        document = self._database.runs.find_one({"_id": int(number)}, _FIELDS)
        if document is not None and "milepost" not in document:
            raise UsageError(f"run {number} in {self} was written by Sacred's MongoObserver, and can only be read")
        # An id alone will not do, since a slip of the pen would name some other run.
        if document is None or document["milepost"]["name"] != text(before):
            return []
        return [document]

    def copies_of(self, folder: RunFolder) -> list[Copy]:
        with explained(self._address):
            key, document = find_document(self._database, folder)
            keys = self._keys_without_document(folder)
            if document is not None and self._is_of(document["milepost"], folder):
                keys.insert(0, key)
        return [self._copy_at(key, folder.name, folder) for key in keys]

    def _is_of(self, stored: Document, folder: RunFolder) -> bool:
        place = Path(stored["folder"])
        if not is_same_place(place, folder.path) and holds_run(place, folder.manifest().uid):
            self._say_once(f"run {folder.name!r} in {self} is left alone, since it follows the folder {place}")
            return False
        started = {attempt.number: attempt.started for attempt in folder.attempts()}
        records = self._database[RECORDS].find({"run": stored["uid"], "kind": "attempt"}, ["attempt", "started"])
        if any(started.get(one["attempt"], one["started"]) != one["started"] for one in records):
            self._say_once(f"run {folder.name!r} in {self} is left alone, since it has gone its own way")
            return False
        return True

    def _keys_without_document(self, folder: RunFolder) -> list[str]:
        """Omniboard deletes only what Sacred would have written, and a first sync may have been cut short."""
        database = self._database
        any_key = _any_copy_of(folder.manifest().uid)
        keys = {key for name in (RECORDS, JOURNALS, CHUNKS) for key in database[name].distinct("run", {"run": any_key})}
        keys.update(database[NAMES].distinct("_id", {"_id": any_key}))
        return [key for key in sorted(keys) if not database.runs.find_one({"milepost.uid": key}, ["_id"])]

    def without_folder(self, uid: str) -> list[Copy]:
        """Those of a run and its copies whose folder is not where it was, under whichever name."""
        noted = self._database[NAMES].find({"_id": _any_copy_of(uid)})
        keys = {one["_id"]: one["name"] for one in noted}
        keys.update(dict.fromkeys(self._database.runs.distinct("milepost.uid", of_any_copy(uid)), ""))
        copies = [self._copy_at(key, name) for key, name in keys.items()]
        return [copy for copy in copies if copy.follows is None]

    def _copy_at(self, key: str, name: str, folder: RunFolder | None = None) -> Copy:
        with explained(self._address):
            document = self._database.runs.find_one({"milepost.uid": key}, _FIELDS)
        if document is not None:
            check_format(document["milepost"], f"run {document['_id']} in {self}")
            name = document["milepost"]["name"]
        return _DatabaseCopy(self._address, self._database, key, name, document, folder)

    def check_free(self, new: str, old: str, uid: str, folder: RunFolder | None) -> None:
        """A database tells runs of one name apart, so a folder may take any that is free in its root."""
        if folder is not None:
            return
        with explained(self._address):
            if self._database.runs.find_one({"milepost.name": text(new), "milepost.uid": {"$ne": uid}}, ["_id"]):
                raise UsageError(f"there is a run {new!r} in {self} already")


class _DatabaseCopy:
    """`key` is the uid under which it is stored, which for a copied folder has a suffix."""

    def __init__(
        self,
        address: Address,
        database: Store,
        key: str,
        name: str,
        document: Document | None,
        folder: RunFolder | None,
    ) -> None:
        self.name = name
        self.uid = key.partition("-")[0]
        self.is_whole = document is not None
        if document is None:
            self.place = f"its remains in {address}"
        else:
            self.place = f"{name}#{document['_id']} in {address}"
        self.follows = None
        if document is not None and folder is None and holds_run(Path(document["milepost"]["folder"]), self.uid):
            self.follows = Path(document["milepost"]["folder"])
        self._address = address
        self._database = database
        self._key = key
        self._document = document
        self._folder = folder

    def running_attempt(self) -> AttemptRecord | None:
        document = self._document
        if document is None or document["status"] != RUNNING:
            return None
        if time.time() - document["heartbeat"].replace(tzinfo=UTC).timestamp() > DEAD_AFTER_SECONDS:
            return None
        with explained(self._address):
            newest = self._database[RECORDS].find_one({"run": self._key, "kind": "attempt"}, sort=[("attempt", -1)])
        if newest is None:
            return None
        return AttemptRecord.from_record(record_in(newest, self.place), self.place)

    def change_labels(self, change: Callable[[LabelLog], LabelLog]) -> LabelLog:
        with explained(self._address):
            return labels.change_labels(self._database, self._document, change)

    def rename(self, new: str) -> None:
        document = self._document
        if document is None:
            return
        path = self._folder.path if self._folder else Path(document["milepost"]["folder"])
        place = text(str(path.with_name(new)))
        fields = {"milepost.name": text(new), "milepost.folder": place}
        if document.get("info", {}).get("run_name") == self.name:  # Else it is the script's own.
            fields["info.run_name"] = text(new)
        with explained(self._address):
            note_name(self._database, self._key, text(new), place)
            self._database.runs.update_one({"milepost.uid": self._key}, {"$set": fields, **_START_AFRESH})

    def remove(self) -> None:
        """What tells where the rest is goes last. At no point does a sync take for sent what is gone."""
        database = self._database
        own = {"run": self._key}
        with explained(self._address):
            if self._document is not None:
                note_name(database, self._key, self.name, self._document["milepost"]["folder"])
                database.runs.update_one({"milepost.uid": self._key}, _START_AFRESH)
                database.metrics.delete_many({"run_id": self._document["_id"]})
                database.runs.delete_one({"milepost.uid": self._key})
            # By their own ids, since another run may have been given this one's.
            names = {name for journal in database[JOURNALS].find(own, ["names"]) for name in journal["names"]}
            curves = [derived_id(self._key, name + ending) for name in names for ending in ("", NON_FINITE)]
            self._delete("metrics", "_id", curves)
            artifacts, sources = self._files()
            self._delete_files(artifacts)
            self._delete_unshared(sources)
            for collection in (JOURNALS, CHUNKS, RECORDS):
                database[collection].delete_many(own)
            database[NAMES].delete_one({"_id": self._key})

    def _files(self) -> tuple[set[ObjectId], set[_Source]]:
        """Its artifacts, replaced ones included, and its sources."""
        artifacts = set()
        attempts = []
        for document in self._database[RECORDS].find({"run": self._key}):
            if document.get("file_id") is not None:
                artifacts.add(document["file_id"])
            with suppress(DamageError):
                record = record_in(document, self.place)
                if document["kind"] == "artifact":
                    artifacts.add(derived_id(self._key, record["file"], record["digest"]))
                elif document["kind"] == "attempt":
                    attempts.append(record)
        if self._folder is not None:  # A file is sent before its record.
            with suppress(DamageError):
                attempts += [attempt.to_record() for attempt in self._folder.attempts()]
                artifacts.update(derived_id(self._key, one.file, one.digest) for one in self._folder.all_artifacts())
        return artifacts, {source for attempt in attempts for source in _sources_of(attempt)}

    def _delete_unshared(self, sources: set[_Source]) -> None:
        """A sync that comes in between may find a source still there, and not send it. So that one is put back.

        It writes its record before it looks. If the record comes too late to be seen here, it finds the source gone.
        """
        database = self._database
        others = {"run": {"$ne": self._key}, "kind": "attempt"}
        earlier = database[RECORDS].distinct("_id", others)
        ids = self._unshared(sources, others)
        if not ids:
            return
        files = list(database["fs.files"].find({"_id": {"$in": list(ids)}}))
        chunks = list(database["fs.chunks"].find({"files_id": {"$in": list(ids)}}))
        self._delete_files(ids)
        needed = ids - self._unshared(sources, {**others, "_id": {"$nin": earlier}})
        insert_missing(database["fs.chunks"], [chunk for chunk in chunks if chunk["files_id"] in needed])
        insert_missing(database["fs.files"], [file for file in files if file["_id"] in needed])

    def _unshared(self, sources: set[_Source], others: Document) -> set[ObjectId]:
        """The ids of those that neither these records nor a stock run name."""
        with self._database[RECORDS].find(others, batch_size=50) as documents:
            for document in documents:
                if not sources:
                    break
                if "json" in document and not any(digest in document["json"] for _, digest in sources):
                    continue  # Most of the time would go into parsing these.
                try:
                    sources = sources - _sources_of(record_in(document, self.place))
                except DamageError:  # It may need any of them.
                    return set()
        ids = {derived_id("source", *source) for source in sources}
        # Stock Sacred takes over a file of the same name and digest.
        for run in self._database.runs.find({"milepost": {"$exists": False}}, ["experiment.sources"]):
            with suppress(LookupError, TypeError, ValueError):
                ids.difference_update(file for _, file in run["experiment"]["sources"])
        return ids

    def _delete_files(self, ids: set[ObjectId]) -> None:
        self._delete("fs.files", "_id", list(ids))
        self._delete("fs.chunks", "files_id", list(ids))

    def _delete(self, collection: str, field: str, ids: list[ObjectId]) -> None:
        for start in range(0, len(ids), _BATCH):
            self._database[collection].delete_many({field: {"$in": ids[start : start + _BATCH]}})


def _any_copy_of(uid: str) -> Document:
    return dict(of_any_copy(uid)["milepost.uid"])


def _sources_of(attempt: Document) -> set[_Source]:
    return {(name, digest) for name, digest in attempt["code"].get("sources", ())}
