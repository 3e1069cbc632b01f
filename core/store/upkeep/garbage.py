"""What a run can do without, for `milepost gc`."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from milepost.core.store.checkpoints.checkpoint_file import verify_checkpoint
from milepost.core.store.checkpoints.holding import remove_unless_held
from milepost.core.store.files import remains_in, size_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Retention
from milepost.core.store.retention import expendable_in, is_finite

UNNEEDED = "needed by no checkpoint"


class Garbage(NamedTuple):
    path: Path
    size: int
    reason: str


def retention_for(folder: RunFolder, keep_last: int | None) -> Retention:
    """The run's own, with `keep_last` in place of its own if given."""
    policy = Retention(**folder.newest_attempt()[0].retention)
    if keep_last is None:
        return policy
    return dataclasses.replace(policy, keep_last=keep_last)


def find_garbage(folder: RunFolder, keep_last: int | None = None, *, abandoned: bool = False) -> list[Garbage]:
    """The run must not be live."""
    policy = retention_for(folder, keep_last)
    found = [(checkpoint.path, "not retained") for checkpoint in expendable_in(folder, policy)]
    if abandoned:
        kept = {checkpoint.position for checkpoint in folder.checkpoints()} | folder.pinned()
        found += [(one.path, "abandoned") for one in folder.all_checkpoints() if one.position not in kept]
    for place in (folder.checkpoints_path, folder.tensor_files.path, folder.ema_snapshots_path):
        found += [(path, "unfinished") for path in sorted(place.glob(".*.tmp"))]
        found += [(path, "half removed") for path in remains_in(place)]
    found += [(path, UNNEEDED) for path in folder.tensor_files.unneeded([path for path, _ in found])]
    return [Garbage(path, size_of(path), reason) for path, reason in found]


def check_resumable(folder: RunFolder) -> None:
    """Raise if the newest checkpoint, or the newest with finite parameters, is damaged: a resume needs older ones."""
    checkpoints = folder.checkpoints()
    finite = next(filter(is_finite, reversed(checkpoints)), None)
    for checkpoint in checkpoints:
        if checkpoint in (finite, checkpoints[-1]):
            verify_checkpoint(checkpoint.path)


def remove_garbage(folder: RunFolder, garbage: list[Garbage]) -> list[Garbage]:
    """Returns what is gone: not a checkpoint that another process is reading, nor the tensors that it needs."""
    for item in garbage:
        if item.reason != UNNEEDED:
            remove_unless_held(item.path)
    folder.tensor_files.remove_unneeded()
    return [item for item in garbage if not item.path.exists()]
