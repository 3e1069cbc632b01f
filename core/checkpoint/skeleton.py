"""Has libhdf5 lay out a checkpoint in memory, with holes where the arrays go.

libhdf5 never touches the disk: it copes badly with a full one, and h5py would hold its process-wide lock, which
users' data loaders need too, for the whole write.
"""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

import h5py
import numpy as np
import torch

from milepost.core.checkpoint.encode import KeyPath, key_text
from milepost.core.checkpoint.snapshot import Copy
from milepost.core.children import delaying_children
from milepost.core.store.checkpoints.checkpoint_file import Extent, format_of

_PAGE = 4096
_MAX_RANK = 32
_LAYOUT = ("v108", "v108")  # The most compact one that every HDF5 reader in use understands.
_ESCAPED = re.compile("[%/\x00-\x1f\ud800-\udfff]")


class SparseImage(io.RawIOBase):
    """A file in memory that stores only the pages that were written to."""

    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}

    def copy(self) -> "SparseImage":
        image = SparseImage()
        image.size = self.size
        image._pages = {number: page.copy() for number, page in self._pages.items()}
        return image

    def between(self, start: int, stop: int) -> bytes:
        """The bytes of a range; zeros where nothing was written."""
        pages = range(start // _PAGE, -(-stop // _PAGE))
        return b"".join(self._pages.get(page) or bytes(_PAGE) for page in pages)[start % _PAGE :][: stop - start]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = self.between(self._position, self._position + len(view))
        self._position += len(view)
        return len(view)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        rest = view
        while rest:
            page, start = divmod(self._position, _PAGE)
            count = min(len(rest), _PAGE - start)
            self._pages.setdefault(page, bytearray(_PAGE))[start : start + count] = rest[:count]
            self._position += count
            rest = rest[count:]
        self.size = max(self.size, self._position)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size


@dataclass(frozen=True)
class Skeleton:
    """An HDF5 file that lacks only its arrays' bytes, and their checksums in the index."""

    image: SparseImage
    index: list[Extent]
    manifest_offset: int
    index_offset: int
    format: int


class _Array(NamedTuple):
    """All that an array's place in the file depends on."""

    dtype: torch.dtype | np.dtype
    shape: tuple[int, ...]
    size: int
    paths: tuple[KeyPath, ...]  # None of them, if other files hold all of it.
    in_state: bool
    name: str  # It tells apart keys that are equal, such as 1 and True.

    @classmethod
    def of(cls, copy: Copy) -> "_Array":
        record = copy.record
        shape = tuple(record["shape"])
        paths = tuple(copy.paths)
        if "held_by" in record or "once" in record:
            shape = (copy.data.size // copy.dtype.itemsize,)
            if not copy.data.size:
                paths = ()
        return cls(copy.dtype, shape, copy.data.size, paths, copy.in_state, record["name"])


def build_skeleton(copies: Sequence[Copy], manifest: bytes, meta: Mapping[str, Any]) -> Skeleton:
    """Lay out the file for these arrays."""
    template, index = _lay_out(tuple(map(_Array.of, copies)))
    image = template.copy()
    version = format_of(copy.record for copy in copies)
    with h5py.File(image, "r+", libver=_LAYOUT) as file:
        file.attrs["format"] = version
        for name in ("step", "attempt"):
            if isinstance(meta.get(name), int | str):
                file.attrs[name] = meta[name]
        rows = np.array(index, dtype=[(field, "<u8") for field in Extent._fields])
        manifest_offset = file.create_dataset("manifest", data=np.bytes_(manifest)).id.get_offset()
        index_offset = file.create_dataset("index", data=rows).id.get_offset() or 0
    return Skeleton(image, index, manifest_offset, index_offset, version)


# A run's checkpoints share one layout, and its EMA snapshots another. Making it anew takes seconds beside a busy
# Python thread, since h5py gives up the GIL several times for each array.
@lru_cache(maxsize=2)
def _lay_out(arrays: tuple[_Array, ...]) -> tuple[SparseImage, list[Extent]]:
    image = SparseImage()
    index = []
    with h5py.File(image, "w", libver=_LAYOUT) as file:
        state = _Groups(file.create_group("state").id)
        root = _Groups(file.id)
        for array in arrays:
            if not array.paths:
                index.append(Extent(0, 0, 0))
                continue
            groups = state if array.in_state else root
            dataset = _allocate(*groups.place(array.paths[0]), array)
            for path in array.paths[1:]:
                group, link = groups.place(path)
                h5py.h5o.link(dataset, group, link)
            offset = dataset.get_offset() if array.size else 0
            index.append(Extent(offset, array.size, 0))
    return image, index


def _link_name(key: object) -> str:
    text = key[:200] if isinstance(key, str) else key_text(key)
    text = _ESCAPED.sub(lambda match: quote(match[0], safe="", errors="surrogatepass"), text)
    return {"": "%", ".": "%2E"}.get(text, text)


class _Groups:
    """Gives each key path a place of its own under /state, even where keys such as 1 and '1' are spelt alike."""

    def __init__(self, root: Any) -> None:
        self._groups: dict[KeyPath, tuple[Any, set[str]]] = {(): (root, set())}

    def place(self, path: KeyPath) -> tuple[Any, bytes]:
        if path[:-1] not in self._groups:
            self._groups[path[:-1]] = (h5py.h5g.create(*self.place(path[:-1])), set())
        group, taken = self._groups[path[:-1]]
        name = _link_name(path[-1])
        if name in taken:
            name += f"%~{len(taken)}"
        taken.add(name)
        return group, name.encode()


def _allocate(group: Any, name: bytes, array: _Array) -> Any:
    shape = array.shape
    if len(shape) > _MAX_RANK or not array.dtype.itemsize:
        shape = (array.size // max(array.dtype.itemsize, 1),)
    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    options.set_obj_track_times(False)
    return h5py.h5d.create(group, name, _hdf5_type(array.dtype), h5py.h5s.create_simple(shape), dcpl=options)


@cache
def _hdf5_type(dtype: torch.dtype | np.dtype) -> Any:
    """The HDF5 type with the same bits; where there is none, unsigned integers (torch) or opaque items (NumPy)."""
    if dtype is torch.bfloat16:
        bfloat16 = h5py.h5t.IEEE_F32LE.copy()
        bfloat16.set_fields(15, 7, 8, 0, 7)
        bfloat16.set_precision(16)
        bfloat16.set_size(2)
        return bfloat16
    if isinstance(dtype, torch.dtype):
        try:
            with delaying_children():
                dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
        except TypeError:
            dtype = np.dtype(f"<u{dtype.itemsize}")
    try:
        described = h5py.opaque_dtype(dtype) if dtype.kind in "mM" else dtype  # HDF5 has no dates or durations.
        native = h5py.h5t.py_create(described, logical=True)
        if native.get_size() == dtype.itemsize:
            return native
    except (TypeError, ValueError):
        pass
    return h5py.h5t.py_create(np.dtype(f"V{max(dtype.itemsize, 1)}"))
