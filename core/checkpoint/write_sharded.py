"""Writes the snapshots of all ranks as one checkpoint: a folder with a file per rank."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from milepost.core.checkpoint.snapshot import Copy, Snapshot
from milepost.core.checkpoint.write import array_checksums, write_checkpoint
from milepost.core.ranks.group import Ranks
from milepost.core.store.checkpoints.checkpoint_file import checksum, rank_file
from milepost.core.store.files import replace_folder, writing


def write_together(path: Path, snapshot: Snapshot, meta: Mapping[str, Any], ranks: Ranks) -> None:
    """Collective. The checkpoint appears once every rank's file is durable; if one rank fails, all do."""
    if ranks.size == 1:
        return write_checkpoint(path, snapshot, meta)
    checksums = array_checksums(snapshot)
    keys = [(copy.record["name"], copy.data.size, one) for copy, one in zip(snapshot.copies, checksums, strict=True)]
    first_keys, first_meta = ranks.once(lambda: (keys, dict(meta)))
    finite = not ranks.highest(not meta.get("finite", True))[0]
    meta = {**first_meta, "finite": finite, "rank": ranks.rank, "world_size": ranks.size}
    if not ranks.first:
        # What is replicated is found by its bytes, since nothing declares it: ranks' BatchNorms, say, may differ.
        numbers = {key: number for number, key in enumerate(first_keys) if key[1]}
        copies = [_unless_shared(copy, numbers.get(key)) for copy, key in zip(snapshot.copies, keys, strict=True)]
        checksums = [one if copy.data.size else checksum([]) for copy, one in zip(copies, checksums, strict=True)]
        snapshot = replace(snapshot, copies=copies)
    unfinished = path.with_name(f".{path.name}.tmp")

    def write_own() -> None:
        with writing(path):
            unfinished.mkdir(exist_ok=True)
        write_checkpoint(rank_file(unfinished, ranks.rank), snapshot, meta, checksums)

    def commit() -> None:
        with writing(path):
            replace_folder(unfinished, path)  # The same step may be saved twice.

    try:
        ranks.each(write_own)
        ranks.once(commit)
    finally:
        if ranks.first:
            shutil.rmtree(unfinished, ignore_errors=True)


def _unless_shared(copy: Copy, number: int | None) -> Copy:
    return copy if number is None else copy._replace(data=copy.data[:0], record={**copy.record, "same_as": number})
