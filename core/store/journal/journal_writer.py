"""Appending to a journal. The caller only packs a row; a thread of the writer's own does the rest."""

import os
import struct
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from time import time

from milepost.core.store.files import replacing, write_file, writing
from milepost.core.store.journal.blocks import Block, encode_block
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.journal.rows import Layout, Rows, encode_frame, encode_head
from milepost.core.store.names import check_metric_name

FLUSH_SECONDS = 0.5
# Blocks are cut by size and never by time, so that a slow run reads as fast as a quick one.
BLOCK_ROWS = 8192
BLOCK_BYTES = 16 * 2**20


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
        self._packers: dict[object, tuple[Callable[..., bytes], int]] = {}
        self._latest: tuple[Sequence[str], Callable[..., bytes], int] | None = None
        self._layouts: dict[int, Layout] = {}
        self._pending: list[bytes | Callable[[], bytes]] = []
        self._open_rows: list[bytes] = []
        self._open_bytes = 0
        self._declared: set[int] = set()
        self._blocks = 0
        self._sealed_bytes = 0
        self._files = threading.Lock()
        self._declaring = threading.Lock()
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
            known = tuple(names)
            latest = self._latest = names[:], *(self._packers.get(known) or self._declare(known, has_at=False))
        _, pack, key = latest
        self._pending.append(pack(key, step, time(), *values))
        self.rows += 1
        if not self.rows % BLOCK_ROWS:
            self._wake.set()

    def append_later(self, step: int, names: tuple[str, ...], fetch: Callable[[], Sequence[float]]) -> None:
        """Append a row whose values are still on their way from a device. Only a flush waits for them."""
        pack, key = self._packers.get(names) or self._declare(names, has_at=False)
        now = time()
        self._pending.append(lambda: pack(key, step, now, *fetch()))
        self.rows += 1

    def append_dated(self, step: int, when: float, values: Mapping[str, float]) -> None:
        """Append a row that was logged a while ago."""
        pack, key = self._packers.get(tuple(values)) or self._declare(tuple(values), has_at=False)
        self._pending.append(pack(key, step, when, *values.values()))
        self.rows += 1

    def append_at(self, step: int, name: str, value: float, at: int) -> None:
        """Append a point that belongs to training step `step` but is drawn at `at`."""
        pack, key = self._packers.get(name) or self._declare((name,), has_at=True)
        self._pending.append(pack(key, step, time(), at, value))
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

    def _declare(self, names: tuple[str, ...], *, has_at: bool) -> tuple[Callable[..., bytes], int]:
        for name in names:
            check_metric_name(name)
        with self._declaring:
            key = len(self._layouts)
            self._layouts[key] = Layout(names, has_at)
        packer = struct.Struct(f"<qqd{'q' * has_at}{len(names)}d").pack, key
        self._packers[names[0] if has_at else names] = packer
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
        rows = [item if isinstance(item, bytes) else item() for item in items]
        data = b"".join(rows)
        keys = _keys_in(rows)
        if self.watch is not None and rows:
            self.watch({key: self._layouts[key] for key in keys}, data)
        self._open_rows += rows
        self._open_bytes += len(data)
        if self._is_full() or (seal and self._open_rows):
            self._guard()
            self._sealed_bytes = _commit_blocks(self._folder, self._cut_blocks(seal), self._sealed_bytes)
            rows = self._open_rows
            keys = _keys_in(rows)
            self._declared = set()
        if rows or durable:
            new = {key: self._layouts[key] for key in keys - self._declared}
            self._declared.update(new)
            with open(self._folder / OPEN_NAME, "rb+") as file:
                self._guard()  # Once the file is open, no later change of the folder can redirect the write.
                file.seek(0, os.SEEK_END)
                file.write(encode_frame(new, rows) if rows else b"")
                file.flush()
                if durable:
                    os.fsync(file.fileno())
        self._written_rows += len(items)
        if durable or seal:
            self.durable_rows = self._written_rows

    def _is_full(self) -> bool:
        return len(self._open_rows) >= self._block_rows or self._open_bytes >= BLOCK_BYTES

    def _cut_blocks(self, with_rest: bool) -> Iterator[Block]:
        while self._is_full() or (with_rest and self._open_rows):
            rows = self._open_rows[: self._block_rows]
            if self._open_bytes >= BLOCK_BYTES:
                del rows[bisect_left(list(accumulate(map(len, rows))), BLOCK_BYTES) + 1 :]
            data = b"".join(rows)
            del self._open_rows[: len(rows)]
            self._open_bytes -= len(data)
            self._blocks += 1
            yield Rows(self._layouts, data).to_block(self._blocks - 1, sealed=True)


def _keys_in(rows: Iterable[bytes]) -> set[int]:
    return {int.from_bytes(key, "little") for key in {row[:8] for row in rows}}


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
    count = size = 0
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
