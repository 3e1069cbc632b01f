"""Where a run has been mirrored to, and what it has since done away with, which a bucket must lose too."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from xxhash import xxh3_64_hexdigest

from milepost.core.errors import DamageError, MilepostError
from milepost.core.store.record_files import read_record, write_record
from milepost.core.store.records import Position
from milepost.core.store.validation import Count, parse_record

# Hidden, and so not mirrored itself: an address means something only on the machine that used it.
_FOLDER = ".mirrors"
_REMOVALS = ".removed.json"


class _Note(TypedDict):
    url: str


class _Removals(TypedDict):
    removed: list[tuple[Count, Count]]


def note_mirror(run: Path, url: str) -> None:
    """`url` must hold no credentials."""
    path = run / _FOLDER / f"{xxh3_64_hexdigest(url.encode())}.json"
    with suppress(OSError):  # A folder that is read-only can still be mirrored.
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_record(path, {"url": url})


def known_mirrors(run: Path) -> list[str]:
    urls = []
    for path in sorted((run / _FOLDER).glob("*.json")):
        with suppress(MilepostError, OSError):  # One spoilt note must not hide the other mirrors.
            note = parse_record(read_record(path), _Note, path)
            urls.append(note["url"])
    return urls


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
