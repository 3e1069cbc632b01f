"""A run's EMA snapshots as files, and what they say about themselves."""

from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

from milepost.core.errors import DamageError
from milepost.core.store.checkpoints.checkpoint_file import read_meta, verify_checkpoint
from milepost.core.store.records import Checkpoint
from milepost.core.store.validation import Count, parse_record


class _Average(TypedDict):
    gamma: Annotated[float, msgspec.Meta(ge=0, le=2e11)]  # Any bound will do that keeps out NaN and infinity.
    n: Count


class StoredClass(TypedDict):
    """An entry of the `classes` in the meta of a snapshot or a checkpoint."""

    name: str
    file: str | None


class _Meta(TypedDict):
    attempt: Count
    step: Count
    method: str | None
    classes: NotRequired[dict[str, StoredClass]]
    config: dict[str, Any]
    averages: dict[str, _Average]
    parameters: list[str]


def snapshot_meta(snapshot: Checkpoint) -> dict[str, Any]:
    meta = read_meta(snapshot.path)
    if (meta.get("attempt"), meta.get("step")) != snapshot.position or "averages" not in meta:
        raise DamageError(f"{snapshot.path} is not the EMA snapshot that its name says")
    parse_record(meta, _Meta, snapshot.path)
    return meta


def verify_snapshot(snapshot: Checkpoint) -> None:
    verify_checkpoint(snapshot.path)
    snapshot_meta(snapshot)
