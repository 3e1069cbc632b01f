"""A run's EMA snapshots as files: handing them to a fork, and checking them."""

from collections.abc import Iterator
from typing import Any, TypedDict

from milepost.core.errors import DamageError
from milepost.core.store.checkpoint_file import read_meta, verify_checkpoint
from milepost.core.store.field_types import check_fields
from milepost.core.store.files import copy_path
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Checkpoint, Position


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


def inherit_ema_snapshots(parent: RunFolder, end: Position, fork: RunFolder) -> None:
    for snapshot in parent.ema_snapshots(end):
        fork.ema_snapshots_path.mkdir(exist_ok=True)
        copy_path(snapshot.path, fork.ema_snapshot_path(snapshot.position))


def ema_snapshot_damage(folder: RunFolder) -> Iterator[str]:
    for snapshot in folder.all_ema_snapshots():
        try:
            verify_checkpoint(snapshot.path)
            snapshot_meta(snapshot)
        except (DamageError, OSError) as error:
            yield str(error)
