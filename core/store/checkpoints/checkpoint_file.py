"""The frame of a checkpoint file: sealing it, and reading it back verified, without libhdf5 or torch.

docs/reference/formats.md describes the format.
"""

import json
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple, NotRequired, TypedDict

import msgspec
import xxhash

from milepost.core.errors import DamageError, NewerFormatError, NotFoundError, UsageError
from milepost.core.store.callback_names import migrate_names
from milepost.core.store.files import StrPath, read_at
from milepost.core.store.validation import Count, parse_record

FORMAT = 2
MAX_DEPTH = 64
MAX_MANIFEST_BYTES = 64 << 20
MAX_ARRAYS = 1 << 20
MAPPING_TAGS = ("dict", "OrderedDict", "Counter", "defaultdict")
INDEX_ROW = struct.Struct("<QQQ")
TENSORS = "tensors"  # The folder beside the checkpoints that has what `store_once` keeps for them all.
TENSOR_NAME = re.compile(r"\A[0-9a-f]{32}\Z")
TensorName = Annotated[str, msgspec.Meta(pattern=TENSOR_NAME.pattern)]  # No such name leads to another folder.

_MAGIC = b"MILEPOST"
# Magic, format, file size, manifest offset and size, index offset and rows, frame checksum. Every format keeps the
# trailer's size, first two fields and closing checksum, which is how a newer file is told from a damaged one.
_TRAILER = struct.Struct("<8sQQQQQQQ")
_TRAILER_BYTES = _TRAILER.size + 8
_CHUNK = 1 << 20  # Small enough to be hashed while it is still in the processor's cache.


class Extent(NamedTuple):
    """A row of the index: where one array's bytes are."""

    offset: int
    size: int
    checksum: int


class _Meta(TypedDict, total=False):
    """The numbers in `meta` that readers count with, where a file has them."""

    rank: Count
    world_size: Count
    journal_rows: Count
    save_number: Count


class _Shard(TypedDict):
    shape: list[Count]
    offset: list[Count]


class _Borrowed(TypedDict):
    """What an array's record may say about other files."""

    shape: list[Count]
    held_by: NotRequired[list[tuple[Count, Count]]]
    same_as: NotRequired[Count]  # Format 1's way to say that the first rank holds it all.
    shard: NotRequired[_Shard]
    once: NotRequired[tuple[TensorName, Count]]  # The file in `TENSORS` that has its bytes, and their number.


def checksum(pieces: Iterable[bytes | memoryview]) -> int:
    """The xxh3 of the pieces, joined."""
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    return hasher.intdigest()


def checksum_in(tensor_name: str) -> int:
    """The name is the bytes' 128-bit xxh3. Of more than 240 bytes, its lower half is the 64-bit one."""
    return int(tensor_name[16:], 16)


def gaps(index: Iterable[Extent], end: int) -> list[tuple[int, int]]:
    """The (start, stop) ranges before, between and after the arrays that have bytes. Together they are the frame."""
    edges = [0]
    for extent in sorted(index):
        if extent.size:
            edges += [extent.offset, extent.offset + extent.size]
    edges.append(end)
    return list(zip(edges[::2], edges[1::2], strict=True))


def format_of(records: Iterable[Mapping[str, Any]]) -> int:
    """The lowest format that can describe these arrays, so that older readers refuse no more than they must."""
    if any("held_by" in record or "once" in record for record in records):
        return 2
    return 1


def trailer(version: int, end: int, manifest: tuple[int, int], index: tuple[int, int], frame_checksum: int) -> bytes:
    """What follows `end` bytes of HDF5, given the manifest's (offset, size) and the index's (offset, rows)."""
    fields = _TRAILER.pack(_MAGIC, version, end + _TRAILER_BYTES, *manifest, *index, frame_checksum)
    return fields + checksum([fields]).to_bytes(8, "little")


class CheckpointFile:
    """An open checkpoint whose frame has been verified. Each array is verified as it is read."""

    def __init__(self, path: StrPath, descriptor: int, closing: ExitStack) -> None:
        self.path = os.fspath(path)
        self._closing = closing
        self._descriptor = descriptor
        self.index, text = self._read_frame()
        manifest = json.loads(text)
        self.meta: dict[str, Any] = {**manifest["meta"]}
        self.trees: dict[str, Any] = {**manifest["trees"]}
        self.arrays: list[dict[str, Any]] = manifest["arrays"]
        if len(self.arrays) != len(self.index):
            raise self.damage("its manifest and its index list different arrays")
        self._check_manifest()
        self.tensor_files: set[str] = set()  # The names of those that it refers to.
        for number, record in enumerate(self.arrays):
            if "once" in record:
                name, size = record["once"]
                self.index[number] = Extent(0, size, checksum_in(name))
                self.tensor_files.add(name)
        if self._stands_alone():
            self.meta = {key: value for key, value in self.meta.items() if key not in ("rank", "world_size")}
        self._peers: dict[int, CheckpointFile] = {self.meta.get("rank", 0): self}
        if "config" in self.meta:  # Only now, since the check has bounded its depth.
            self.meta["config"] = migrate_names(self.meta["config"])

    def _check_manifest(self) -> None:
        where = f"checkpoint {self.path}"
        meta = parse_record(self.meta, _Meta, where)
        rank = meta.get("rank", 0)
        size = meta.get("world_size", 1)
        if rank >= size:
            raise self.damage(f"it says that it is from rank {rank} of {size}")
        for record in self.arrays:
            if "held_by" in record or "same_as" in record or "shard" in record or "once" in record:
                parse_record(record, _Borrowed, where)
                if not _holders_fit(record, rank, size) or ("shard" in record and not _lies_within(record)):
                    raise self.damage(f"the record of {record['name']} does not fit its rank or its whole")

    def _stands_alone(self) -> bool:
        """Format 1 gave an export, which is one file, the number of ranks of the checkpoint that it came from."""
        is_whole = not any("held_by" in record or "shard" in record for record in self.arrays)
        return is_whole and not self.meta.get("rank") and Path(self.path).name != rank_file("", 0).name

    def damage(self, what: str) -> DamageError:
        """The error to raise about this file."""
        return DamageError(f"checkpoint {self.path} is damaged: {what}")

    def size_of(self, number: int) -> int:
        """Callers allocate so much, so it is never more than the files have."""
        pieces = self.pieces_of(number)
        for holder, its in pieces:
            if "once" in holder.arrays[its]:
                holder._open_tensor_file(its).close()
        return sum(holder.index[its].size for holder, its in pieces)

    def read_array(self, number: int, into: memoryview | None = None) -> None:
        """Verify an array's bytes, and leave them in `into` if that is given."""
        for holder, its in self.pieces_of(number):
            holder.read_piece(its, into)
            if into is not None:
                into = into[holder.index[its].size :]

    def read_piece(self, number: int, into: memoryview | None = None) -> None:
        """As `read_array`, for as much of the array as this file holds."""
        offset, size, expected = self.index[number]
        record = self.arrays[number]
        if "once" in record:
            with self._open_tensor_file(number) as file:
                if checksum(self._chunks(0, size, into, file.fileno())) != expected:
                    raise self.damage(f"the bytes of {record['name']} in {file.name} do not match their checksum")
        elif checksum(self._chunks(offset, offset + size, into)) != expected:
            raise self.damage(f"the bytes of {record['name']} do not match their checksum")

    def _open_tensor_file(self, number: int) -> BinaryIO:
        record = self.arrays[number]
        name, size = record["once"]
        path = self.tensor_folder / name
        with suppress(FileNotFoundError, NotADirectoryError):
            found = path.stat().st_size
            if found != size:
                raise self.damage(f"{path} has {found} bytes, but {size} of {record['name']} were written")
            return open(path, "rb", buffering=0)
        try:
            is_replaced = not os.path.samestat(os.stat(self.path), os.fstat(self._descriptor))
        except OSError:
            raise NotFoundError(f"checkpoint {self.path} was removed while it was read") from None
        if is_replaced:
            raise NotFoundError(f"checkpoint {self.path} was saved again while it was read. Read it once more")
        raise DamageError(
            f"checkpoint {self.path} lacks {record['name']}: {path} is missing. With store_once, a checkpoint "
            f"needs the folder {TENSORS!r} beside it. For one file that stands alone: milepost export RUN x.h5"
        )

    @cached_property
    def tensor_folder(self) -> Path:
        folder = Path(self.path).resolve().parent  # The checkpoint may have been reached through a link.
        if "world_size" in self.meta:  # The ranks' files lie in a folder of their own.
            folder = folder.parent
        return folder / TENSORS

    def peer(self, rank: int) -> "CheckpointFile":
        """The file that a rank wrote for the same checkpoint."""
        if rank not in self._peers:
            peer = _open_rank(os.path.dirname(self.path), rank, self._closing)
            if {**peer.meta, "rank": None} != {**self.meta, "rank": None}:
                raise peer.damage(f"it belongs to another checkpoint than {self.path}")
            peer._peers = self._peers  # Or each file would open all the others again.
            self._peers[rank] = peer
        return self._peers[rank]

    def all_ranks(self) -> Iterator["CheckpointFile"]:
        return map(self.peer, range(self.meta.get("world_size", 1)))

    def parts_of(self, number: int) -> list[tuple["CheckpointFile", int]]:
        """Each rank's file, and the number there of its part of a sharded array."""
        return [(peer, peer._numbers[self.arrays[number]["name"]]) for peer in self.all_ranks()]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {record["name"]: number for number, record in enumerate(self.arrays)}

    def pieces_of(self, number: int) -> list[tuple["CheckpointFile", int]]:
        """The files that hold an array's bytes, in order, each with the array's number there."""
        record = self.arrays[number]
        holders = _holders(record)
        if holders is None:
            return [(self, number)]
        pieces = []
        for rank, its in holders:
            holder = self.peer(rank)
            if its >= len(holder.arrays) or holder.arrays[its]["name"] != record["name"]:
                raise self.damage(f"{holder.path} does not hold {record['name']} for it")
            if (_holders(holder.arrays[its]) or [[rank, its]]) != holders:
                raise self.damage(f"it disagrees with {holder.path} on which ranks hold {record['name']}")
            pieces.append((holder, its))
        return pieces

    def _chunks(
        self, start: int, stop: int, into: memoryview | None = None, descriptor: int | None = None
    ) -> Iterator[memoryview]:
        """Of this file, unless another's `descriptor` is given. Without `into`, each overwrites the one before."""
        if descriptor is None:
            descriptor = self._descriptor
        scratch = into
        if scratch is None:
            scratch = memoryview(bytearray(min(_CHUNK, stop - start)))
        position = start
        while position < stop:
            skip = 0 if into is None else position - start
            chunk = scratch[skip : skip + min(_CHUNK, stop - position)]
            count = read_at(descriptor, chunk, position)
            if not count:
                raise self.damage("it was cut short")
            position += count
            yield chunk[:count]

    def _read(self, offset: int, size: int) -> bytes:
        return b"".join([bytes(chunk) for chunk in self._chunks(offset, offset + size)])

    def _read_frame(self) -> tuple[list[Extent], bytes]:
        size = os.fstat(self._descriptor).st_size
        end = size - _TRAILER_BYTES
        tail = self._read(end, _TRAILER_BYTES) if end > 0 else b""
        if not tail.startswith(_MAGIC):
            raise DamageError(f"{self.path} is damaged, cut short, or not a Milepost checkpoint: it has no trailer")
        if checksum([tail[:-8]]) != int.from_bytes(tail[-8:], "little"):
            raise self.damage("its trailer does not match its checksum")
        _, version, written, manifest_at, manifest_size, index_at, rows, expected = _TRAILER.unpack(tail[:-8])
        if version > FORMAT:
            raise NewerFormatError(f"checkpoint {self.path}", version, FORMAT)
        if written != size:
            raise self.damage(f"it has {size} bytes, but {written} were written")
        if manifest_size > MAX_MANIFEST_BYTES or rows > MAX_ARRAYS:
            raise self.damage("its manifest or index is larger than the format allows")
        if max(manifest_at + manifest_size, index_at + rows * INDEX_ROW.size) > end:
            raise self.damage("its trailer places the manifest or the index outside the file")
        index = [Extent(*row) for row in INDEX_ROW.iter_unpack(self._read(index_at, rows * INDEX_ROW.size))]
        frame = gaps(index, end)
        if any(not start <= stop <= end for start, stop in frame):
            raise self.damage("its index places arrays outside the file or on top of each other")
        if checksum(chunk for gap in frame for chunk in self._chunks(*gap)) != expected:
            raise self.damage("its HDF5 structure, manifest or index does not match the checksum")
        return index, self._read(manifest_at, manifest_size)


def _holders(record: dict[str, Any]) -> list[list[int]] | None:
    """The [rank, number] of each piece of an array, unless its own file holds it all."""
    if "same_as" in record:
        return [[0, record["same_as"]]]
    return record.get("held_by")


def _holders_fit(record: dict[str, Any], own_rank: int, world_size: int) -> bool:
    holders = _holders(record)
    if holders is None:
        return True
    ranks = [rank for rank, _ in holders]
    return ranks not in ([], [own_rank]) and ranks == sorted(set(ranks)) and ranks[-1] < world_size


def _lies_within(record: dict[str, Any]) -> bool:
    """A rank that has nothing of a tensor may place its empty part anywhere."""
    sides = zip(record["shard"]["offset"], record["shape"], record["shard"]["shape"], strict=True)
    return all(start + size <= whole or not size for start, size, whole in sides)


def rank_file(folder: StrPath, rank: int) -> Path:
    return Path(folder, f"rank-{rank:05d}.h5")


def is_checkpoint_path(path: StrPath) -> bool:
    """Whether this names one checkpoint, as a file does or a folder of ranks' files, and not a run."""
    if os.path.isdir(path):
        return any(Path(path).glob("rank-*.h5"))
    return os.path.isfile(path)


def _open(path: StrPath, closing: ExitStack) -> CheckpointFile:
    return CheckpointFile(path, closing.enter_context(open(path, "rb", buffering=0)).fileno(), closing)


def _open_rank(folder: StrPath, rank: int, closing: ExitStack) -> CheckpointFile:
    path = rank_file(folder, rank)
    if not path.is_file():
        raise DamageError(f"checkpoint {os.fspath(folder)} is damaged: {path.name} is missing")
    file = _open(path, closing)
    if file.meta.get("rank") != rank:
        raise file.damage(f"it holds the state of rank {file.meta.get('rank')}")
    return file


@contextmanager
def open_checkpoint(path: StrPath) -> Iterator[CheckpointFile]:
    """Open a checkpoint; of a sharded one, the first rank's file. The block runs under `trusting_manifest`."""
    with ExitStack() as closing:
        file = open_until(closing, path)
        with trusting_manifest(path):
            yield file


def open_until(closing: ExitStack, path: StrPath) -> CheckpointFile:
    """As `open_checkpoint`, for a file that stays open while other work is done."""
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"there is no checkpoint at {os.fspath(path)}") from None
    sharded = stat.S_ISDIR(mode) and (os.fspath(path).endswith(".h5") or is_checkpoint_path(path))
    if not (sharded or stat.S_ISREG(mode)):
        raise UsageError(f"{os.fspath(path)} is not a checkpoint file")
    with trusting_manifest(path):
        if sharded:
            return _open_rank(path, 0, closing)
        return _open(path, closing)


@contextmanager
def trusting_manifest(path: StrPath) -> Iterator[None]:
    """Inside the block, tripping over a manifest that makes no sense is reported as damage."""
    try:
        yield
    except UsageError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, struct.error) as error:
        raise DamageError(f"checkpoint {os.fspath(path)} has a malformed manifest: {error!r:.200}") from error


def read_meta(path: StrPath) -> dict[str, Any]:
    """The `meta` that the checkpoint was written with. This verifies the frame, but reads no array."""
    with open_checkpoint(path) as file:
        return file.meta


def verify_checkpoint(path: StrPath, intact: set[str] | None = None) -> None:
    """Check every byte, in constant memory. Raises DamageError, which names the file and the array.

    The tensor files named in `intact` are not read again, and those that are read are added to it.
    """
    if intact is None:
        intact = set()
    with open_checkpoint(path) as file:
        for one in file.all_ranks():
            for number, record in enumerate(one.arrays):
                one.pieces_of(number)  # Only that they are there: each is read once, in its own file.
                if "once" not in record:
                    one.read_piece(number)
                elif record["once"][0] not in intact:
                    one.read_piece(number)
                    intact.add(record["once"][0])
