"""The mirrors of a launch. Every way in chooses them here, and only here is the environment read for them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from milepost.core.run.launch import Launch
from milepost.core.run.mirroring import NoNotifier, Notifier, Outlet
from milepost.core.store.plain_data.redaction import ALERT_VARIABLE
from milepost.core.store.references import LATEST
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.mirror import BucketMirror
from milepost.observers.outlets.mongo.address import Address, parse_address

if TYPE_CHECKING:
    from milepost.observers.outlets.bucket.restore import Restorer


@dataclass(frozen=True)
class ChosenMirrors:
    database: Address | None = None
    restorer: "Restorer | None" = None  # If there is a bucket.
    alert_urls: str = field(default="", repr=False)
    forwarding: tuple[Outlet, ...] = ()  # To TensorBoard and W&B.

    def fetch(self, launch: Launch, name: str) -> None:
        if self.restorer is None or self.restorer.run(launch.root, name, launch.rewind or LATEST):
            return
        if launch.fork is not None:
            self.restorer.reference(launch.root, launch.fork, snapshots=True)
        elif launch.warm_start is not None:
            self.restorer.reference(launch.root, launch.warm_start)

    def fetch_step(self, root: Path, name: str, step: int) -> None:
        if self.restorer is not None:
            self.restorer.run(root, name, str(step))

    def outlets(self) -> list[Outlet]:
        outlets = list(self.forwarding)
        if self.database is not None:
            from milepost.observers.outlets.mongo.mirror import Mirror  # Only those who use MongoDB pay for pymongo.

            outlets.append(Mirror(self.database))
        if self.restorer is not None:
            # Last, so that it is closed first: it may hold the only checkpoint that outlives the machine.
            outlets.append(BucketMirror(self.restorer.bucket))
        return outlets

    def notifier(self) -> Notifier:
        if not self.alert_urls:
            return NoNotifier()
        from milepost.observers.outlets.alerts.notifier import AppriseNotifier

        return AppriseNotifier(self.alert_urls)


NO_MIRRORS = ChosenMirrors()


def urls_in_environment() -> list[str]:
    return [os.environ[name] for name in ("MILEPOST_MONGO_URL", "MILEPOST_BUCKET_URL") if os.environ.get(name)]


def mirror_at(url: str) -> Bucket | Address:
    if url.lower().startswith("s3:"):
        return Bucket(url)
    return parse_address(url)


def choose_mirrors(
    mongo: str | None = None, bucket: str | None = None, forwarding: Sequence[Outlet] = ()
) -> ChosenMirrors:
    """Those that were given, or else the environment's. An empty text means none."""
    if mongo is None:
        mongo = os.environ.get("MILEPOST_MONGO_URL")
    if bucket is None:
        bucket = os.environ.get("MILEPOST_BUCKET_URL")
    database = parse_address(mongo) if mongo else None
    restorer = None
    if bucket:
        from milepost.observers.outlets.bucket.restore import Restorer  # It needs torch, and a command may not.

        restorer = Restorer(Bucket(bucket))
    return ChosenMirrors(database, restorer, os.environ.get(ALERT_VARIABLE, "").strip(), tuple(forwarding))
