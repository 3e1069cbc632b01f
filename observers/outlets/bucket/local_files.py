"""The files of a run folder that are mirrored, and how far each has got."""

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path

from milepost.core.errors import DamageError, NotFoundError
from milepost.core.notices import logger
from milepost.core.store.artifacts import INDEX_NAME
from milepost.core.store.checkpoints.checkpoint_file import read_meta, verify_checkpoint
from milepost.core.store.folder import ATTEMPT_NAME, RunFolder
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.record_files import read_record
from milepost.core.store.records import (
    CLOSE,
    DIVERGED,
    MEDIA_FILES,
    RUNNING,
    UNCHECKED,
    VERIFIED,
    AttemptRecord,
    Checkpoint,
    JournalId,
)
from milepost.observers.outlets.bucket.index import is_mirrored, relative

CHECKPOINTS = "checkpoints"
SNAPSHOTS = "ema-snapshots"
PINS = "pins"
MEDIA_FOLDERS = tuple(f"{kind}s" for kind in MEDIA_FILES)
LISTED_FOLDERS = ("artifacts", "resources", *MEDIA_FOLDERS)  # An attempt's index names the files in these.
_BULKY = re.compile(f"{CHECKPOINTS}|{SNAPSHOTS}|attempts/[^/]+/({'|'.join(MEDIA_FOLDERS)})")
_ADDED = re.compile(f"attempts/[^/]+/(side|{'|'.join(LISTED_FOLDERS)})")
_OWN_FOLDERS = re.compile(f"{CHECKPOINTS}|{SNAPSHOTS}|attempts|sources")
LOG_NAMES = ("output.log", "fingerprints.jsonl")  # They only grow, and a torn or missing one is no damage.
# A live attempt's verdict only moves to the right, as it compares more steps.
_VERDICTS_IN_TIME = (UNCHECKED, VERIFIED, CLOSE, DIVERGED)
_JOURNAL_FILE = re.compile(r"attempts/([0-9]+)/(?:side/([^/]+)/)?journal\.(?:open|sealed)")


def small_files(folder: RunFolder, only: int | None = None) -> Iterator[str]:
    """All but checkpoints, snapshots and media. With `only`, of the attempts just that one's own files."""
    if only is None:
        return _files_under(folder, "", _BULKY)
    own = _files_under(folder, f"{relative(folder, folder.attempt_path(only))}/", _ADDED)
    return chain(own, _files_under(folder, "", _OWN_FOLDERS))


def _files_under(folder: RunFolder, start: str, left_out: re.Pattern[str]) -> Iterator[str]:
    """Links are not followed."""
    try:
        with os.scandir(f"{folder.path}/{start}") as found:
            entries = list(found)
    except OSError:
        return
    for entry in entries:
        path = start + entry.name
        if entry.is_symlink():
            continue
        if not is_mirrored(path):
            if path != "lock" and not entry.name.startswith("."):  # Those are our locks and unfinished files.
                _say_left_out(entry.path)
            continue
        if not entry.is_dir():
            yield path
        elif not left_out.fullmatch(path):
            yield from _files_under(folder, f"{path}/", left_out)


@cache
def _say_left_out(path: str) -> None:
    logger.warning(f"{path!r} is not sent to the bucket, because of a character such as : or ? in its name")


def pins_taken_off(folder: RunFolder) -> dict[str, Path]:
    """The note of each, by the pin's path. Any other pin that this copy lacks was set on another machine."""
    return {f"{PINS}/{note.stem[1:]}": note for note in (folder.path / PINS).glob(".*.off")}


def progress_of(path: Path) -> int:
    """A number that only grows as the run writes this file. A journal's two files have the same."""
    if path.name in (OPEN_NAME, SEALED_NAME):
        return JournalReader(path.parent, warn=False).rows
    if path.name == ATTEMPT_NAME:
        attempt = AttemptRecord.from_record(read_record(path), path)
        # An unchecked attempt has the 0 to 3 that buckets hold for the records of format 1.
        return 4 * _VERDICTS_IN_TIME.index(attempt.verdict) + 2 * (attempt.status != RUNNING) + attempt.saved
    if path.name in (*LOG_NAMES, INDEX_NAME):
        return path.stat().st_size
    return 0


def save_number(path: Path) -> int:
    """The progress of a checkpoint, which grows when its step is saved again. 0 if it is gone or damaged."""
    try:
        status = path.stat()
        return _save_number(path, status.st_ino, status.st_mtime_ns)
    except (DamageError, NotFoundError, FileNotFoundError):
        return 0


@lru_cache(maxsize=65_536)
def _save_number(path: Path, *version: int) -> int:
    return read_meta(path).get("save_number", 0)


def journal_at(path: str) -> JournalId | None:
    """The journal that a path in the run folder belongs to, if any."""
    match = _JOURNAL_FILE.fullmatch(path)
    if match is None:
        return None
    return JournalId(int(match[1]), match[2] or "")


def is_intact(checkpoint: Checkpoint) -> bool:
    try:
        verify_checkpoint(checkpoint.path)
    except (DamageError, NotFoundError):
        return False
    return True
