"""Where one attempt's TensorBoard events go: to a file in a folder, or to objects in a bucket."""

import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

from milepost.core.notices import logger
from milepost.core.store.files import StrPath, local_path, remove_path, url_scheme
from milepost.observers.outlets.bucket.client import Bucket, BucketError

SEND_SECONDS = 10.0
PART_BYTES = 2**20
# Files are read in the order of their names, and only if "tfevents" is in them.
_PREFIX = "events.out.tfevents"


class EventFiles(Protocol):
    def write(self, record: bytes) -> None: ...

    def publish(self) -> None:
        """TensorBoard sees nothing before this."""

    def empty_earlier(self) -> None:
        """Those of the run's other attempts."""

    def flush(self) -> None: ...
    def close(self) -> None: ...


def place_of(log_dir: StrPath) -> Bucket | Path:
    if url_scheme(log_dir) == "s3":
        return Bucket(str(log_dir))
    return local_path(log_dir, "log_dir", ". Of URLs, only s3://BUCKET/PREFIX will do")


def event_files(log_dir: str | None, run: Path, uid: str, started: float) -> EventFiles:
    stamp = f"{started:017.6f}"
    if not log_dir:
        return FolderEvents(run / "tensorboard", uid, stamp)
    place = place_of(log_dir)
    if isinstance(place, Bucket):
        return BucketEvents(place, run.name, uid, stamp)
    return FolderEvents(place / run.name, uid, stamp)


class FolderEvents:
    def __init__(self, folder: Path, uid: str, stamp: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f".*.{uid}.tmp"):
            remove_path(leftover)
        self._uid = uid
        self._path = folder / f"{_PREFIX}.{stamp}.{uid}"
        self._draft = folder / f".{stamp}.{uid}.tmp"
        self._file = open(self._draft, "wb")  # noqa: SIM115

    def write(self, record: bytes) -> None:
        self._file.write(record)

    def publish(self) -> None:
        self._file.close()
        self._draft.replace(self._path)
        self._file = open(self._path, "ab")  # noqa: SIM115

    def empty_earlier(self) -> None:
        for earlier in set(self._path.parent.glob(f"{_PREFIX}.*.{self._uid}")) - {self._path}:
            if earlier.stat().st_size:
                earlier.write_bytes(b"")

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class BucketEvents:
    """An object cannot be appended to. So the events are cut into parts, and the last one is sent again as it grows.

    They wait in a temporary file, so an outage costs no memory, and is an error only if it lasts until `close`.
    """

    def __init__(self, bucket: Bucket, run: str, uid: str, stamp: str) -> None:
        self._bucket = bucket
        self._run = run
        self._uid = uid
        self._start = f"{run}/{_PREFIX}.{stamp}."
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._parts = [(0, 0)]  # Where each begins and ends in the spool.
        self._sent_until = 0
        self._must_empty = False
        self._is_failing = False
        self._next_try = 0.0

    def write(self, record: bytes) -> None:
        begin, end = self._parts[-1]
        self._spool.seek(end)
        self._spool.write(record)
        if end - begin >= PART_BYTES:
            self._parts.append((end, end + len(record)))
        else:
            self._parts[-1] = (begin, end + len(record))

    def publish(self) -> None:
        self._try_to_send()

    def empty_earlier(self) -> None:
        self._must_empty = True
        if not self._is_failing:
            self._try_to_send()

    def flush(self) -> None:
        if time.monotonic() >= self._next_try:
            self._try_to_send()

    def close(self) -> None:
        with self._spool:
            self._send()

    def _try_to_send(self) -> None:
        try:
            self._send()
            self._is_failing = False
        except BucketError as error:
            if not self._is_failing:
                logger.warning(f"forwarding to tensorboard keeps trying: {error}")
            self._is_failing = True
        self._next_try = time.monotonic() + SEND_SECONDS

    def _send(self) -> None:
        # One by one, since a loader that has seen a later part never goes back.
        for number, (begin, end) in enumerate(self._parts):
            if end > self._sent_until:
                self._spool.seek(begin)
                self._bucket.write_many([(f"{self._start}{number:06d}.{self._uid}", self._spool.read(end - begin))])
                self._sent_until = end
        if self._must_empty:
            sizes = self._bucket.sizes_under(self._run)
            self._bucket.write_many((key, b"") for key, size in sizes.items() if size and self._is_earlier(key))
            self._must_empty = False

    def _is_earlier(self, key: str) -> bool:
        name = key.removeprefix(f"{self._run}/")
        return fnmatchcase(name, f"{_PREFIX}.*.{self._uid}") and not key.startswith(self._start)
