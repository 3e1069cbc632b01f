"""Appending to a journal. The caller only packs a row; a thread of the writer's own does the rest."""

import os
import struct
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, count
from pathlib import Path
from time import time
from typing import Any

from milepost.core.store.files import replacing, write_file, writing
from milepost.core.store.journal.blocks import Block, encode_block
from milepost.core.store.journal.frames import FrameEncoder, encode_head, encode_layouts
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.journal.rows import Layout, Rows
from milepost.core.store.names import check_metric_names

FLUSH_SECONDS = 0.5
# Blocks are cut by size and never by time, so that a slow run reads as fast as a quick one.
BLOCK_ROWS = 8192
BLOCK_BYTES = 16 * 2**20
# Names that vary by step give each row a layout of its own. Sealing takes memory for each name in each layout, so a
# block ends at this many. The writer forgets the layouts that it knows at the second number.
BLOCK_NAMES = 2**18
_KNOWN_NAMES = 2**16


@dataclass(eq=False, slots=True)
class _Packer:
    """Packs the rows of one layout. Each unsealed row refers to its packer, so the writer may forget it."""

    key: int
    layout: Layout
    pack: Callable[..., bytes]


class JournalWriter:
    """A new journal. Rows may be appended before `start` creates its files. `guard` may refuse a write by raising."""

    def __init__(self, block_rows: int = BLOCK_ROWS, guard: Callable[[], None] = lambda: None) -> None:
        self.rows = 0
        self.durable_rows = 0
        self._written_rows = 0
        self.error: BaseException | None = None
        self.watch: Callable[[Mapping[int, Layout], bytes], None] | None = None  # Is shown each row once, on the host.
        self._block_rows = block_rows
        self._guard = guard
        self._keys = count()
        self._packers: dict[Layout, _Packer] = {}
        self._known_names = 0
        self._checked_names: set[str] = set()
        self._latest: tuple[Sequence[str], _Packer] | None = None
        # Packers and their rows alternate. A row is bytes, or a function that gives them. One `+=` adds both at once.
        self._pending: list[Any] = []
        self._open_rows: list[bytes] = []
        self._open_packers: list[_Packer] = []
        self._open_bytes = 0
        self._declared: set[int] = set()
        self._declared_names = 0
        self._declared_bytes = 0
        self._frames = FrameEncoder()
        self._blocks = 0
        self._sealed_bytes = 0
        self._files = threading.Lock()
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._keep_flushing, name="milepost-journal", daemon=True)

    def start(self, folder: Path) -> None:
        self._folder = folder
        write_journal(folder, ())
        self._thread.start()

    def append(self, step: int, names: Sequence[str], values: Iterable[float]) -> None:
        latest = self._latest
        if latest is None or names != latest[0]:  # Comparing with the last row's names is quicker than hashing them.
            latest = names[:], self._packer(names, False)
            self._latest = latest
        packer = latest[1]
        self._pending += packer, packer.pack(packer.key, step, time(), *values)
        self.rows += 1
        if not self.rows % BLOCK_ROWS:
            self._wake.set()

    def append_later(self, step: int, names: tuple[str, ...], fetch: Callable[[], Sequence[float]]) -> None:
        """Append a row whose values are still on their way from a device. Only a flush waits for them."""
        packer = self._packer(names, False)
        now = time()
        self._pending += packer, lambda: packer.pack(packer.key, step, now, *fetch())
        self.rows += 1

    def append_dated(self, step: int, when: float, values: Mapping[str, float]) -> None:
        """Append a row that was logged a while ago."""
        packer = self._packer(values, False)
        self._pending += packer, packer.pack(packer.key, step, when, *values.values())
        self.rows += 1

    def append_at(self, step: int, name: str, value: float, at: int) -> None:
        """Append a point that belongs to training step `step` but is drawn at `at`."""
        packer = self._packer((name,), True)
        self._pending += packer, packer.pack(packer.key, step, time(), at, value)
        self.rows += 1

    def append_drawn(
        self, step: int, at: int, names: tuple[str, ...], fetch: Callable[[], Sequence[float]], when: float | None
    ) -> None:
        """As `append_later`, for a row that is drawn at `at`."""
        packer = self._packer(names, True)
        now = time() if when is None else when
        self._pending += packer, lambda: packer.pack(packer.key, step, now, at, *fetch())
        self.rows += 1

    def flush(self, *, durable: bool = False, seal: bool = False) -> None:
        """Write every row appended so far. After one failure nothing more is written, so no gap can arise."""
        with self._files:
            if self.error is not None:
                raise self.error
            try:
                with writing(f"the journal in {self._folder}"):
                    self._write_pending(durable, seal)
            except Exception as error:
                self.error = error
                raise

    def close(self) -> None:
        if self._thread.is_alive():
            self._closing = True
            self._wake.set()
            self._thread.join()
            self.flush(seal=True)

    def _packer(self, names: Iterable[str], has_at: bool) -> _Packer:
        wanted = tuple(names), has_at
        packer = self._packers.get(wanted)  # type: ignore[call-overload]  # A plain tuple is quicker to make.
        if packer is not None:
            return packer
        if self._known_names >= _KNOWN_NAMES:
            self._packers = {}
            self._checked_names = set()
            self._known_names = 0
        layout = Layout(*wanted)
        check_metric_names(layout.names, self._checked_names)
        packer = _Packer(next(self._keys), layout, _row_format(has_at, len(layout.names)).pack)
        self._packers[layout] = packer
        self._known_names += len(layout.names)
        return packer

    def _keep_flushing(self) -> None:
        while not self._closing:
            self._wake.wait(FLUSH_SECONDS)
            self._wake.clear()
            try:
                self.flush()
            except Exception:
                self._closing = True  # The training thread finds the cause in `error`.

    def _write_pending(self, durable: bool, seal: bool) -> None:
        items = self._pending[:]
        del self._pending[: len(items)]  # Other threads only ever append.
        packers = items[::2]
        # A comprehension, since this thread takes its time for each row from the training thread.
        rows = [item if type(item) is bytes else item() for item in items[1::2]]
        layouts = _layouts_of(packers)
        if self.watch is not None and rows:
            self.watch(layouts, b"".join(rows))
        self._open_rows += rows
        self._open_packers += packers
        self._open_bytes += sum(map(len, rows))
        written_rows = self._written_rows + len(rows)

        if seal or self._is_full():
            self._seal(with_rest=seal)
            rows = self._open_rows
            layouts = _layouts_of(self._open_packers)
        declaration = self._declare(layouts)
        if declaration is None:
            self._seal(with_rest=True)
        elif rows or durable:
            with open(self._folder / OPEN_NAME, "rb+") as file:
                self._guard()  # Once the file is open, no later change of the folder can redirect the write.
                file.seek(0, os.SEEK_END)
                if rows:
                    file.write(self._frames.encode(declaration, rows))
                    file.flush()
                if durable:
                    os.fsync(file.fileno())
        self._written_rows = written_rows
        if durable or seal:
            self.durable_rows = self._written_rows

    def _declare(self, layouts: Mapping[int, Layout]) -> bytes | None:
        """What the next frame must say of these layouts. None if the open block has no room for their names."""
        new = {key: layout for key, layout in layouts.items() if key not in self._declared}
        self._declared.update(new)
        self._declared_names += sum(len(layout.names) for layout in new.values())
        if self._declared_names > BLOCK_NAMES:
            return None
        declaration = encode_layouts(new)
        if new:
            self._declared_bytes += len(declaration)
        if self._declared_bytes > BLOCK_BYTES:
            return None
        return declaration

    def _seal(self, *, with_rest: bool) -> None:
        if not self._open_rows:
            return
        self._guard()
        self._sealed_bytes = _commit_blocks(self._folder, self._cut_blocks(with_rest), self._sealed_bytes)
        self._frames = FrameEncoder()
        self._declared = set()
        self._declared_names = 0
        self._declared_bytes = 0

    def _is_full(self) -> bool:
        return len(self._open_rows) >= self._block_rows or self._open_bytes >= BLOCK_BYTES

    def _cut_blocks(self, with_rest: bool) -> Iterator[Block]:
        while self._is_full() or (with_rest and self._open_rows):
            rows = self._open_rows[: _rows_within_names(self._open_packers[: self._block_rows])]
            if self._open_bytes >= BLOCK_BYTES:
                del rows[bisect_left(list(accumulate(map(len, rows))), BLOCK_BYTES) + 1 :]
            data = b"".join(rows)
            layouts = _layouts_of(self._open_packers[: len(rows)])
            del self._open_rows[: len(rows)]
            del self._open_packers[: len(rows)]
            self._open_bytes -= len(data)
            self._blocks += 1
            yield Rows(layouts, data).to_block(self._blocks - 1, sealed=True)


@lru_cache(maxsize=1024)
def _row_format(has_at: bool, values: int) -> struct.Struct:
    return struct.Struct(f"<qqd{'q' * has_at}{values}d")


def _rows_within_names(packers: list[_Packer]) -> int:
    """How many of these rows come before the layout that would take a block past BLOCK_NAMES. At least one does."""
    names = 0
    for packer in dict.fromkeys(packers):
        if names and names + len(packer.layout.names) > BLOCK_NAMES:
            return packers.index(packer)
        names += len(packer.layout.names)
    return len(packers)


def _layouts_of(packers: Iterable[_Packer]) -> dict[int, Layout]:
    return {packer.key: packer.layout for packer in set(packers)}


def _commit_blocks(folder: Path, blocks: Iterable[Block], offset: int) -> int:
    """Append one or more sealed blocks, and only then drop their rows from the open file. Returns the sealed size.

    They share one commit, since each system call has to win the GIL back from a busy training thread.
    """
    with open(folder / SEALED_NAME, "rb+") as file:
        file.seek(offset)
        for block in blocks:
            offset += file.write(encode_block(block))
        file.flush()
        os.fsync(file.fileno())
    write_file(folder / OPEN_NAME, encode_head(block.number + 1, offset))
    return offset


def write_journal(folder: Path, blocks: Iterable[Block]) -> None:
    """Create a journal that holds `blocks`, sealed."""
    count = 0
    size = 0
    with replacing(folder / SEALED_NAME) as temporary, open(temporary, "wb") as file:
        for block in blocks:
            if block.groups:
                size += file.write(encode_block(Block(count, block.rows, block.groups, sealed=True)))
                count += 1
    write_file(folder / OPEN_NAME, encode_head(count, size))


def seal_abandoned(reader: JournalReader) -> None:
    """Seal the open block of a killed attempt, so that it reads by column. A damaged journal stays as it is."""
    if reader.head is not None and not reader.damage and reader.open_block.rows:
        _commit_blocks(reader.open_path.parent, [reader.open_block], reader.head.sealed_bytes)
