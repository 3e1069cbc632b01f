"""Reading what a list of runs needs of a folder, in a tenth of the time that `RunFolder` takes for it.

The checksums are checked as ever, but the list of source files is passed over and the config is parsed only on demand.
Nothing here explains a fault. Whatever is unusual is left to `RunFolder`, which reads it or says what is wrong.
Paths are text, since joining a `Path` takes as long as reading a record.
"""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypedDict

import msgspec

from milepost.core.store.callback_names import migrate_names
from milepost.core.store.folder import ATTEMPT_NAME, LABELS_NAME, MANIFEST_NAME, RunFolder, saved_steps
from milepost.core.store.journal.journal_reader import glance_at_last_step
from milepost.core.store.labels import LabelLog, Labels, Marks, given_in
from milepost.core.store.lineage import first_step
from milepost.core.store.record_files import FORMAT, small_file, without_bulk
from milepost.core.store.records import DEAD, RUNNING, Alert, AttemptRecord, Incident, Manifest
from milepost.core.store.validation import is_too_deep, parse_record
from milepost.core.store.verdicts import Link

_FORMAT_1_START = b'{\n "format": 1,'
_START = b'{\n "format": %d,' % FORMAT
_AFTER_LINK = b',\n "started": '
_LINK_BYTES = 1024
_UNUSUAL = (OSError, ValueError, RecursionError, msgspec.DecodeError)  # In msgspec 0.19, that is no ValueError.


def _as_stored(kind: type, **types: Any) -> Any:
    """A struct with the fields of a record's file, which unlike a dataclass refuses any other."""
    fields: list[Any] = [("format", int), ("checksum", str | None, None)]
    for one in dataclasses.fields(kind):
        default: Any = msgspec.NODEFAULT
        if one.default is not dataclasses.MISSING:
            default = one.default
        elif one.default_factory is not dataclasses.MISSING:
            default = msgspec.field(default_factory=one.default_factory)
        fields.append((one.name, types.get(one.name, one.type), default))
    return msgspec.defstruct(kind.__name__, fields, kw_only=True, forbid_unknown_fields=True)


class _Labelling(TypedDict, total=False):
    tags: Any
    project: Any
    group: Any
    notes: Any


_decode_manifest = msgspec.json.Decoder(_as_stored(Manifest)).decode
_decode_attempt = msgspec.json.Decoder(_as_stored(AttemptRecord, config=msgspec.Raw, code=msgspec.Raw)).decode
_decode_link = msgspec.json.Decoder(Link).decode
_decode_labelling = msgspec.json.Decoder(_Labelling).decode
_decode_labels = msgspec.json.Decoder(_as_stored(LabelLog, marks=Marks)).decode


class AttemptBrief(Link, frozen=True):
    """The fields of an `AttemptRecord` that lists use."""

    format: int
    status: str
    step: int | None
    stopped: float | None
    result: Any
    free_keys: list[str]
    meta: dict[str, Any]
    alerts: list[Alert]
    incidents: list[Incident]
    config_text: bytes

    @property
    def config(self) -> dict[str, Any]:
        """Parsed anew each time, since the text takes a tenth of the memory."""
        config = parse_record(json.loads(self.config_text), dict[str, Any], f"the record of attempt {self.number}")
        if self.format == 1 and b"milepost" in self.config_text:
            return dict(migrate_names(config))
        return config


class Skimmed(NamedTuple):
    manifest: Manifest  # Or a struct with its fields.
    newest: AttemptBrief
    step: int
    labels: Labels
    labelling: Mapping[str, Any]  # Those of the config's keys that are called as a label is.


def skim(folder: RunFolder) -> Skimmed | None:
    """None unless all is as usual."""
    try:
        return _skim(folder)
    except _UNUSUAL:
        return None


def skim_manifest(folder: RunFolder) -> Manifest | None:
    """A struct with the manifest's fields. None unless all is as usual."""
    try:
        manifest: Manifest = _read(f"{folder.path}/{MANIFEST_NAME}", _decode_manifest)
    except _UNUSUAL:
        return None
    return manifest


def skim_link(folder: RunFolder, number: int) -> Link | None:
    """None unless all is as usual. It is read from the start of the record, so its checksum is not checked."""
    path = str(folder.path)
    try:
        return _read_link(path, number) or _read_attempt(path, number)
    except _UNUSUAL:
        return None


def attempts_up_to(folder: RunFolder, newest: int) -> int:
    """A launch that was killed before it wrote its record does not count."""
    path = str(folder.path)
    return 1 + sum(os.access(_record_path(path, one), os.F_OK) for one in _attempt_numbers(path) if one < newest)


def _skim(folder: RunFolder) -> Skimmed:
    path = str(folder.path)
    manifest = _read(f"{path}/{MANIFEST_NAME}", _decode_manifest)
    last = max(_attempt_numbers(path))
    newest = _read_attempt(path, last)
    if newest.status == RUNNING and not folder.lock.is_held():
        newest = _read_attempt(path, last)  # It may have ended well between the two looks.
        if newest.status == RUNNING:
            newest = msgspec.structs.replace(newest, status=DEAD)
    labelling = _decode_labelling(newest.config_text)
    try:
        labels = LabelLog(_read(f"{path}/{LABELS_NAME}", _decode_labels).marks).labels
    except FileNotFoundError:
        labels = _launched_with(tuple(given_in(labelling, newest.meta).items()))
    return Skimmed(manifest, newest, _step_of(path, newest), labels, labelling)


def _attempt_numbers(path: str) -> list[int]:
    return [int(name) for name in os.listdir(f"{path}/attempts") if name.isascii() and name.isdigit()]


def _record_path(path: str, number: int) -> str:
    return f"{path}/attempts/{number:04d}/{ATTEMPT_NAME}"


def _read(path: str, decode: Callable[[bytes], Any]) -> Any:
    content = small_file(path)
    if content.startswith(_FORMAT_1_START):
        record = decode(content)
        # It has no checksum, and msgspec does not look at the characters of what it passes over.
        if record.format == 1 and record.checksum is None and content.isascii():
            return record
    confirmed = without_bulk(content)
    if confirmed is None:
        raise ValueError(f"{path} is not as it was written")
    return decode(confirmed)


def _read_link(path: str, number: int) -> Link | None:
    descriptor = os.open(_record_path(path, number), os.O_RDONLY)
    try:
        start = os.read(descriptor, _LINK_BYTES)
        os.lseek(descriptor, -2, os.SEEK_END)
        is_whole = os.read(descriptor, 2) == b"\n}"
    finally:
        os.close(descriptor)
    if not is_whole or not start.startswith(_START):
        return None
    link = _decode_link(start.partition(_AFTER_LINK)[0] + b"}")
    _check_order(link, number)
    return link


def _check_order(link: Link, number: int) -> None:
    if link.number != number or (link.base is not None and link.base.attempt >= number):
        raise ValueError(f"attempt {number} is out of order")


def _read_attempt(path: str, number: int) -> AttemptBrief:
    stored = _read(_record_path(path, number), _decode_attempt)
    _check_order(stored, number)
    if isinstance(stored.result, list | dict) and is_too_deep([stored.result]):
        raise ValueError(f"the result of attempt {number} is too deep")
    return AttemptBrief(
        number,
        stored.base,
        stored.verdict,
        stored.inherited_from,
        stored.follows_decision,
        stored.format,
        stored.status,
        stored.step,
        stored.stopped,
        stored.result,
        stored.free_keys,
        stored.meta,
        stored.alerts,
        stored.incidents,
        bytes(stored.config),
    )


@lru_cache(maxsize=1024)
def _launched_with(given: tuple[tuple[str, tuple[str, ...]], ...]) -> Labels:
    return LabelLog().launched(dict(given)).labels


def _step_of(path: str, attempt: AttemptBrief) -> int:
    if attempt.step is not None:
        return attempt.step
    logged = glance_at_last_step(f"{path}/attempts/{attempt.number:04d}")
    if not logged:
        raise ValueError("it takes a reader to tell how far the journal goes")
    return max([logged, first_step(attempt.base), *saved_steps(path, attempt.number)])
