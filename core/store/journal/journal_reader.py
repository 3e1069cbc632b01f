"""Reading a journal, also while it is being written."""

import math
import os
import re
import struct
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from io import FileIO
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from milepost.core.errors import DamageWarning, NewerFormatError
from milepost.core.store.files import read_at
from milepost.core.store.journal import blocks
from milepost.core.store.journal.blocks import (
    BLOCK_FORMAT,
    EXPLICIT,
    Block,
    Directory,
    Floats,
    Group,
    GroupEntry,
    Integers,
    Points,
)
from milepost.core.store.journal.frames import HEAD_BYTES, OPEN_FORMAT, FramedRows, Head, decode_head, last_step_in

SEALED_NAME = "journal.sealed"
OPEN_NAME = "journal.open"
MAX_OPEN_BYTES = 128 * 2**20
_GLANCE_BYTES = 2**13
_SEARCH_BYTES = 2**20


class JournalReader:
    """The journal in `folder`, as of the last `refresh`, which reads only what is new.

    Damaged parts are left out, listed in `damage` and reported with a `DamageWarning`. So is the lack of rows
    that were `promised`: a journal that has lost its end looks like one that a kill has torn.
    """

    def __init__(self, folder: Path, *, warn: bool = True, promised: int = 0) -> None:
        self.sealed_path = folder / SEALED_NAME
        self.open_path = folder / OPEN_NAME
        self.damage: list[str] = []
        self.lost_from = math.inf  # The damage that has been found spares all steps before this one.
        self.promised = promised
        self.head: Head | None = None
        self._warn = warn
        self._entries: list[Directory] = []
        self._names: dict[str, object] = {}
        self._scanned = 0
        self._open_block: Block | None = None
        self._reset_open_block()
        self.refresh()

    def refresh(self) -> None:
        # The open block comes first: its head says how much of the sealed file is committed.
        problem = self._read_open_block()
        if self.head is None or self.head.sealed_bytes > self._scanned:
            try:
                with FileIO(self.sealed_path) as file:
                    self._scan(file)
            except FileNotFoundError:
                self._report(self.sealed_path, "it is missing", 0)
        if problem is not None:
            self._open_is_whole = False
            self._open_block = None
        elif not self.damage and self.rows < self.promised:
            problem = f"the journal has {self.rows} rows, but a checkpoint covers {self.promised}"
        if problem is not None:
            self._report(self.open_path, problem, self._last_step_before_gap())

    def _last_step_before_gap(self) -> int:
        intact = min(self._rows.gaps, default=len(self._rows))
        if not intact:
            return self._sealed_until
        step, _ = self._rows.moment_of(intact - 1)
        return step

    @property
    def names(self) -> list[str]:
        return list(self._names | dict.fromkeys(self._rows.names))

    @property
    def rows(self) -> int:
        """The number of calls to `log` that it holds."""
        return sum(entry.rows for entry in self._entries) + len(self._rows)

    @property
    def last_step(self) -> int | None:
        if self._rows:
            return self._rows.last_step
        return self._sealed_until if self._entries else None

    @property
    def _sealed_until(self) -> int:
        return self._entries[-1].last_step if self._entries else 0

    @property
    def intact_from(self) -> tuple[int, float] | None:
        """The step and time of the first open row that follows all lost frames, if frames are lost and one does."""
        gaps = self._rows.gaps
        if not gaps or gaps[-1] >= len(self._rows):
            return None
        return self._rows.moment_of(gaps[-1])

    def names_in_block(self, number: int) -> set[str]:
        """Of a sealed block, with those whose points are damaged."""
        return {name for entry in self._entries if entry.number == number for name in entry.names}

    @property
    def open_block(self) -> Block:
        if self._open_block is None:
            self._open_block = replace(self._rows.to_block(self.open_number, sealed=False), whole=self._open_is_whole)
        return self._open_block

    @property
    def open_number(self) -> int:
        return self.head.blocks if self.head else len(self._entries)

    @property
    def open_rows(self) -> int:
        return len(self._rows)

    def points(self, name: str, since: int = 0) -> Points:
        """One metric's intact points, but for blocks that end before step `since`. No other metric is read."""
        groups = (entry.group(entry.names[name]) for entry in self._entries if name in entry.names)
        entries = [group for group in groups if group.last >= since]
        recent = self._rows.points(name)
        if not entries:
            return recent
        size = sum(entry.length for entry in entries) + len(recent.steps)
        at = None
        if recent.at is not None or any(entry.has_at for entry in entries):
            at = np.empty(size, np.int64)
        # One allocation, since fresh pages cost more than reading into them, and malloc reuses a single block.
        memory = np.empty((3, size))
        points = Points(memory[0].view(np.int64), memory[1], memory[2], at)
        filled = 0
        with FileIO(self.sealed_path) as file:
            for entry in entries:
                if self._read_points(file, entry, entry.columns[name], points, slice(filled, filled + entry.length)):
                    filled += entry.length
        end = filled + len(recent.steps)
        if end > filled:
            for column, rest in zip(points, (*recent[:3], recent.drawn_at), strict=True):
                if column is not None:
                    column[filled:end] = rest
        if end < size:  # Damage has cost it points.
            return points.take(slice(end))
        return points

    def blocks(self, start: int = 0, seen_rows: int = 0) -> Iterator[Block]:
        """The blocks from number `start` on, one in memory at a time. The last is the open one, maybe empty.

        If block `start` is still the open one, its first `seen_rows` are left out.
        """
        if seen_rows and start == self.open_number:
            yield replace(self._rows.since(seen_rows).to_block(start, sealed=False), whole=self._open_is_whole)
            return
        for entry in [entry for entry in self._entries if entry.number >= start]:
            with FileIO(self.sealed_path) as file:
                read = [self._read_group(file, found) for found in entry.groups()]
            groups = [group for group in read if group is not None]
            whole = sum(len(group.names) for group in groups) == len(entry.names)
            yield Block(entry.number, entry.rows, tuple(groups), sealed=True, whole=whole)
        if self.open_number >= start:
            yield self.open_block

    def _reset_open_block(self) -> None:
        self._rows = FramedRows({})
        self._open_offset = HEAD_BYTES
        self._open_is_whole = True
        self._open_block = None

    def _read_open_block(self) -> str | None:
        """Returns what is wrong with its file, if anything is."""
        try:
            with FileIO(self.open_path) as file:
                head = decode_head(file.read(HEAD_BYTES))
                if head != self.head:
                    self.head = head
                    self._reset_open_block()
                if head is None:
                    return "it does not start with an intact journal head"
                if head.format > OPEN_FORMAT:
                    raise NewerFormatError(self.open_path, head.format, OPEN_FORMAT)
                size = os.fstat(file.fileno()).st_size
                file.seek(self._open_offset)
                data = bytearray(max(min(size, MAX_OPEN_BYTES) - self._open_offset, 0))
                del data[file.readinto(data) :]
        except FileNotFoundError:
            return "it is missing"
        if data:
            end = self._rows.add_frames(data)
            if end:
                self._open_offset += end
                self._open_block = None
        if size > MAX_OPEN_BYTES:
            return f"it is larger than {MAX_OPEN_BYTES >> 20} MiB"
        if self._rows.gaps:
            return "a frame fails its checksum"
        return None

    def _scan(self, file: FileIO) -> None:
        size = os.fstat(file.fileno()).st_size
        committed = self.head.sealed_bytes if self.head else size
        end = min(size, committed)
        while self._scanned < end:
            try:
                self._scanned = self._index_block(file, self._scanned, end)
            except (ValueError, TypeError, OverflowError, RecursionError, struct.error):
                start = self._scanned
                self._scanned = _find_block(file, start + 1, end)
                if self._scanned < end or size >= committed:  # Else it is the block that the cut goes through.
                    self._report(self.sealed_path, f"the block at byte {start} is unreadable", self._sealed_until)
        if size < committed:
            self._report(self.sealed_path, f"it is cut short, at {size} of {committed} bytes", self._sealed_until)

    def _index_block(self, file: FileIO, offset: int, end: int) -> int:
        file.seek(offset)
        data = file.read(1024)  # That mostly includes the directory.
        if not blocks.is_intact(data, blocks.HEADER.size):
            raise ValueError
        _, version, number, rows, directory_bytes, body_bytes, expected = blocks.HEADER.unpack_from(data)
        if version > BLOCK_FORMAT:
            raise NewerFormatError(self.sealed_path, version, BLOCK_FORMAT)
        body = offset + blocks.HEADER_BYTES + directory_bytes
        if body + body_bytes > end or directory_bytes > blocks.MAX_DIRECTORY_BYTES:
            raise ValueError
        directory = data[blocks.HEADER_BYTES : blocks.HEADER_BYTES + directory_bytes]
        if len(directory) < directory_bytes:
            directory += file.read(directory_bytes - len(directory))
        if checksum(directory) != expected:
            raise ValueError
        entry = Directory(number, rows, directory, body)
        if entry.end != body + body_bytes:
            raise ValueError
        if not self._entries or entry.names is not self._entries[-1].names:
            self._names.update(entry.names)
        self._entries.append(entry)
        return entry.end

    def _read_group(self, file: FileIO, entry: GroupEntry) -> Group | None:
        at = np.empty(entry.length, np.int64) if entry.has_at else None
        steps = np.empty(entry.length, np.int64)
        times = np.empty(entry.length)
        if not self._read_axes(file, entry, steps, times, at):
            return None
        columns = np.empty((len(entry.columns), entry.length))
        names: list[str] = []
        for name, index in entry.columns.items():
            if self._read_array(file, entry, entry.times_index + 1 + index, columns[len(names)]):
                names.append(name)
        return Group(tuple(names), steps, times, at, columns[: len(names)])

    def _read_points(self, file: FileIO, entry: GroupEntry, column: int, into: Points, part: slice) -> bool:
        at = None if into.at is None else into.at[part]
        if not self._read_axes(file, entry, into.steps[part], into.times[part], at):
            return False
        return self._read_array(file, entry, entry.times_index + 1 + column, into.values[part])

    def _read_axes(self, file: FileIO, entry: GroupEntry, steps: Integers, times: Floats, at: Integers | None) -> bool:
        if entry.stride != EXPLICIT:
            np.add(_ramp(entry.length, entry.stride), entry.first, steps)
        elif not self._read_array(file, entry, 0, steps):
            return False
        if at is not None:
            at[:] = steps
            if entry.has_at and not self._read_array(file, entry, entry.times_index - 1, at):
                return False
        return self._read_array(file, entry, entry.times_index, times)

    def _read_array(self, file: FileIO, entry: GroupEntry, index: int, into: np.ndarray) -> bool:
        data = into.data
        size = read_at(file.fileno(), data, entry.offset + 8 * entry.length * index)
        if size == data.nbytes and checksum(data) == entry.checksums[index]:
            return True
        self._report(
            self.sealed_path, f"points of steps {entry.first} to {entry.last} fail their checksum", entry.first
        )
        return False

    def _report(self, path: Path, problem: str, lost_from: int) -> None:
        self.lost_from = min(self.lost_from, lost_from)
        message = f"{path} is damaged: {problem}"
        if message not in self.damage:
            self.damage.append(message)
            if self._warn:
                warnings.warn(f"{message}. The points there are left out.", DamageWarning, stacklevel=2)


def glance_at_last_step(folder: Path | str) -> int | None:
    """A reader's `last_step` without decoding every open row, or None where it takes a reader to tell."""
    try:
        with open(f"{folder}/{OPEN_NAME}", "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_OPEN_BYTES:
                return None
            if size > 2 * _GLANCE_BYTES:  # Its two ends mostly tell. A frame that is cut in two fails its checksum.
                start = file.read(_GLANCE_BYTES)
                file.seek(size - _GLANCE_BYTES)
                step = last_step_in(start + file.readall(), _GLANCE_BYTES)
                if step is not None:
                    return step
                file.seek(0)
            return last_step_in(file.readall())
    except FileNotFoundError:
        return None


@lru_cache(maxsize=16)
def _ramp(length: int, stride: int) -> np.ndarray:
    # Nearly every block has the same one, and adding to it saves a pass over the steps.
    return np.arange(length) * stride


def _find_block(file: FileIO, offset: int, end: int) -> int:
    """Where the next block may start, so that one bad block does not hide those after it."""
    while offset < end:
        file.seek(offset)
        data = file.read(_SEARCH_BYTES + blocks.HEADER_BYTES)
        for start in (match.start() for match in re.finditer(blocks.MAGIC, data)):
            if blocks.is_intact(data[start : start + blocks.HEADER_BYTES], blocks.HEADER.size):
                return min(offset + start, end)
        offset += _SEARCH_BYTES
    return end


class JournalCursor:
    """Hands out each point of a reader once, from block `start` on."""

    def __init__(self, reader: JournalReader, start: int = 0) -> None:
        self._reader = reader
        self._block = start
        self._rows = 0
        self._seen: Counter[str] = Counter()  # The points of each name in those rows.

    def advance(self) -> Iterator[dict[str, Points]]:
        """The points that are new since the last call, at most a block at a time."""
        if (self._block, self._rows) == (self._reader.open_number, self._reader.open_rows):
            return
        for block in self._reader.blocks(self._block, self._rows):
            new = dict(block.points())
            if block.number != self._block:
                self._rows = 0
                self._seen = Counter()
            if block.sealed:
                rest = {name: points.take(slice(self._seen[name], None)) for name, points in new.items()}
                new = {name: points for name, points in rest.items() if len(points.steps)}
                self._rows = 0
                self._seen = Counter()
            else:
                self._rows += block.rows
                self._seen.update({name: len(points.steps) for name, points in new.items()})
            self._block = block.number + block.sealed
            if new:
                yield new


class JournalFollower:
    """Hands out each point of a growing journal once."""

    def __init__(self, folder: Path) -> None:
        self._reader = JournalReader(folder)
        self._cursor = JournalCursor(self._reader)

    def poll(self) -> Iterator[dict[str, Points]]:
        self._reader.refresh()
        yield from self._cursor.advance()
