"""The journal's open block: one row per call to `log`, appended in checksummed frames (docs/reference/formats.md)."""

import json
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from milepost.core.store.journal.blocks import (
    JOURNAL_FORMAT,
    Block,
    Group,
    Integers,
    Points,
    is_intact,
    stored_names,
    with_checksum,
)

HEAD = struct.Struct("<4sIQQ")  # Magic, format, sealed blocks, sealed bytes; then a checksum of those.
HEAD_BYTES = HEAD.size + 8
_HEAD_MAGIC = b"MPJO"
_FRAME = struct.Struct("<4sIQ")  # Magic, payload bytes, payload checksum.
_FRAME_BYTES = _FRAME.size
_FRAME_START = struct.Struct(f"{_FRAME.format}I")  # The payload starts with the size of its JSON.
_FRAME_MAGIC = b"MPJF"


class Layout(NamedTuple):
    """The names in a row. A row is 8-byte words: its layout's key, step, time, [at], one value per name."""

    names: tuple[str, ...]
    has_at: bool

    @property
    def first_value(self) -> int:
        return 3 + self.has_at

    @property
    def words(self) -> int:
        return self.first_value + len(self.names)


class Head(NamedTuple):
    """The start of the open block's file. Replacing it is what commits a sealed block."""

    format: int
    blocks: int
    sealed_bytes: int


def encode_head(blocks: int, sealed_bytes: int) -> bytes:
    return with_checksum(HEAD.pack(_HEAD_MAGIC, JOURNAL_FORMAT, blocks, sealed_bytes))


def decode_head(data: bytes) -> Head | None:
    if not data.startswith(_HEAD_MAGIC) or not is_intact(data, HEAD.size):
        return None
    return Head(*HEAD.unpack_from(data)[1:])


def encode_frame(new_layouts: Mapping[int, Layout], rows: Sequence[bytes]) -> bytes:
    declared = [[key, *layout] for key, layout in new_layouts.items()]
    text = json.dumps(declared, separators=(",", ":")).encode() if declared else b""
    payload = b"".join([len(text).to_bytes(4, "little"), text, *rows])
    return _FRAME.pack(_FRAME_MAGIC, len(payload), checksum(payload)) + payload


class Rows:
    """Rows as one array of words. No row becomes an object of its own, since a block has thousands."""

    def __init__(self, layouts: Mapping[int, Layout], data: bytes = b"") -> None:
        self.layouts = dict(layouts)
        self.gaps: list[int] = []  # For each place where frames are lost, the number of rows before it.
        self._words: Integers = np.empty(0, np.int64)
        self._starts: Integers = np.empty(0, np.int64)
        self._add(data)

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def last_step(self) -> int | None:
        return self.moment_of(-1)[0] if len(self) else None

    def moment_of(self, row: int) -> tuple[int, float]:
        """The step and the time at which a row was logged."""
        start = self._starts[row]
        return int(self._words[start + 1]), float(self._words[start + 2].view(np.float64))

    def add_frames(self, data: bytes) -> int:
        """Add the intact frames of `data`, and return where the last one ends. A bad one after it is only torn."""
        position = end = 0
        parts: list[bytes] = []
        unpack, last = _FRAME_START.unpack_from, len(data) - _FRAME_START.size
        while 0 <= position <= last:
            magic, size, expected, text_bytes = unpack(data, position)
            start = position + _FRAME_BYTES
            if magic != _FRAME_MAGIC or checksum(payload := data[start : start + size]) != expected:
                position = data.find(_FRAME_MAGIC, position + 1)
                continue
            if (text_bytes and not self._declare(payload[4 : 4 + text_bytes])) or position != end:
                self._add_parts(parts)
                self.gaps.append(len(self))
                parts = []
            parts.append(payload[4 + text_bytes :])
            position = end = start + size
        self._add_parts(parts)
        return end

    def _add_parts(self, parts: Sequence[bytes]) -> None:
        try:
            self._add(b"".join(parts))
        except (KeyError, ValueError):  # A layout was declared in a frame that is lost.
            for part in parts:
                try:
                    self._add(part)
                except (KeyError, ValueError):
                    self.gaps.append(len(self))

    def points(self, name: str) -> Points:
        """One metric's points, without turning the others into columns."""
        group = self._group([name], [key for key, layout in self.layouts.items() if name in layout.names])
        return Points(group.steps, group.columns[0], group.times, group.at)

    def to_block(self, number: int, *, sealed: bool) -> Block:
        """Turn rows into columns. Metrics that occur in exactly the same layouts form a group."""
        places: dict[str, list[int]] = defaultdict(list)
        for key in self._used_keys():
            for name in self.layouts[key].names:
                places[name].append(key)
        members: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name, keys in places.items():
            members[tuple(keys)].append(name)
        return Block(number, len(self), tuple(self._group(names, keys) for keys, names in members.items()), sealed)

    @property
    def names(self) -> list[str]:
        return [name for key in self._used_keys() for name in self.layouts[key].names]

    def _used_keys(self) -> list[int]:
        """In the order of their first use."""
        keys, first = np.unique(self._words[self._starts], return_index=True)
        return keys[np.argsort(first)].tolist()

    def _group(self, names: Sequence[str], keys: Sequence[int]) -> Group:
        row_keys = self._words[self._starts]
        starts, parts, has_at = [], [], False
        for key in keys:
            if not len(own := self._starts[row_keys == key]):
                continue
            layout = self.layouts[key]
            place = {name: word for word, name in enumerate(layout.names, layout.first_value)}
            wanted = np.array([1, 2, 3 if layout.has_at else 1, *map(place.__getitem__, names)])
            if len(own) == len(self):
                parts.append(self._words.reshape(len(own), -1).T[wanted])
            else:
                parts.append(self._words[wanted[:, None] + own])
            starts.append(own)
            has_at |= layout.has_at
        words = parts[0] if parts else np.empty((3 + len(names), 0), np.int64)
        if len(parts) > 1:
            words = np.concatenate(parts, axis=1)[:, np.argsort(np.concatenate(starts))]
        words = np.ascontiguousarray(words)
        at = words[2] if has_at else None
        return Group(tuple(names), words[0], words[1].view(np.float64), at, words[3:].view(np.float64))

    def _declare(self, text: bytes) -> bool:
        try:
            for key, names, has_at in json.loads(text):
                layout = Layout(stored_names(names), bool(has_at))
                if self.layouts.setdefault(int(key), layout) != layout:
                    return False
        except (TypeError, ValueError, OverflowError, RecursionError):
            return False
        return True

    def _add(self, data: bytes) -> None:
        words = np.frombuffer(data, np.int64)
        starts = _row_starts(words, self.layouts)
        if not len(self):
            self._words, self._starts = words, starts
        elif len(starts):
            self._starts = np.concatenate([self._starts, starts + len(self._words)])
            self._words = np.concatenate([self._words, words])


def _row_starts(words: Integers, layouts: Mapping[int, Layout]) -> Integers:
    if len(words):
        width = layouts[int(words[0])].words
        if not len(words) % width and (words[::width] == words[0]).all():
            return np.arange(0, len(words), width)
    widths, keys = {key: layout.words for key, layout in layouts.items()}, words.data
    starts, position, end = [], 0, len(words)
    while position < end:
        starts.append(position)
        position += widths[keys[position]]
    if position != end:
        raise ValueError("a cut row")
    return np.array(starts, np.int64)


def last_step_in(data: bytes) -> int | None:
    """The step of an open block's last row, from its last frame and those at its start. None if they cannot tell."""
    head, start = decode_head(data[:HEAD_BYTES]), data.rfind(_FRAME_MAGIC)
    if head is None or head.format > JOURNAL_FORMAT or start < HEAD_BYTES:
        return None
    # Layouts are declared where they are first used, which is mostly in the first frame.
    second = data.find(_FRAME_MAGIC, HEAD_BYTES + 1)
    for end in (max(second, HEAD_BYTES), min(start, len(data) // 8)):
        early = Rows({})
        early.add_frames(data[HEAD_BYTES:end])
        last = Rows(early.layouts)
        last.add_frames(data[start:])
        if len(last):
            return last.last_step
    return None
