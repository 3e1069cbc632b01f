"""The file of the journal's open block: a head, and then rows in checksummed frames (docs/reference/formats.md)."""

import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as checksum

from milepost.core.store.journal.blocks import is_intact, stored_names, with_checksum
from milepost.core.store.journal.rows import Layout, Rows

OPEN_FORMAT = 2
HEAD = struct.Struct("<4sIQQ")  # Magic, format, sealed blocks, sealed bytes; then a checksum of those.
HEAD_BYTES = HEAD.size + 8
# A slow run has a frame for each row. With an index after this many, a reader checks all of them at once.
INDEX_FRAMES = 128
_HEAD_MAGIC = b"MPJO"
_FRAME_MAGIC = b"MPJF"
_INDEX_MAGIC = b"MPJI"
_FRAME = struct.Struct("<4sIQ")  # Magic, payload bytes, payload checksum.
_FRAME_START = struct.Struct(f"{_FRAME.format}I")  # The payload starts with the size of its JSON.
# The checksum of all frames before it, the place of the last index, and how many declaring frames and rows follow.
_INDEX = struct.Struct("<QQII")
_ROW_START = struct.Struct("<qq")  # Its layout's key, and its step.
_NO_LAYOUTS = b"[]  "
_SENSELESS = (KeyError, TypeError, ValueError, OverflowError, RecursionError, struct.error)


class Head(NamedTuple):
    """The start of the open block's file. Replacing it is what commits a sealed block."""

    format: int
    blocks: int
    sealed_bytes: int


def encode_head(blocks: int, sealed_bytes: int) -> bytes:
    return with_checksum(HEAD.pack(_HEAD_MAGIC, OPEN_FORMAT, blocks, sealed_bytes))


def decode_head(data: bytes) -> Head | None:
    if not data.startswith(_HEAD_MAGIC) or not is_intact(data, HEAD.size):
        return None
    return Head(*HEAD.unpack_from(data)[1:])


def encode_layouts(layouts: Mapping[int, Layout]) -> bytes:
    """Padded, so that the rows behind it start at a whole word."""
    if not layouts:
        return _NO_LAYOUTS
    # A name may be of a subclass, such as NumPy's.
    text = msgspec.json.encode([(key, *layout) for key, layout in layouts.items()], enc_hook=str.__str__)
    return text + b" " * (-(_FRAME_START.size + len(text)) % 8)


class FrameEncoder:
    """Makes the bytes that follow one head. Places count words from the end of the head."""

    def __init__(self) -> None:
        self._place = 0
        self._checksum = xxh3_64()
        self._last_index = 0
        self._frames = 0  # These three are since the last index.
        self._declaring: list[int] = []
        self._rows: list[int] = []

    def encode(self, layouts: bytes, rows: Sequence[bytes]) -> bytes:
        if layouts != _NO_LAYOUTS:
            self._declaring.append(self._place)
        first = self._place + (_FRAME_START.size + len(layouts)) // 8
        self._rows += accumulate((len(row) // 8 for row in rows[:-1]), initial=first)
        self._frames += 1
        frame = self._framed(_FRAME_MAGIC, b"".join([len(layouts).to_bytes(4, "little"), layouts, *rows]))
        if self._frames < INDEX_FRAMES:
            return frame
        return frame + self._index()

    def _index(self) -> bytes:
        start = _INDEX.pack(self._checksum.intdigest(), self._last_index, len(self._declaring), len(self._rows))
        places = np.array(self._declaring + self._rows, np.int64)
        self._last_index = self._place
        self._frames = 0
        self._declaring = []
        self._rows = []
        return self._framed(_INDEX_MAGIC, start + places.tobytes())

    def _framed(self, magic: bytes, payload: bytes) -> bytes:
        frame = _FRAME.pack(magic, len(payload), checksum(payload)) + payload
        self._checksum.update(frame)
        self._place += len(frame) // 8
        return frame


class FramedRows(Rows):
    """The rows of an open block's intact frames."""

    def __init__(self, layouts: Mapping[int, Layout]) -> None:
        super().__init__(layouts)
        self.gaps: list[int] = []  # For each place where frames are lost, the number of rows before it.
        self._checked_names: set[str] = set()

    def add_frames(self, data: bytes | bytearray) -> int:
        """Add the intact frames of `data`, and return where the last one ends. A bad one after it is only torn.

        The caller must not use a bytearray again: the rows stay in it, since copying takes longer than checking.
        """
        end = 0
        if not len(self):  # An index covers the frames from the very first on.
            end = self._add_indexed(data)
        position = end
        parts: list[bytes | bytearray] = []
        last = len(data) - _FRAME_START.size
        while 0 <= position <= last:
            magic, size, expected, text_bytes = _FRAME_START.unpack_from(data, position)
            start = position + _FRAME.size
            is_frame = magic in (_FRAME_MAGIC, _INDEX_MAGIC)
            payload = data[start : start + size] if is_frame else b""
            if not is_frame or checksum(payload) != expected:
                position = data.find(_FRAME_MAGIC, position + 1)
                continue
            has_rows = magic == _FRAME_MAGIC
            declares = has_rows and text_bytes > len(_NO_LAYOUTS)
            has_bad_layouts = declares and not self._declare_all(payload[4 : 4 + text_bytes])
            if has_bad_layouts or position != end:
                self._add_parts(parts)
                self.gaps.append(len(self))
                parts = []
            if has_rows:
                parts.append(payload[4 + text_bytes :])
            end = start + size
            position = end
        self._add_parts(parts)
        return end

    def _add_indexed(self, data: bytes | bytearray) -> int:
        """Add all frames before the last index, and return where they end. Unless all is well there, add none."""
        end = _last_index(data)
        if end <= 0:
            return 0
        words = np.frombuffer(data, np.int64, len(data) // 8)
        declaring: list[int] = []
        starts = []
        try:
            if _INDEX.unpack_from(data, end + _FRAME.size)[0] != checksum(memoryview(data)[:end]):
                return 0
            place = end // 8
            while place:
                _, before, frames, rows = _INDEX.unpack_from(data, 8 * place + _FRAME.size)
                if before >= place:
                    return 0
                first = place + (_FRAME.size + _INDEX.size) // 8
                declaring += words[first : first + frames].tolist()
                starts.append(words[first + frames : first + frames + rows])
                place = before
            for place in set(declaring):
                text = 8 * place + _FRAME_START.size
                if not self._declare_all(data[text : text + _FRAME_START.unpack_from(data, 8 * place)[3]]):
                    return 0
            self.adopt(words, end // 8, np.concatenate(starts[::-1]))
        except _SENSELESS:
            return 0
        return end

    def _add_parts(self, parts: Sequence[bytes | bytearray]) -> None:
        try:
            self.add(b"".join(parts))
        except (KeyError, ValueError):  # A layout was declared in a frame that is lost.
            for part in parts:
                try:
                    self.add(bytes(part))
                except (KeyError, ValueError):
                    self.gaps.append(len(self))

    def _declare_all(self, text: bytes | bytearray) -> bool:
        try:
            for key, names, has_at in json.loads(text):
                self.declare(int(key), Layout(stored_names(names, self._checked_names), bool(has_at)))
        except _SENSELESS:
            return False
        return True


def _last_index(data: bytes | bytearray) -> int:
    """Where the last intact index starts, or -1."""
    position = data.rfind(_INDEX_MAGIC, 0, max(len(data) - _FRAME.size, 0))
    if position < 0 or position % 8:
        return -1
    _, size, expected = _FRAME.unpack_from(data, position)
    start = position + _FRAME.size
    if checksum(data[start : start + size]) != expected:
        return -1
    return position


def last_step_in(data: bytes, cut: int = 0) -> int | None:
    """The step of an open block's last row, from its last frame and those at its start. None if they cannot tell.

    At `cut`, the middle of the file has been left out.
    """
    head = decode_head(data[:HEAD_BYTES])
    start = data.rfind(_FRAME_MAGIC, cut)
    if head is None or head.format > OPEN_FORMAT or start < HEAD_BYTES:
        return None
    with suppress(*_SENSELESS, StopIteration):
        _, size, expected, text_bytes = _FRAME_START.unpack_from(data, start)
        payload = data[start + _FRAME.size : start + _FRAME.size + size]
        if checksum(payload) != expected:
            return None
        # Layouts are declared where they are first used, which is mostly in the first frames. Those need no check:
        # with a wrong width, the rows would not fill this frame.
        layouts = chain(_declared_in(data, start, len(data)), _declared_in(data, HEAD_BYTES, cut or start))
        widths: dict[int, int] = {}
        position = 4 + text_bytes
        while True:
            key, step = _ROW_START.unpack_from(payload, position)
            while key not in widths:
                other, names, has_at = next(layouts)
                widths[other] = 8 * Layout(names, bool(has_at)).words
            position += widths[key]
            if position == size:
                return int(step)
    return None


def _declared_in(data: bytes, position: int, end: int) -> Iterator[Any]:
    """The layouts, as they are stored, of the frames from `position` on."""
    while position < end:
        magic, size, _, text_bytes = _FRAME_START.unpack_from(data, position)
        if magic == _FRAME_MAGIC and text_bytes > len(_NO_LAYOUTS):
            text = position + _FRAME_START.size
            yield from json.loads(data[text : text + text_bytes])
        position += _FRAME.size + size
