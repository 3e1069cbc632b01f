"""Records as JSON text that carries its format and a checksum (docs/reference/formats.md)."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_64, xxh3_64_hexdigest

from milepost.core.errors import DamageError, NewerFormatError
from milepost.core.store.files import write_file

FORMAT = 2
MAX_RECORD_BYTES = 64 * 2**20

# In an attempt's record, the list of source files is nine tenths of the text. It comes last and has one line, so
# that it can be passed over without being parsed.
BULK = "code"
_BULK_LINE = f',\n "{BULK}": '
_BULK_LINE_BYTES = _BULK_LINE.encode()
_BULK_KEY = f',"{BULK}":'.encode()
_END = "\n}"
_COMPACT = (",", ":")
_STAMP = re.compile(rf'\{{"format":{FORMAT},"checksum":"([0-9a-f]{{16}})",'.encode())
_FIRST_READ = 2**16


def encode_record(record: Mapping[str, Any], indent: int | None = None) -> str:
    stamped = {"format": FORMAT, "checksum": _checksum(record), **record}
    if indent is None:
        return json.dumps(stamped)
    if next(reversed(stamped)) != BULK:
        return indented(stamped, indent)
    bulk = json.dumps(stamped.pop(BULK), separators=_COMPACT)
    return indented(stamped, indent).removesuffix(_END) + _BULK_LINE + bulk + _END


def indented(data: Any, indent: int, **options: Any) -> str:
    """As `json.dumps`, which indents without its C encoder, but several times faster."""
    try:
        return msgspec.json.format(json.dumps(data, **options), indent=indent)
    except msgspec.DecodeError:  # NaN or half a surrogate pair, which only Python's JSON has.
        return json.dumps(data, indent=indent, **options)


def decode_record(text: bytes | str, where: object, *, bulk: bool = True) -> dict[str, Any]:
    """A record without its format and checksum, once both have passed. With `bulk` false, it may lack `BULK`."""
    confirmed = None
    if isinstance(text, bytes):
        confirmed = without_bulk(text)  # Much the quicker way to check it.
    if confirmed is not None and not bulk:
        text = confirmed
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
            if confirmed is None and _checksum(record) != expected:
                raise ValueError("it fails its checksum")
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{where} is damaged: {error}") from None
    return record


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    write_file(path, encode_record(record, indent=1).encode())


def read_record(path: Path, *, bulk: bool = True) -> dict[str, Any]:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_RECORD_BYTES:
            raise DamageError(f"{path} is damaged: it is larger than {MAX_RECORD_BYTES >> 20} MiB")
        return decode_record(file.read(), path, bulk=bulk)


def small_file(path: str) -> bytes:
    """The content of a record's file, with the fewest system calls. A ValueError if it is too large to be one."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = os.read(descriptor, _FIRST_READ)
        if len(content) == _FIRST_READ:
            size = os.fstat(descriptor).st_size
            if size > MAX_RECORD_BYTES:
                raise ValueError(f"{path} is too large")
            content += os.read(descriptor, size)
        return content
    finally:
        os.close(descriptor)


def without_bulk(content: bytes) -> bytes | None:
    """A record's JSON without `BULK`, if its checksum can be confirmed from its text and without parsing its values.

    That is so for a file as `write_record` left it, unless it holds NaN. So None does not mean damage.
    """
    start = content.rfind(b"\n", 0, -len(_END)) - 1  # Looking for one byte is the quickest way to the last line.
    has_bulk = start >= 0 and content.startswith(_BULK_LINE_BYTES, start)
    front = content[:start] + b"}" if has_bulk else content
    try:
        compact = msgspec.json.format(front, indent=-1)
    except (msgspec.DecodeError, RecursionError):
        return None
    stamp = _STAMP.match(compact)
    if stamp is None:
        return None
    checksum = xxh3_64(b"{" + compact[stamp.end() : -1])
    if has_bulk:
        checksum.update(_BULK_KEY)
        checksum.update(memoryview(content)[start + len(_BULK_LINE) : -len(_END)])
    checksum.update(b"}")
    if checksum.hexdigest().encode() != stamp[1] or not content.endswith(b"\n}"):
        return None
    return compact


def lacks_checksum(path: Path) -> bool:
    """Whether this file of records is from format 1, so that only another copy can show a change in it."""
    try:
        with open(path, "rb") as file:
            return b'"checksum"' not in file.read(40)
    except FileNotFoundError:
        return False


def _checksum(record: Mapping[str, Any]) -> str:
    # Of the values and not of the file's bytes, so that it outlasts a tool that changes line ends.
    return xxh3_64_hexdigest(json.dumps(record, separators=_COMPACT).encode())
