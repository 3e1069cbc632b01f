"""Reading the log in which W&B's client records what it was given. The client has no reader in Python."""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# LevelDB's log format, after 7 bytes of W&B's: blocks of chunks, which make up the messages.
_BLOCK_BYTES = 32768
_CHUNK_HEAD = struct.Struct("<IHB")  # Checksum, size, kind.
_FILE_HEAD_BYTES = 7
_ENDS_MESSAGE = (1, 4)


def last_row(path: Path) -> dict[str, Any]:
    """The last row that has reached the file whole, or nothing. A kill loses those in the client's buffer."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    last = Record().history
    for message in _messages(path):
        record = Record.FromString(message)
        if record.HasField("history"):
            last = record.history
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in last.item}


def _messages(path: Path) -> Iterator[bytes]:
    message = b""
    position = _FILE_HEAD_BYTES
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            while position + _CHUNK_HEAD.size <= len(block):
                checksum, size, kind = _CHUNK_HEAD.unpack_from(block, position)
                start = position + _CHUNK_HEAD.size
                position = start + size
                if zlib.crc32(block[start - 1 : position]) != checksum:  # It covers the kind too.
                    return
                message += block[start:position]
                if kind in _ENDS_MESSAGE:
                    yield message
                    message = b""
            position = 0
