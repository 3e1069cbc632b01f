"""The journal's sealed blocks: points stored by column, each column with a checksum (docs/reference/formats.md)."""

import json
import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest as checksum

from milepost.core.store.names import check_metric_names

BLOCK_FORMAT = 1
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
    if not parts:
        return Points(np.empty(0, np.int64), np.empty(0), np.empty(0))
    if len(parts) == 1:
        return parts[0]
    at = None
    if any(part.at is not None for part in parts):
        at = np.concatenate([part.drawn_at for part in parts])
    steps, values, times = (np.concatenate(column) for column in zip(*(part[:3] for part in parts), strict=True))
    return Points(steps, values, times, at)


class Group(NamedTuple):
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
            count = int(np.searchsorted(group.steps, step, "right"))
            if count:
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
    checksums: Sequence[int]

    @property
    def times_index(self) -> int:
        return (self.stride == EXPLICIT) + self.has_at


def encode_block(block: Block) -> bytes:
    arrays: list[np.ndarray] = []
    numbers: list[int] = []
    for group in block.groups:
        stride = _stride(group.steps)
        numbers += [len(group.steps), group.steps.item(0), group.steps.item(-1), stride]
        if stride == EXPLICIT:
            arrays.append(group.steps)
        if group.at is not None:
            arrays.append(group.at)
        arrays.append(group.times)
        arrays += [group.columns[index] for index in range(len(group.names))]
    body = [np.ascontiguousarray(one).data for one in arrays]
    names = json.dumps([[group.names, group.at is not None] for group in block.groups], separators=(",", ":")).encode()
    directory = struct.pack(
        f"<I{len(names)}s{len(numbers)}q{len(body)}Q", len(names), names, *numbers, *map(checksum, body)
    )
    sizes = (len(directory), 8 * sum(map(len, body)))
    header = HEADER.pack(MAGIC, BLOCK_FORMAT, block.number, block.rows, *sizes, checksum(directory))
    return b"".join([with_checksum(header), directory, *body])


def _stride(steps: Integers) -> int:
    if len(steps) == 1:
        return 0
    stride: int = steps.item(1) - steps.item(0)
    if stride * (len(steps) - 1) != steps.item(-1) - steps.item(0):  # This mostly tells, without a pass over them.
        return EXPLICIT
    if len(steps) > 3 and (steps[1:] - steps[:-1] != stride).any():
        return EXPLICIT
    return stride


class Directory:
    """What a sealed block holds, and where. It may have thousands of groups, of which a curve needs one.

    The block's body starts at `offset`. Raises ValueError, TypeError or struct.error if `data` makes no sense.
    """

    def __init__(self, number: int, rows: int, data: bytes, offset: int) -> None:
        self.number = number
        self.rows = rows
        (size,) = struct.unpack_from("<I", data)
        self._groups, self.names = _decode_names(data[4 : 4 + size])
        self._numbers = array("q", data[4 + size : 4 + size + 32 * len(self._groups)])
        self._checksums = array("Q", data[4 + size + 32 * len(self._groups) :])
        self._offsets = array("q")
        self._first_arrays = array("q", [0])
        arrays_so_far = 0
        numbers = iter(self._numbers)  # Four for each group.
        groups = zip(self._groups, numbers, numbers, numbers, numbers, strict=True)
        for (columns, has_at), length, first, last, stride in groups:
            if length < 1 or (stride != EXPLICIT and (stride < 0 or first + stride * (length - 1) != last)):
                raise ValueError("a group's steps do not add up")
            arrays = (stride == EXPLICIT) + has_at + 1 + len(columns)
            arrays_so_far += arrays
            self._first_arrays.append(arrays_so_far)
            self._offsets.append(offset)
            offset += 8 * arrays * length
        if len(self._checksums) < arrays_so_far:
            raise ValueError("arrays without checksums")
        self.end = offset  # Of the body.

    @property
    def last_step(self) -> int:
        return max(self._numbers[2::4], default=0)

    def groups(self) -> list[GroupEntry]:
        return [self.group(index) for index in range(len(self._groups))]

    def group(self, index: int) -> GroupEntry:
        columns, has_at = self._groups[index]
        length, first, last, stride = self._numbers[4 * index : 4 * index + 4]
        checksums = self._checksums[self._first_arrays[index] : self._first_arrays[index + 1]]
        return GroupEntry(columns, has_at, length, first, last, stride, self._offsets[index], checksums)


@lru_cache(maxsize=64)
def _decode_names(text: bytes) -> tuple[list[tuple[dict[str, int], bool]], dict[str, int]]:
    """Each group's columns and whether it has `at`, and each name's group.

    Nearly every block of a journal has the same names, so they are parsed once.
    """
    groups = []
    group_of = {}
    for number, (names, has_at) in enumerate(json.loads(text)):
        columns = {}
        for index, name in enumerate(stored_names(names, set())):
            if name in group_of:
                raise ValueError("a name in two groups")
            columns[name] = index
            group_of[name] = number
        groups.append((columns, bool(has_at)))
    return groups, group_of


def stored_names(names: object, checked: set[str]) -> tuple[str, ...]:
    """The metrics of a group or a row. Raises ValueError or TypeError unless a run could have logged them together."""
    if not isinstance(names, list) or len(set(names)) != len(names):
        raise ValueError("no list of different names")
    check_metric_names(names, checked)
    return tuple(names)


def with_checksum(data: bytes) -> bytes:
    return data + checksum(data).to_bytes(8, "little")


def is_intact(data: bytes, size: int) -> bool:
    """Whether `data` starts with `size` bytes that are followed by their checksum."""
    return data[size : size + 8] == checksum(data[:size]).to_bytes(8, "little")
