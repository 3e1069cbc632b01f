"""Rows, one per call to `log`, and turning them into columns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, count, pairwise
from typing import NamedTuple

import numpy as np

from milepost.core.store.journal.blocks import Block, Group, Integers, Points, concatenate


class Layout(NamedTuple):
    """The names in a row. A row is 8-byte words: its layout's key, step, time, [at], one value per name."""

    names: tuple[str, ...]
    has_at: bool

    @property
    def words(self) -> int:
        return 3 + self.has_at + len(self.names)


class Rows:
    """Rows in one array of words. No row becomes an object of its own, since a block has thousands."""

    def __init__(self, layouts: Mapping[int, Layout], data: bytes = b"") -> None:
        self.layouts: dict[int, Layout] = {}
        self._widths: dict[int, int] = {}
        self._words: Integers = np.empty(0, np.int64)
        self._used = 0  # The words after these are room for later rows.
        self._starts: Integers = np.empty(0, np.int64)
        self._columns: _Columns | None = None
        for key, layout in layouts.items():
            self.declare(key, layout)
        self.add(data)

    def __len__(self) -> int:
        return len(self._starts)

    def declare(self, key: int, layout: Layout) -> None:
        if self.layouts.setdefault(key, layout) != layout:
            raise ValueError("a key with two layouts")
        self._widths[key] = layout.words

    def add(self, data: bytes) -> None:
        """Rows that follow each other. Raises KeyError or ValueError unless they fit their layouts."""
        if not data:
            return
        words = np.frombuffer(data, np.int64)
        starts = _row_starts(words, self._widths)
        end = self._used + len(words)
        if not self._used:
            self._words = words
        else:
            if end > len(self._words) or not self._words.flags.writeable:
                room = np.empty(2 * end, np.int64)
                room[: self._used] = self._words[: self._used]
                self._words = room
            self._words[self._used : end] = words
        self._starts = np.concatenate([self._starts, starts + self._used])
        self._used = end
        self._columns = None

    def adopt(self, words: Integers, used: int, starts: Integers) -> None:
        """Begin with the rows at `starts`, where they lie. Later rows may overwrite the words from `used` on."""
        if starts.min() < 0 or starts.max() >= used:
            raise ValueError("a row lies outside")
        keys, which = _distinct(words.take(starts))
        widths = np.array([self._widths[key] for key in keys])
        if (starts + widths[which] > np.append(starts[1:], used)).any():
            raise ValueError("rows overlap")
        self._words = words
        self._used = used
        self._starts = starts

    @property
    def last_step(self) -> int | None:
        return self.moment_of(-1)[0] if len(self) else None

    def moment_of(self, row: int) -> tuple[int, float]:
        """The step and the time at which a row was logged."""
        start = self._starts[row]
        return int(self._words[start + 1]), float(self._words[start + 2].view(np.float64))

    @property
    def names(self) -> list[str]:
        if not len(self):
            return []
        return list(self._by_column().numbers)

    def points(self, name: str) -> Points:
        """One metric's points, without copying those of the others."""
        if not len(self) or name not in self._by_column().numbers:
            return concatenate([])
        return self._by_column().points(name)

    def to_block(self, number: int, *, sealed: bool) -> Block:
        if not len(self):
            return Block(number, 0, (), sealed)
        return Block(number, len(self), tuple(self._by_column().groups()), sealed)

    def since(self, row: int) -> "Rows":
        """The rows from this one on, as they are now, only to be read. Nothing is copied."""
        rest = Rows({})
        rest.layouts = self.layouts
        rest._words = self._words
        rest._starts = self._starts[row:]
        return rest

    def _by_column(self) -> "_Columns":
        if self._columns is None:
            self._columns = _Columns(self.layouts, self._words, self._starts)
        return self._columns


class _Columns:
    """Where each name lies in some rows. A slot is one name in one layout.

    Every row may have a layout of its own, so Python does nothing for a slot but to look its name up.
    """

    def __init__(self, layouts: Mapping[int, Layout], words: Integers, starts: Integers) -> None:
        self._words = words
        self._starts = starts
        keys, self._layout_of_row = _distinct(words.take(starts))
        used = [layouts[key] for key in keys]
        self._has_at = np.array([layout.has_at for layout in used])
        self._has_any_at = any(layout.has_at for layout in used)
        sizes = np.array([len(layout.names) for layout in used])

        numbers: dict[str, int] = defaultdict(count().__next__)
        names = chain.from_iterable(layout.names for layout in used)
        name_of_slot = np.fromiter(map(numbers.__getitem__, names), np.int32, sizes.sum())
        self.numbers = dict(numbers)

        # From here on the slots are in the order of their names, and each name's in that of their layouts.
        order = _stable_order(name_of_slot)
        self._bounds: list[int] = [0, *np.bincount(name_of_slot).cumsum().tolist()]
        self._layout_of_slot = np.repeat(_narrow(np.arange(len(used))), sizes).take(order).astype(np.int64)
        order -= (sizes.cumsum() - sizes - 3 - self._has_at).take(self._layout_of_slot)
        self._word_of_slot = order

    def points(self, name: str) -> Points:
        number = self.numbers[name]
        slots = slice(self._bounds[number], self._bounds[number + 1])
        word_in_layout = np.zeros(len(self._has_at), np.int64)
        word_in_layout[self._layout_of_slot[slots]] = self._word_of_slot[slots]
        word_in_row = word_in_layout[self._layout_of_row]
        rows = np.flatnonzero(word_in_row)
        starts = self._starts[rows]
        floats = self._words.view(np.float64)
        values = floats.take(starts + word_in_row[rows])
        return Points(self._words[1:].take(starts), values, floats[2:].take(starts), self._at(rows))

    def groups(self) -> Iterator[Group]:
        """Names that occur in exactly the same layouts form a group, whose first name finds the rows for all."""
        members: dict[bytes, list[str]] = defaultdict(list)
        for name, (first, end) in zip(self.numbers, pairwise(self._bounds), strict=True):
            members[self._layout_of_slot[first:end].tobytes()].append(name)
        leaders = np.array([self.numbers[names[0]] for names in members.values()], np.int64)
        bounds = np.array(self._bounds)
        rows, slots, ends = self._occurrences(bounds[leaders], np.diff(bounds)[leaders])

        floats = self._words.view(np.float64)
        steps = self._words[self._starts + 1].take(rows)
        times = floats[self._starts + 2].take(rows)
        places = self._starts.take(rows)
        places += self._word_of_slot.take(slots)
        values = floats.take(places)
        for names, (first, end) in zip(members.values(), pairwise([0, *ends.tolist()]), strict=True):
            columns = values[None, first:end]
            if len(names) > 1:
                own = slots[first:end]
                if (own == own[0]).all():
                    own = own[:1]
                first_slots = bounds[[self.numbers[name] for name in names], None]
                words = self._word_of_slot[first_slots - first_slots[0] + own]
                columns = floats.take(words + self._starts[rows[first:end]])
            yield Group(tuple(names), steps[first:end], times[first:end], self._at(rows[first:end]), columns)

    def _occurrences(self, first_slots: Integers, slot_counts: Integers) -> tuple[Integers, Integers, Integers]:
        """The row and the slot of each point of some names, name after name, and where each name's points end."""
        slots = _ranges(first_slots, slot_counts)
        layouts = self._layout_of_slot.take(slots)
        if (np.diff(self._layout_of_row) == 1).all():  # Each row has a new layout, as when names vary by step.
            return layouts, slots, slot_counts.cumsum()
        row_counts = np.bincount(self._layout_of_row)
        counts = row_counts[layouts]
        ends = counts.cumsum()[slot_counts.cumsum() - 1]
        rows = _stable_order(self._layout_of_row)[_ranges((row_counts.cumsum() - row_counts)[layouts], counts)]
        # A name's rows now go layout by layout, and must go as they were logged. Sorted stretches merge quickly.
        owners = np.repeat(np.arange(len(ends)) * len(self._starts), np.diff(ends, prepend=0))
        order = np.argsort(owners + rows, kind="stable")
        return rows[order], np.repeat(slots, counts)[order], ends

    def _at(self, rows: Integers) -> Integers | None:
        if not self._has_any_at:
            return None
        has_at = self._has_at[self._layout_of_row[rows]]
        if not has_at.any():
            return None
        return self._words[self._starts[rows] + np.where(has_at, 3, 1)]


def _distinct(keys: Integers) -> tuple[list[int], Integers]:
    """The keys in ascending order, and which of them each is. Most rows have the key of the row before."""
    distinct = sorted({keys.item(0), *keys[1:][keys[1:] != keys[:-1]].tolist()})
    return distinct, np.searchsorted(distinct, keys)


def _stable_order(numbers: np.ndarray) -> Integers:
    """NumPy sorts numbers of up to 16 bits in linear time."""
    return np.argsort(_narrow(numbers), kind="stable")


def _narrow(numbers: np.ndarray) -> np.ndarray:
    """In as few bytes as they need. None is negative."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _ranges(firsts: Integers, sizes: Integers) -> Integers:
    """Each `range(first, first + size)`, one after the other."""
    numbers = np.repeat(firsts - (sizes.cumsum() - sizes), sizes)
    numbers += np.arange(len(numbers))
    return numbers


def _row_starts(words: Integers, widths: Mapping[int, int]) -> Integers:
    width = widths[words.item(0)]
    if not len(words) % width and (words[::width] == words[0]).all():
        return np.arange(0, len(words), width)
    keys = words.data
    starts = []
    position = 0
    end = len(words)
    while position < end:
        starts.append(position)
        position += widths[keys[position]]
    if position != end:
        raise ValueError("a cut row")
    return np.array(starts, np.int64)
