"""Where a run has been mirrored to, and what it has since done away with, which a bucket must lose too."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict

from xxhash import xxh3_64_hexdigest

from milepost.core.errors import DamageError, MilepostError
from milepost.core.store.folder import RunFolder
from milepost.core.store.record_files import read_record, write_record
from milepost.core.store.records import Position
from milepost.core.store.validation import Count, parse_record

# Hidden, and so not mirrored itself: an address means something only on the machine that used it.
_FOLDER = ".mirrors"
_REMOVALS = ".removed.json"
BOARD_FOLDER = ".board"  # In a root: the database that `milepost board` starts.


class _Note(TypedDict):
    url: str
    folder: NotRequired[str]  # Where the run lay then. A copy of the folder takes the note along.


class RemovedRun(TypedDict):
    uid: str
    name: str


class _Removals(TypedDict):
    removed: list[tuple[Count, Count]]


def note_mirror(run: Path, url: str) -> None:
    """`url` must hold no credentials."""
    path = run / _FOLDER / f"{xxh3_64_hexdigest(url.encode())}.json"
    note = {"url": url, "folder": os.path.abspath(run)}
    with suppress(OSError):  # A folder that is read-only can still be mirrored.
        if note not in _notes(run):
            path.parent.mkdir(exist_ok=True)
            write_record(path, note)


def note_moved(old: Path, new: Path) -> None:
    for note in _notes(new):
        if is_same_place(Path(note.get("folder", old)), old):
            note_mirror(new, note["url"])


def known_mirrors(run: Path) -> list[str]:
    return [note["url"] for note in _notes(run)]


def original_of(run: RunFolder, url: str) -> Path | None:
    """If this is a copy that the mirror has never heard of, the folder that it does follow."""
    for note in _notes(run.path):
        place = Path(note.get("folder", run.path))
        if note["url"] == url and not is_same_place(place, run.path) and holds_run(place, run.manifest().uid):
            return place
    return None


def is_same_place(one: Path, other: Path) -> bool:
    """A link to a run folder is a place of its own, but a link to a root is not."""
    return one.name == other.name and os.path.realpath(one.parent) == os.path.realpath(other.parent)


def holds_run(place: Path, uid: str) -> bool:
    """In doubt, it does."""
    try:
        return RunFolder(place).manifest().uid == uid
    except (FileNotFoundError, NotADirectoryError):
        return bool(RunFolder(place).attempt_numbers())  # It may have lost only its run.json.
    except (DamageError, OSError):
        return True


def _notes(run: Path) -> list[_Note]:
    notes = []
    for path in sorted((run / _FOLDER).glob("*.json")):
        with suppress(MilepostError, OSError):  # One spoilt note must not hide the other mirrors.
            notes.append(parse_record(read_record(path), _Note, path))
    return notes


def tell_board_of_removal(run: RunFolder) -> None:
    """The board's own database can be reached only by the board, which may not be running."""
    board = run.path.parent / BOARD_FOLDER
    with suppress(DamageError, FileNotFoundError, PermissionError):  # There is no board, or it is another user's.
        uid = run.manifest().uid
        path = board / f"removed-{xxh3_64_hexdigest(ascii((uid, run.name)).encode())}.json"
        if board.is_dir():
            write_record(path, {"uid": uid, "name": run.name})


def removed_runs(root: Path) -> Iterator[RemovedRun]:
    """For the board. Each is forgotten once the next is asked for."""
    for path in sorted((root / BOARD_FOLDER).glob("removed-*.json")):
        with suppress(DamageError):
            removed = parse_record(read_record(path), RemovedRun, path)
            if RunFolder(root / removed["name"]).exists() and holds_run(root / removed["name"], removed["uid"]):
                continue  # Its folder is about to go, or `rm` was killed just before.
            yield removed
        path.unlink()


def note_removals(run: Path, positions: Collection[Position]) -> None:
    """These checkpoints were removed on purpose, unlike those that this machine has lost or never fetched."""
    if not positions:
        return
    path = run / _REMOVALS
    with suppress(OSError):  # A full disk must not stop what makes room.
        write_record(path, {"removed": sorted(noted_removals(run).union(positions))})


def noted_removals(run: Path) -> set[Position]:
    path = run / _REMOVALS
    try:
        return {Position(*pair) for pair in parse_record(read_record(path), _Removals, path)["removed"]}
    except (DamageError, FileNotFoundError):  # Without the note, a bucket only keeps more.
        return set()
