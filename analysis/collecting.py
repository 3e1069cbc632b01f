"""Removing what runs can do without from their folders and their buckets, for `milepost gc`."""

import os
from dataclasses import dataclass, field

from milepost.core.errors import MilepostError
from milepost.core.notices import logger
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.redaction import redact
from milepost.core.store.upkeep.garbage import Garbage, check_resumable, find_garbage, remove_garbage
from milepost.core.store.upkeep.known_mirrors import known_mirrors, note_removals
from milepost.observers.outlets.bucket import removal
from milepost.observers.outlets.bucket.client import Bucket, BucketError


@dataclass
class Collected:
    here: list[Garbage] = field(default_factory=list)
    buckets: dict[str, list[Garbage]] = field(default_factory=dict)  # By URL.
    errors: list[str] = field(default_factory=list)


class Collector:
    """Without `bucket`, it takes the environment's and those that a run was sent to. An empty text means none."""

    def __init__(self, keep_last: int | None, *, abandoned: bool, apply: bool, bucket: str | None) -> None:
        self._keep_last = keep_last
        self._abandoned = abandoned
        self._apply = apply
        url = os.environ.get("MILEPOST_BUCKET_URL") if bucket is None else bucket
        self._takes_known = bucket is None and url != ""
        self._named = [str(Bucket(url))] if url else []  # A bad one is refused before anything is removed.
        self._buckets: dict[str, Bucket] = {}
        self._failures: dict[str, BucketError] = {}  # A bucket that is out of reach is not asked again for each run.

    def collect(self, run: RunFolder) -> Collected:
        collected = Collected()
        lock = run.lock
        try:
            if self._apply:
                is_free = lock.acquire(patience=0.2)
            else:
                is_free = not lock.is_held()
            if not is_free:
                logger.warning(f"run {run.name!r} is live, and is left alone")
                return collected
            collected.here = self._collect_here(run)
            for url in self._urls_of(run):
                try:
                    collected.buckets[url] = self._collect_in(url, run, collected.here)
                except (MilepostError, OSError) as error:
                    collected.errors.append(f"run {run.name!r} is left alone in {redact(url)}: {error}")
        except (MilepostError, OSError) as error:
            collected.errors.append(f"run {run.name!r} is left alone: {error}")
        finally:
            lock.release()
        return collected

    def _collect_here(self, run: RunFolder) -> list[Garbage]:
        if not self._apply:
            return find_garbage(run, self._keep_last, abandoned=self._abandoned)
        check_resumable(run)  # First, since it can take minutes, in which a pin may be set.
        before = run.all_checkpoints()
        removed = remove_garbage(run, find_garbage(run, self._keep_last, abandoned=self._abandoned))
        if self._urls_of(run):
            note_removals(run.path, [one.position for one in before if not one.path.exists()])
        return removed

    def _urls_of(self, run: RunFolder) -> list[str]:
        known = known_mirrors(run.path) if self._takes_known else []
        return list(dict.fromkeys([*self._named, *(url for url in known if url.startswith("s3:"))]))

    def _collect_in(self, url: str, run: RunFolder, here: list[Garbage]) -> list[Garbage]:
        if url in self._failures:
            raise self._failures[url]
        if url not in self._buckets:
            self._buckets[url] = Bucket(url)
        going = {one.path for one in here}
        try:
            return removal.collect(
                self._buckets[url], run.path, self._keep_last, abandoned=self._abandoned, apply=self._apply, going=going
            )
        except BucketError as error:
            self._failures[url] = error
            raise
