"""Records as JSON text that carries its format and a checksum (docs/reference/formats.md)."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from milepost.core.errors import DamageError, NewerFormatError
from milepost.core.store.files import write_file

FORMAT = 2
MAX_RECORD_BYTES = 64 * 2**20


def encode_record(record: Mapping[str, Any], indent: int | None = None) -> str:
    stamped = {"format": FORMAT, "checksum": _checksum(record), **record}
    text = json.dumps(stamped)
    if indent is None:
        return text
    try:  # Python indents without its C encoder, and an attempt's record has over a thousand lines.
        return msgspec.json.format(text, indent=indent)
    except msgspec.DecodeError:  # NaN or half a surrogate pair, which only Python's JSON has.
        return json.dumps(stamped, indent=indent)


def decode_record(text: bytes | str, where: object) -> dict[str, Any]:
    """A record without its format and checksum, once both have passed."""
    try:
        record = json.loads(text)
        if not isinstance(record, dict):
            raise ValueError(f"a record is {record!r:.60}")
        version = record.pop("format", 1)  # Format 1 did not say so in an index of artifacts, or in MongoDB.
        if type(version) is not int or version < 1:
            raise ValueError("it has no format version")
        if version > FORMAT:
            raise NewerFormatError(where, version, FORMAT)
        if version > 1 or "checksum" in record:
            expected = record.pop("checksum", None)
            if _checksum(record) != expected:
                raise ValueError("it fails its checksum")
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{where} is damaged: {error}") from None
    return record


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_file(path, encode_record(record, indent=1).encode())


def read_record(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_RECORD_BYTES:
            raise DamageError(f"{path} is damaged: it is larger than {MAX_RECORD_BYTES >> 20} MiB")
        return decode_record(file.read(), path)


def lacks_checksum(path: Path) -> bool:
    """Whether this file of records is from format 1, so that only another copy can show a change in it."""
    try:
        with open(path, "rb") as file:
            return b'"checksum"' not in file.read(40)
    except FileNotFoundError:
        return False


def _checksum(record: Mapping[str, Any]) -> str:
    # Of the values and not of the file's bytes, so that it outlasts a tool that changes line ends.
    return xxh3_64_hexdigest(json.dumps(record, separators=(",", ":")).encode())
