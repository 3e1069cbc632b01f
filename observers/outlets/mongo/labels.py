"""A run's labels in its `runs` document, where Omniboard edits the tags and the notes.

`milepost.labels` and `omniboard` are always written together. So whatever differs between them was typed since.
"""

from collections.abc import Callable

from milepost.core.errors import DamageError
from milepost.core.store.labels import LabelLog, storable
from milepost.core.store.record_files import decode_record, encode_record
from milepost.observers.outlets.mongo.connection import Document, Store

FIELDS = ("omniboard.tags", "omniboard.notes", "milepost.labels", "milepost.tags", "meta.comment")


def labels_in(document: Document, where: object) -> LabelLog:
    """With what was typed in Omniboard. `document` has at least the `FIELDS`."""
    stored = _at(document, "milepost.labels")
    if isinstance(stored, str):
        log = LabelLog.from_record(decode_record(stored, where), where)
    else:  # Format 1 noted each tag that it had added.
        comment = _at(document, "meta.comment")
        log = LabelLog.from_launch({"tags": _at(document, "milepost.tags")}, {"comment": comment})
    return with_typed(log, document)


def with_typed(log: LabelLog, document: Document) -> LabelLog:
    written = log.labels
    tags = _at(document, "omniboard.tags")
    notes = _at(document, "omniboard.notes")
    typed = {}
    if isinstance(tags, list):
        texts = [tag for tag in tags if isinstance(tag, str) and tag]
        typed["tags"] = tuple(_as_stored(tag, written.tags) for tag in texts)
    if isinstance(notes, str) and notes != (written.notes or ""):
        typed["notes"] = (storable(notes),) if notes.strip() else ()
    return log.edited(typed)


def _as_stored(tag: str, written: tuple[str, ...]) -> str:
    if tag in written:
        return tag
    return storable(tag)


def label_fields(log: LabelLog, document: Document) -> Document:
    """Under the dotted names that an update takes."""
    labels = log.labels
    fields = {
        "milepost.labels": encode_record(log.to_record()),
        "milepost.group": labels.group,
        "milepost.project": labels.project,
        "omniboard.tags": list(labels.tags),
    }
    # Where a run has no notes at all, Omniboard shows its comment.
    if labels.notes or _at(document, "omniboard.notes") or _at(document, "meta.comment"):
        fields["omniboard.notes"] = labels.notes or ""
    return fields


def fields_in(document: Document) -> list[object]:
    return [_at(document, key) for key in FIELDS]


def shows(document: Document, log: LabelLog) -> bool:
    fields = label_fields(log, document)
    return all(_at(document, key) == fields[key] for key in FIELDS if key in fields)


def change_labels(database: Store, document: Document | None, change: Callable[[LabelLog], LabelLog]) -> LabelLog:
    """Returns them as they are now stored. `document` is as it was last read, with its uid and the `FIELDS`."""
    while document is not None:
        try:
            log = change(labels_in(document, "MongoDB"))
        except DamageError:  # Only what Omniboard shows is left of them.
            log = change(with_typed(LabelLog(), document))
        if shows(document, log):
            return log
        own = {"milepost.uid": document["milepost"]["uid"]}
        unchanged = {key: {"$eq": _at(document, key)} for key in FIELDS[:3]}
        if database.runs.update_one({**own, **unchanged}, {"$set": label_fields(log, document)}).matched_count:
            return log
        document = database.runs.find_one(own, [*own, *FIELDS])  # Someone has typed meanwhile.
    return change(LabelLog())


def _at(document: Document, path: str) -> object:
    outer, _, inner = path.partition(".")
    group = document.get(outer)
    return group.get(inner) if isinstance(group, dict) else None
