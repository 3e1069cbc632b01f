"""Finding a run in a bucket, and renaming or removing it.

A run is gone once its index is. From before that until its last piece is gone, `leaving.json` says what is left to do.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypedDict

from milepost.core.errors import DamageError, UsageError
from milepost.core.notices import logger
from milepost.core.store.folder import MANIFEST_NAME, RunFolder
from milepost.core.store.labels import LabelLog
from milepost.core.store.names import check_run_name
from milepost.core.store.record_files import decode_record, encode_record
from milepost.core.store.records import AttemptRecord, Manifest
from milepost.core.store.upkeep.known_mirrors import known_mirrors, original_of
from milepost.core.store.validation import parse_record
from milepost.observers.outlets.bucket.client import Bucket, OvertakenError
from milepost.observers.outlets.bucket.index import (
    ConflictError,
    Index,
    IndexDamageError,
    history_of,
    index_key,
    read_index,
)
from milepost.observers.outlets.bucket.labels import fetch_labels, send_labels
from milepost.observers.outlets.bucket.remote_copy import BucketCopy
from milepost.observers.outlets.copies import Copy

_AT_ONCE = 8
_TRIES = 10


class _Leaving(TypedDict):
    uid: str
    to: str | None  # The new name, unless it is being removed.
    keys: list[str]  # Not all that lie there by now: a new run may have taken the name.


class BucketKeeper:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._say_once = cache(logger.info)

    def __str__(self) -> str:
        return str(self._bucket)

    def close(self) -> None:
        return None

    def names(self) -> list[str]:
        return [name for name in self._bucket.folders() if _is_name(name)]

    def named(self, name: str, root: Path | None = None, uid: str | None = None) -> list[Copy]:
        """A launch in any root would fetch it."""
        if not _is_name(name):
            return []
        try:
            index = read_index(self._bucket, name)
        except IndexDamageError:
            return [_DamagedCopy(self._bucket, name)]
        if index is not None:
            return [_CopyInBucket(self._bucket, name, index.uid, index)]
        leaving = _read_leaving(self._bucket, name)
        if leaving is None:
            return []
        return [_CopyInBucket(self._bucket, name, leaving["uid"], None)]

    def copies_of(self, folder: RunFolder) -> list[Copy]:
        name = folder.name
        if not _is_name(name):
            return []
        uid = folder.manifest().uid
        original = original_of(folder, str(self))
        if original is not None:
            if self._bucket.tag_of(index_key(name)) is not None:
                self._say_once(f"run {name!r} in {self} is left alone, since it follows the folder {original}")
            return []
        try:
            index = read_index(self._bucket, name)
        except IndexDamageError:
            damaged = _DamagedCopy(self._bucket, name)
            if damaged.uid == uid:
                return [damaged]
            self._say_once(f"run {name!r} in {self} is left alone, since it is damaged and may be another run")
            return []
        if index is None:
            leaving = _read_leaving(self._bucket, name)
            if leaving is not None:
                has_remains = leaving["uid"] == uid
            else:  # Its first upload may have been cut short.
                has_remains = str(self) in known_mirrors(folder.path) and bool(self._bucket.keys_under(f"{name}/data"))
            if not has_remains:
                return []
            return [_CopyInBucket(self._bucket, name, uid, None)]
        if not self._is_of(index, folder):
            self._say_once(f"run {name!r} in {self} is left alone, since it is another run or has gone its own way")
            return []
        return [_CopyInBucket(self._bucket, name, uid, index)]

    def _is_of(self, index: Index, folder: RunFolder) -> bool:
        try:
            index.is_ahead_of(folder, history_of(folder.attempts()), self._bucket)
        except ConflictError:
            return False
        return True

    def check_free(self, new: str, old: str, uid: str, folder: RunFolder | None) -> None:
        leaving = _read_leaving(self._bucket, old) if _is_name(old) else None
        is_gone = not _is_name(old) or read_index(self._bucket, old) is None  # Damage shows before anything changes.
        if leaving is not None and is_gone and leaving["to"] not in (None, new):
            raise UsageError(f"run {old!r} is halfway to the name {leaving['to']!r} in {self}. Finish that first")
        there = read_index(self._bucket, new)
        if there is None:
            return
        is_halfway = leaving is not None and leaving["to"] == new and leaving["uid"] == there.uid == uid
        has_arrived = is_gone and folder is not None and self._is_of(there, folder)
        if not is_halfway and not has_arrived:
            raise UsageError(f"there is a run {new!r} in {self} already")


class _CopyInBucket:
    def __init__(self, bucket: Bucket, name: str, uid: str, index: Index | None) -> None:
        self.name = name
        self.uid = uid
        self.is_whole = index is not None
        self.follows: Path | None = None
        self.place = f"its remains in {bucket}"
        if index is not None:
            size = sum(piece.size for entry in index.files().values() for piece in entry.pieces)
            self.place = f"{bucket}/{name} ({size / 2**20:,.1f} MiB)"
        self._bucket = bucket
        self._index = index
        self._stored = None if index is None else index.stored

    def running_attempt(self) -> AttemptRecord | None:
        if self._index is None or not self._index.is_live:
            return None
        with TemporaryDirectory() as scratch:
            return BucketCopy(self._bucket, self._index, Path(scratch)).attempts()[-1]

    def change_labels(self, change: Callable[[LabelLog], LabelLog]) -> LabelLog:
        """It sends nothing else, so the run may be live anywhere."""
        for _ in range(_TRIES):
            index = read_index(self._bucket, self.name, self._index)
            if index is None or index.uid != self.uid:
                return change(LabelLog())
            with suppress(OvertakenError):
                before = fetch_labels(self._bucket, index) or self._implied_labels(index)
                after = change(before)
                if after != before:
                    self._index = index.commit(self._bucket, send_labels(self._bucket, index, after), index.history)
                    self._stored = self._index.stored
                    self._bucket.remove(index.keys() - self._index.keys())
                return after
        raise OvertakenError(f"run {self.name!r} changes in {self._bucket} faster than its labels can be written")

    def _implied_labels(self, index: Index) -> LabelLog:
        with TemporaryDirectory() as scratch:
            try:
                return BucketCopy(self._bucket, index, Path(scratch)).label_log()
            except DamageError:
                if read_index(self._bucket, self.name, index) is index:
                    raise
        raise OvertakenError(f"run {self.name!r} is live, and has replaced a record")

    def rename(self, new: str) -> None:
        """An index does not hold its run's name, so it is copied as it is, once all that it names has been."""
        bucket = self._bucket
        index = self._index
        if index is not None:
            assert index.stored is not None
            self._write_leaving(new, [])
            sources = {new + key.removeprefix(self.name): key for key in index.keys()}  # noqa: SIM118
            copied = bucket.keys_under(f"{new}/data")
            _each(lambda key: bucket.copy(sources[key], key), sources.keys() - copied)
            earlier = read_index(bucket, new)  # From a first try, after which the run has changed.
            if earlier is not None and earlier.uid != self.uid:
                raise UsageError(f"there is a run {new!r} in {bucket} already")
            replaced = None if earlier is None else earlier.stored
            bucket.swap(index_key(new), replaced, index.stored)
            bucket.remove(copied - sources.keys())
        self._leave(new)

    def remove(self) -> None:
        leaving = _read_leaving(self._bucket, self.name)
        new = None
        if leaving is not None and leaving["uid"] == self.uid:
            new = leaving["to"]
        if new is not None and self._bucket.tag_of(index_key(new)) is None:  # A `mv` was cut short while it copied.
            _each(lambda key: self._bucket.remove([key]), self._bucket.keys_under(f"{new}/data"))
        self._leave(None)

    def _leave(self, new: str | None) -> None:
        bucket = self._bucket
        leaving = _read_leaving(bucket, self.name)
        if self._stored is None and leaving is not None:
            keys = leaving["keys"]
        else:
            keys = sorted(bucket.keys_under(f"{self.name}/data"))
            self._write_leaving(new, keys)
            bucket.remove_unless_changed(index_key(self.name), self._stored)
        _each(lambda key: bucket.remove([key]), bucket.keys_under(f"{self.name}/data").intersection(keys))
        bucket.remove([_leaving_key(self.name)])

    def _write_leaving(self, new: str | None, keys: list[str]) -> None:
        record = encode_record({"uid": self.uid, "to": new, "keys": keys})
        self._bucket.write_many([(_leaving_key(self.name), record.encode())])


class _DamagedCopy(_CopyInBucket):
    """One whose index cannot be read. It can only be removed, and its manifest still tells whose it is."""

    def __init__(self, bucket: Bucket, name: str) -> None:
        uid = ""
        for key in bucket.keys_under(f"{name}/data/{MANIFEST_NAME}"):
            with suppress(DamageError):
                uid = Manifest.from_record(decode_record(bucket.read(key) or b"", key), key).uid
        super().__init__(bucket, name, uid, None)
        self.is_whole = True  # So that `tag` and `note` try it, and name the damage.
        self.place = f"{bucket}/{name} (damaged)"
        self._stored = bucket.read(index_key(name))


def _leaving_key(name: str) -> str:
    return f"{name}/leaving.json"


def _read_leaving(bucket: Bucket, name: str) -> _Leaving | None:
    data = bucket.read(_leaving_key(name))
    if data is None:
        return None
    where = f"{bucket}/{_leaving_key(name)}"
    leaving = parse_record(decode_record(data, where), _Leaving, where)
    if leaving["to"] is not None:
        check_run_name(leaving["to"])
    return leaving


def _is_name(name: str) -> bool:
    """Anything else could lead to another prefix."""
    try:
        check_run_name(name)
    except UsageError:
        return False
    return True


def _each(request: Callable[[str], None], keys: Iterable[str]) -> None:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(pool.map(request, keys))
    finally:
        pool.shutdown(cancel_futures=True)  # A server that is down must not be asked for every key.
