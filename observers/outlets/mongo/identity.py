"""Which `runs` document is a folder's. A copied folder keeps its uid, and must not take its original's place."""

import os
import re
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from milepost.core.errors import MilepostError
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import AttemptRecord
from milepost.core.store.upkeep.known_mirrors import holds_run
from milepost.observers.outlets.mongo import labels
from milepost.observers.outlets.mongo.connection import Document, Store
from milepost.observers.outlets.mongo.display import text
from milepost.observers.outlets.mongo.schema import NAMES, check_format

_FIELDS = ["uid", "name", "folder", "step", "manifest", "attempts.number", "format", "writer", "fingerprint"]


def of_any_copy(uid: str) -> Document:
    """The query for the documents of a run and of its copies."""
    # With a `|` in one pattern for both, the server would read its whole index.
    return {"milepost.uid": {"$in": [uid, re.compile(f"^{re.escape(uid)}-", re.ASCII)]}}


def find_document(database: Store, folder: RunFolder) -> tuple[str, Document | None]:
    """The uid under which the folder is stored, and its document if it has one yet."""
    uid = folder.manifest().uid
    name = text(folder.name)
    documents = list(
        database.runs.find(of_any_copy(uid), [*(f"milepost.{field}" for field in _FIELDS), *labels.FIELDS])
    )
    for document in documents:
        check_format(document["milepost"], f"run {document['_id']} in MongoDB")
    named = [one for one in documents if one["milepost"].get("name") == name]
    own = named or [one for one in documents if _was_renamed(one["milepost"], folder)]
    if own:
        return own[0]["milepost"]["uid"], own[0]
    taken = {one["milepost"]["uid"] for one in documents}
    key = uid
    while key in taken:
        key = f"{uid}-{xxh3_64_hexdigest(f'{key} {name}'.encode())[:8]}"
    return key, None


def note_name(database: Store, uid: str, name: str, place: str) -> None:
    database[NAMES].replace_one({"_id": uid}, {"name": name, "folder": place}, upsert=True)


def check_may_take_over(stored: Document, folder: RunFolder) -> None:
    """A folder of the same name in another place takes over if the run has moved there, or has gone on there."""
    place = Path(stored["folder"])
    if text(str(folder.path)) == str(place):
        return
    later = _later_attempts(stored, folder)
    if holds_run(place, folder.manifest().uid) and not os.path.samefile(place, folder.path):
        may = bool(later) and not any(attempt.rewind for attempt in later)
    else:
        may = bool(later) or folder.step() >= stored["step"]
    if not may:
        raise MilepostError(
            f"it is a copy of {place}, which the database follows. Sync that folder, or rename this one to keep both."
        )


def _later_attempts(stored: Document, folder: RunFolder) -> list[AttemptRecord]:
    newest = stored["attempts"][-1]["number"]
    return [attempt for attempt in folder.attempts() if attempt.number > newest]


def _was_renamed(stored: Document, folder: RunFolder) -> bool:
    """One that has been rewound since gets a document of its own, since it may be a copy that was made to try that."""
    if not _has_left(Path(stored["folder"]), folder.manifest().uid):
        return False
    return not any(attempt.rewind for attempt in _later_attempts(stored, RunFolder(folder.path)))


def _has_left(place: Path, uid: str) -> bool:
    """A folder whose root cannot be seen may well be there still, on another machine."""
    return os.path.isdir(place.parent) and not holds_run(place, uid)
