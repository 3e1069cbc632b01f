"""A run's EMA snapshots as files, and what they say about themselves."""

from typing import Any, TypedDict

from milepost.core.errors import DamageError
from milepost.core.store.checkpoints.checkpoint_file import read_meta, verify_checkpoint
from milepost.core.store.field_types import check_fields
from milepost.core.store.records import Checkpoint


class _Average(TypedDict):
    gamma: float
    n: int


class _Meta(TypedDict):
    attempt: int
    step: int
    method: str | None
    config: dict[str, Any]
    averages: dict[str, _Average]
    parameters: list[str]


def snapshot_meta(snapshot: Checkpoint) -> dict[str, Any]:
    meta = read_meta(snapshot.path)
    if (meta.get("attempt"), meta.get("step")) != snapshot.position or "averages" not in meta:
        raise DamageError(f"{snapshot.path} is not the EMA snapshot that its name says")
    return check_fields(meta, _Meta, snapshot.path)


def verify_snapshot(snapshot: Checkpoint) -> None:
    verify_checkpoint(snapshot.path)
    snapshot_meta(snapshot)
