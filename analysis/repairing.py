"""Finding the mirrors of a damaged run, for `milepost verify --repair`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from milepost.core.errors import MilepostError
from milepost.core.notices import logger
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.redaction import redact
from milepost.core.store.upkeep.known_mirrors import known_mirrors
from milepost.core.store.upkeep.repair import Spare, is_same_run, repair
from milepost.core.store.upkeep.verification import find_damage, records_without_checksum
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import read_index
from milepost.observers.outlets.bucket.remote_copy import BucketCopy
from milepost.observers.outlets.mirrors import mirror_at, urls_in_environment
from milepost.observers.outlets.mongo.address import Address

Mirror = Bucket | Address


class Repairer:
    """Asks the mirrors in `urls`. Without any, those of the environment and those that a run was sent to."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._only_these = bool(urls)
        self._mirrors = [mirror_at(url) for url in urls or urls_in_environment()]

    def restore(self, folder: RunFolder) -> list[dict[str, str]]:
        """Each file that was restored, with its mirror. A mirror's trouble is a warning, and the next one is asked."""
        restored: list[dict[str, str]] = []
        is_damaged = _is_damaged(folder)
        if not is_damaged and not records_without_checksum(folder):
            return restored
        mirrors = self._mirrors_of(folder)
        if not mirrors:
            if is_damaged:
                logger.warning(f"no mirror of run {folder.name!r} is known. Give its URL after --repair")
            return restored
        lock = folder.lock
        if not lock.acquire(patience=0.2):
            logger.warning(f"run {folder.name!r} is live. Stop it to repair it")
            return restored
        try:
            for mirror in mirrors:
                try:
                    with _copy_in(mirror, folder) as spare:
                        for path in repair(folder.path, spare):
                            restored.append({"file": str(path), "mirror": str(mirror)})
                except (MilepostError, OSError) as error:
                    logger.warning(f"cannot repair run {folder.name!r} from {mirror}: {error}")
                if restored and not _is_damaged(folder):
                    break
        finally:
            lock.release()
        return restored

    def _mirrors_of(self, folder: RunFolder) -> list[Mirror]:
        mirrors = {str(mirror): mirror for mirror in self._mirrors}  # These may have credentials, so they count.
        known = () if self._only_these else known_mirrors(folder.path)
        for url in known:
            try:
                mirrors.setdefault(url, mirror_at(url))
            except MilepostError as error:
                logger.warning(f"cannot repair run {folder.name!r} from {redact(url)}: {error}")
        return sorted(mirrors.values(), key=lambda mirror: isinstance(mirror, Bucket))  # MongoDB lags less.


def _is_damaged(folder: RunFolder) -> bool:
    try:
        return bool(find_damage(folder))
    except (MilepostError, OSError):
        return True


@contextmanager
def _copy_in(mirror: Mirror, folder: RunFolder) -> Iterator[Spare]:
    if isinstance(mirror, Bucket):
        index = read_index(mirror, folder.name)
        if index is not None:
            with TemporaryDirectory() as scratch:
                copy = BucketCopy(mirror, index, Path(scratch))
                if is_same_run(folder, copy):
                    yield copy
                    return
    else:
        from milepost.analysis.reading.mongo import MongoRuns

        runs = MongoRuns(mirror)
        try:
            for run in runs.copies_of(folder):
                if is_same_run(folder, run):
                    yield run
                    return
        finally:
            runs.close()
    raise MilepostError("it has no copy of this run, or only one that has gone its own way")
