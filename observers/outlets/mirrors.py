"""Choosing the mirrors that a launch asks for."""

import os

from milepost.core.run.run_writer import Outlet
from milepost.core.store.folder import RunFolder
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.mirror import BucketMirror
from milepost.observers.outlets.bucket.restore import Restorer
from milepost.observers.outlets.mongo.address import parse_address


def mongo_target(given: str | None) -> str | None:
    """The database that was given, or else the environment's. An empty text means none."""
    return (os.environ.get("MILEPOST_MONGO_URL") if given is None else given) or None


def restorer_for(given: str | None) -> Restorer | None:
    """For the bucket that was given, or else the environment's. An empty text means none."""
    url = os.environ.get("MILEPOST_BUCKET_URL") if given is None else given
    return Restorer(Bucket(url)) if url else None


def mirrors(mongo: str | None, restorer: Restorer | None = None) -> list[Outlet]:
    """A bucket's comes last, so it is closed first: it may hold the only checkpoint that outlives the machine."""
    in_bucket: list[Outlet] = [] if restorer is None else [BucketMirror(restorer.bucket)]
    if (target := mongo_target(mongo)) is None:
        return in_bucket
    from milepost.observers.outlets.mongo.mirror import Mirror  # Only those who use MongoDB pay for importing pymongo.

    return [Mirror(parse_address(target)), *in_bucket]


def catch_up(folder: RunFolder, mongo: str | None, restorer: Restorer | None = None) -> None:
    """Send what a run has gained without a writer, if a mirror is asked for."""
    for outlet in mirrors(mongo, restorer):
        outlet.start(folder)
        outlet.close()
