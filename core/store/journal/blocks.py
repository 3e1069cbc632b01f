"""The journal's sealed blocks: points stored by column, each column with a checksum (docs/reference/formats.md)."""

import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from milepost.core.store.names import check_metric_name

JOURNAL_FORMAT = 1
MAGIC = b"MPJB"
# Magic, format, block number, rows, directory bytes, body bytes, directory checksum; then a checksum of those.
HEADER = struct.Struct("<4sIIIQQQ")
HEADER_BYTES = HEADER.size + 8
MAX_DIRECTORY_BYTES = 64 * 2**20
EXPLICIT = -1  # In place of a stride: the steps are stored one by one.

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


class Points(NamedTuple):
    """One metric's points in the order they were logged.

    `steps` are the training steps that logged them, and decide which branch they belong to. `at` is where they
    are drawn if that differs, as with Sacred's `log_scalar(name, value, step)`.
    """

    steps: Integers
    values: Floats
    times: Floats
    at: Integers | None = None

    def take(self, which: slice | np.ndarray) -> "Points":
        at = None if self.at is None else self.at[which]
        return Points(self.steps[which], self.values[which], self.times[which], at)

    @property
    def drawn_at(self) -> Integers:
        return self.steps if self.at is None else self.at


def concatenate(parts: Sequence[Points]) -> Points:
    parts = [part for part in parts if len(part.steps)]
    if len(parts) <= 1:
        return parts[0] if parts else Points(np.empty(0, np.int64), np.empty(0), np.empty(0))
    at = None if all(part.at is None for part in parts) else np.concatenate([part.drawn_at for part in parts])
    steps, values, times = (np.concatenate(column) for column in zip(*(part[:3] for part in parts), strict=True))
    return Points(steps, values, times, at)


@dataclass(frozen=True)
class Group:
    """Metrics that were always logged together, and so share their steps and times."""

    names: tuple[str, ...]
    steps: Integers
    times: Floats
    at: Integers | None
    columns: Floats  # One row per name.


@dataclass(frozen=True)
class Block:
    """The points of consecutive calls to `log`. The last block of a journal is open, and may still grow."""

    number: int
    rows: int
    groups: tuple[Group, ...]
    sealed: bool
    whole: bool = True  # Otherwise damage has cost it points.

    def points(self) -> Iterator[tuple[str, Points]]:
        for group in self.groups:
            for name, values in zip(group.names, group.columns, strict=True):
                yield name, Points(group.steps, values, group.times, group.at)

    def until(self, step: int) -> "Block":
        """This block without the points of later steps."""
        groups = []
        for group in self.groups:
            if count := int(np.searchsorted(group.steps, step, "right")):
                at = None if group.at is None else group.at[:count]
                groups.append(
                    Group(group.names, group.steps[:count], group.times[:count], at, group.columns[:, :count])
                )
        return Block(self.number, self.rows, tuple(groups), self.sealed, self.whole)


class GroupEntry(NamedTuple):
    """Where a group lies in the file. Its arrays follow each other: [steps], [at], times, one per name."""

    columns: dict[str, int]
    has_at: bool
    length: int
    first: int
    last: int
    stride: int
    offset: int
    checksums: tuple[int, ...]

    @property
    def times_index(self) -> int:
        return (self.stride == EXPLICIT) + self.has_at


def encode_block(block: Block) -> bytes:
    arrays: list[np.ndarray] = []
    numbers: list[int] = []
    for group in block.groups:
        gaps = np.diff(group.steps)
        stride = 0 if not len(gaps) else int(gaps[0]) if (gaps == gaps[0]).all() else EXPLICIT
        numbers += [len(group.steps), int(group.steps[0]), int(group.steps[-1]), stride]
        arrays += [group.steps] if stride == EXPLICIT else []
        arrays += [] if group.at is None else [group.at]
        arrays += [group.times, *group.columns]
    body = [array.tobytes() for array in arrays]
    names = json.dumps([[group.names, group.at is not None] for group in block.groups], separators=(",", ":")).encode()
    directory = struct.pack(
        f"<I{len(names)}s{len(numbers)}q{len(body)}Q", len(names), names, *numbers, *map(checksum, body)
    )
    sizes = (len(directory), sum(map(len, body)))
    header = HEADER.pack(MAGIC, JOURNAL_FORMAT, block.number, block.rows, *sizes, checksum(directory))
    return b"".join([with_checksum(header), directory, *body])


def decode_directory(directory: bytes, offset: int) -> tuple[list[GroupEntry], int]:
    """The groups of a block whose body starts at `offset`, and where that body ends."""
    (size,) = struct.unpack_from("<I", directory)
    groups = _decode_names(directory[4 : 4 + size])
    numbers = struct.unpack_from(f"<{4 * len(groups)}q", directory, 4 + size)
    position = 4 + size + 32 * len(groups)
    entries = []
    for index, (columns, has_at) in enumerate(groups):
        length, first, last, stride = numbers[4 * index : 4 * index + 4]
        if length < 1 or (stride != EXPLICIT and (stride < 0 or first + stride * (length - 1) != last)):
            raise ValueError("a group's steps do not add up")
        arrays = (stride == EXPLICIT) + has_at + 1 + len(columns)
        checksums = struct.unpack_from(f"<{arrays}Q", directory, position)
        entries.append(GroupEntry(columns, has_at, length, first, last, stride, offset, checksums))
        position += 8 * arrays
        offset += 8 * arrays * length
    return entries, offset


@lru_cache(maxsize=64)
def _decode_names(text: bytes) -> list[tuple[dict[str, int], bool]]:
    # Nearly every block of a journal has the same names, so they are parsed once.
    groups = ((stored_names(names), has_at) for names, has_at in json.loads(text))
    return [({name: index for index, name in enumerate(names)}, bool(has_at)) for names, has_at in groups]


def stored_names(names: object) -> tuple[str, ...]:
    """The metrics of a group or a row. Raises ValueError unless a run could have logged them together."""
    if not isinstance(names, list) or len(set(map(check_metric_name, names))) != len(names):
        raise ValueError("no list of different names")
    return tuple(names)


def with_checksum(data: bytes) -> bytes:
    return data + checksum(data).to_bytes(8, "little")


def is_intact(data: bytes, size: int) -> bool:
    """Whether `data` starts with `size` bytes that are followed by their checksum."""
    return data[size : size + 8] == checksum(data[:size]).to_bytes(8, "little")
