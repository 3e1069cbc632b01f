"""Writes the snapshots of all ranks as one checkpoint: a folder with a file per rank."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from milepost.core.checkpoint.once import StoreOnce
from milepost.core.checkpoint.replicas import share_out
from milepost.core.checkpoint.snapshot import Snapshot
from milepost.core.checkpoint.write import write_checkpoint
from milepost.core.errors import UsageError
from milepost.core.ranks.group import Ranks
from milepost.core.store.checkpoints.checkpoint_file import checksum, rank_file
from milepost.core.store.files import replace_folder, writing


def write_together(
    path: Path, snapshot: Snapshot, meta: Mapping[str, Any], ranks: Ranks, once: StoreOnce | None = None
) -> None:
    """Collective. The checkpoint appears once every rank's file is durable; if one rank fails, all do.

    `once` is what has sifted the snapshot, if anything has.
    """

    def write_file(target: Path) -> None:
        rest = snapshot
        if once is not None:
            rest = once.store(snapshot, meta["step"], is_finite=meta["finite"])
        write_checkpoint(target, rest, meta)

    if ranks.size == 1:
        return write_file(path)
    is_spoilt, any_share, any_whole = ranks.highest(
        not meta.get("finite", True), snapshot.is_share, not snapshot.is_share
    )
    if any_share and any_whole:  # A share would refer to bytes of a copy that another rank has replaced.
        raise UsageError(f"cannot write {path}: only some ranks saved this step again. Call run.save() on every rank.")
    first_meta = ranks.once(lambda: dict(meta))
    meta = {**first_meta, "finite": not is_spoilt, "rank": ranks.rank, "world_size": ranks.size}
    if any_whole:
        snapshot = _own_share(snapshot, ranks, may_cut=once is None)
    unfinished = path.with_name(f".{path.name}.tmp")

    def write_own() -> None:
        with writing(path):
            unfinished.mkdir(exist_ok=True)
        write_file(rank_file(unfinished, ranks.rank))

    def commit() -> None:
        with writing(path):
            replace_folder(unfinished, path)  # The same step may be saved twice.

    try:
        ranks.each(write_own)
        ranks.once(commit)
    finally:
        if ranks.first:
            shutil.rmtree(unfinished, ignore_errors=True)


def _own_share(snapshot: Snapshot, ranks: Ranks, *, may_cut: bool) -> Snapshot:
    """Each rank took its copy alone, and so took all. They can still share the writing."""
    snapshot.wait()
    whole = snapshot.copies
    shares = share_out(
        [copy.record for copy in whole],
        [copy.data.size for copy in whole],
        lambda numbers: [checksum([whole[number].data.data]) for number in numbers],
        ranks,
        may_cut=may_cut,
    )
    kept = list(whole)
    for number, share in shares.items():
        copy = whole[number]
        itemsize = copy.dtype.itemsize
        data = copy.data[share.start * itemsize : share.stop * itemsize]
        kept[number] = copy._replace(data=data, record={**copy.record, "held_by": share.held_by})
    return replace(snapshot, copies=kept, is_share=True)
