"""The files of a run folder that are mirrored, and how far each has got."""

import os
from collections.abc import Iterator
from pathlib import Path

from milepost.core.store.files import read_record
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.records import RUNNING
from milepost.observers.bucket.index import is_mirrored, relative

CHECKPOINTS, SNAPSHOTS, PINS = "checkpoints", "ema-snapshots", "pins"
ATTEMPT_NAME, ARTIFACTS_NAME = "attempt.json", "artifacts.jsonl"
APPEND_ONLY = (SEALED_NAME, "output.log", ARTIFACTS_NAME)


def small_files(folder: RunFolder) -> Iterator[str]:
    """All but checkpoints and snapshots. Links are not followed."""
    for place, folders, names in os.walk(folder.path):
        here = Path(place)
        left_out = (CHECKPOINTS, SNAPSHOTS) if here == folder.path else ()
        folders[:] = [name for name in folders if not name.startswith(".") and name not in left_out]
        for name in names:
            if is_mirrored(path := relative(folder, here / name)) and not (here / name).is_symlink():
                yield path


def decides_pins(folder: RunFolder) -> bool:
    """Whether a pin that this copy lacks was taken off. If it never had one, the pin was set on another machine."""
    return (folder.path / PINS).is_dir()


def progress_of(path: Path) -> int:
    """A number that only grows as the run writes this file. A journal's two files have the same."""
    if path.name in (OPEN_NAME, SEALED_NAME):
        return JournalReader(path.parent, warn=False).rows
    if path.name == ATTEMPT_NAME:
        record = read_record(path)
        return 2 * (record["status"] != RUNNING) + record["saved"]
    return path.stat().st_size if path.name in APPEND_ONLY else 0
