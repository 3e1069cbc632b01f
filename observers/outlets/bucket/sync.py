"""Sending every run of a root to a bucket, and fetching one whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from milepost.core.errors import DamageError, MilepostError, NotFoundError
from milepost.core.store.checkpoints.holding import holding_run
from milepost.core.store.names import check_run_name
from milepost.core.store.root import own_run_names
from milepost.core.store.upkeep.verification import refusal
from milepost.observers.outlets.bucket.client import Bucket, BucketError
from milepost.observers.outlets.bucket.download import EVERYTHING, download
from milepost.observers.outlets.bucket.index import IndexDamageError, read_index
from milepost.observers.outlets.bucket.upload import RunUpload


@dataclass(frozen=True)
class Sent:
    name: str
    error: str | None = None


def send_root(root: Path, bucket: Bucket, names: Sequence[str] | None = None) -> list[Sent]:
    """Raises only if the bucket fails; a run's own trouble is in its result."""
    bucket.read("index.json")  # A wrong address is an error even for an empty root.
    results = []
    for name in names or own_run_names(root):
        upload = RunUpload(root / name, bucket)
        problems = []
        try:
            check_run_name(name)
            with holding_run(root / name, may_lease=False):
                upload.update()
        except BucketError:
            raise
        except IndexDamageError as error:  # The folder is not at fault.
            problems.append(str(error))
        except DamageError as error:
            problems.append(refusal([str(error)], name))
        except (MilepostError, OSError) as error:
            problems.append(str(error))
        if upload.damage:
            problems.append(refusal(upload.damage, name))
        results.append(Sent(name, ". ".join(problems) or None))
    return results


def fetch_run(root: Path, bucket: Bucket, name: str) -> None:
    index = read_index(bucket, check_run_name(name))
    if index is None:
        raise NotFoundError(f"there is no run {name!r} in {bucket}")
    download(bucket, index, root, EVERYTHING)
