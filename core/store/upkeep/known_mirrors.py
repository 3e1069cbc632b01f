"""Where a run has been mirrored to, so that a repair knows where to look."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from xxhash import xxh3_64_hexdigest

from milepost.core.errors import MilepostError
from milepost.core.store.record_files import read_record, write_record
from milepost.core.store.validation import parse_record

# Hidden, and so not mirrored itself: an address means something only on the machine that used it.
_FOLDER = ".mirrors"


class _Note(TypedDict):
    url: str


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
