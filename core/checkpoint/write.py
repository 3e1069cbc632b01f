"""Writes a snapshot as a checkpoint file."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from milepost.core.checkpoint.encode import manifest_bytes
from milepost.core.checkpoint.skeleton import Skeleton, build_skeleton
from milepost.core.checkpoint.snapshot import Snapshot
from milepost.core.store.checkpoints.checkpoint_file import INDEX_ROW, checksum, gaps, trailer
from milepost.core.store.files import StrPath, replacing

_MAX_PIECES = 1024  # IOV_MAX on Linux and macOS.
_MAX_WRITE = 64 << 20


def _checksums(snapshot: Snapshot) -> list[int]:
    return [copy.checksum or checksum([copy.data.data]) for copy in snapshot.copies]


def write_checkpoint(path: StrPath, snapshot: Snapshot, meta: Mapping[str, Any]) -> None:
    """Write atomically and durably, from any thread. `meta` is plain JSON; a WriteError keeps its cause's errno."""
    manifest = manifest_bytes(snapshot.tree, [copy.record for copy in snapshot.copies], meta)
    snapshot.wait()
    with ThreadPoolExecutor(1, "milepost-hash") as beside:
        get_checksums: Callable[[], list[int]] = partial(_checksums, snapshot)
        with suppress(RuntimeError):  # Python starts no thread for a save from an atexit handler.
            get_checksums = beside.submit(get_checksums).result
        skeleton = build_skeleton(snapshot.copies, manifest, meta)
        with replacing(path) as temporary, open(temporary, "xb", buffering=0) as file:
            _write_all(file.fileno(), _pieces(skeleton, snapshot))
            _seal(file.fileno(), skeleton, len(manifest), get_checksums())


def _frame(skeleton: Skeleton) -> list[bytes]:
    return [skeleton.image.between(*gap) for gap in gaps(skeleton.index, skeleton.image.size)]


def _pieces(skeleton: Skeleton, snapshot: Snapshot) -> list[bytes | memoryview]:
    frame = _frame(skeleton)
    in_file_order = sorted((extent.offset, number) for number, extent in enumerate(skeleton.index) if extent.size)
    pieces: list[bytes | memoryview] = [frame[0]]
    for (_, number), gap in zip(in_file_order, frame[1:], strict=True):
        pieces += [snapshot.copies[number].data.data, gap]
    return pieces


def _seal(descriptor: int, skeleton: Skeleton, manifest_size: int, checksums: Sequence[int]) -> None:
    """Put the checksums into the index that was written without them, and add the trailer."""
    image = skeleton.image
    index = skeleton.index
    rows = b"".join(INDEX_ROW.pack(one.offset, one.size, its) for one, its in zip(index, checksums, strict=True))
    image.seek(skeleton.index_offset)
    image.write(rows)
    manifest_place = (skeleton.manifest_offset, manifest_size)
    index_place = (skeleton.index_offset, len(index))
    ending = trailer(skeleton.format, image.size, manifest_place, index_place, checksum(_frame(skeleton)))
    for offset, piece in ((skeleton.index_offset, rows), (image.size, ending)):
        os.lseek(descriptor, offset, os.SEEK_SET)
        _write_all(descriptor, [piece])


def _write_all(descriptor: int, pieces: Iterable[bytes | memoryview]) -> None:
    """Write in few calls, since each one has to win the GIL back from the training thread."""
    pending = deque(memoryview(piece) for piece in pieces if len(piece))
    while pending:
        batch = []
        room = _MAX_WRITE
        for piece in islice(pending, _MAX_PIECES):
            batch.append(piece[:room])
            room -= len(batch[-1])
        if hasattr(os, "writev"):
            written = os.writev(descriptor, batch)
        else:
            written = os.write(descriptor, batch[0])
        _start_writeback(descriptor, written)
        while pending and written >= len(pending[0]):
            written -= len(pending.popleft())
        if written:
            pending[0] = pending[0][written:]


def _start_writeback(descriptor: int, size: int) -> None:
    """Have the disk work on the last `size` bytes while the next are written. Linux takes this advice that way."""
    if size == _MAX_WRITE and hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # It is only advice, and the fsync reports any failure to write.
            os.posix_fadvise(descriptor, os.lseek(descriptor, 0, os.SEEK_CUR) - size, size, os.POSIX_FADV_DONTNEED)
