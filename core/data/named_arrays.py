"""HDF5 and NumPy files, in which the images and their labels are found by name and shape."""

import math
import re
import struct
import zipfile
from collections.abc import Mapping
from functools import partial
from itertools import filterfalse
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import h5py
import numpy as np
from numpy.typing import NDArray

from milepost.core.data.arrays import ArrayStore, mapped, reading, unpacked
from milepost.core.data.file_trees import is_hidden
from milepost.core.data.handles import Handle
from milepost.core.errors import UsageError

_IMAGES = re.compile(r"(^|[/_])(images?|imgs?|x|data|arr_0)($|[/_])", re.IGNORECASE)
_LABELS = re.compile(r"(^|[/_])(labels?|targets?|y|arr_1)($|[/_](?!names))", re.IGNORECASE)
_OTHER_SPLITS = re.compile(r"(^|[/_])(test|val|valid|validation)($|[/_])", re.IGNORECASE)
_MAX_BYTES = 1 << 31  # Of what is read in one piece: all labels, or a chunk of HDF5.
_ZIP_HEADER = struct.Struct("<26xHH")  # Ends in the lengths of the two fields between it and the data.


def open_hdf5(path: Path) -> ArrayStore:
    arrays: dict[str, h5py.Dataset] = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            arrays[name] = item

    values = None
    with reading(path), h5py.File(path, "r", locking=False) as file:
        file.visititems(note)
        images, labels = _choose(path, {name: array.shape or () for name, array in arrays.items()})
        _limit(f"a chunk of {images!r}", math.prod(arrays[images].chunks or ()) * arrays[images].dtype.itemsize)
        if labels is not None:
            _limit(repr(labels), arrays[labels].nbytes)
            values = arrays[labels][()]
    return ArrayStore(path, Handle(partial(_hdf5_array, path, images)), values)


def open_npz(path: Path) -> ArrayStore:
    shapes = {}
    with reading(path), zipfile.ZipFile(path) as archive:
        for name in filterfalse(is_hidden, archive.namelist()):
            with archive.open(name) as stream:
                shapes[name.removesuffix(".npy")] = _npy_header(stream)[1]
        images, labels = _choose(path, shapes)
        if labels is not None:
            _limit(repr(labels), archive.getinfo(f"{labels}.npy").file_size)
    values = None if labels is None else _npz_array(path, labels)
    return ArrayStore(path, Handle(partial(_npz_array, path, images), inherit=True), values)


def _choose(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, str | None]:
    """The names of the images and of their labels. Of several splits, those for training."""
    found = [name for name, shape in shapes.items() if len(shape) >= 3]
    found = [name for name in found if not _OTHER_SPLITS.search(name)] or found
    found = [name for name in found if _IMAGES.search(name)] or found
    if len(found) != 1:
        listed = ", ".join(f"{name} {shape}" for name, shape in list(shapes.items())[:8]) or "nothing"
        raise UsageError(f"{path} needs one array `images` of 3 or 4 dimensions, but holds {listed}")
    images = found[0]
    labels = [name for name, shape in shapes.items() if len(shape) in (1, 2) and _LABELS.search(name)]
    labels = [name for name in labels if _OTHER_SPLITS.search(images) or not _OTHER_SPLITS.search(name)]
    labels = [name for name in labels if shapes[name][0] == shapes[images][0]] or labels
    if "labels" in labels:
        return images, "labels"
    if len(labels) > 1:
        raise UsageError(f"{path} has several arrays of labels: {', '.join(labels)}. Call the one to use `labels`")
    return images, next(iter(labels), None)


def _limit(what: str, size: int) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"{what} has {size:,} bytes, and the limit is {_MAX_BYTES:,}")


def _hdf5_array(path: Path, name: str) -> h5py.Dataset:
    with reading(path):
        return h5py.File(path, "r", locking=False)[name]  # Many network file systems have no locks.


def _npy_header(stream: IO[bytes]) -> tuple[np.dtype[Any], tuple[int, ...], Literal["C", "F"]]:
    npy = np.lib.format
    read = npy.read_array_header_2_0
    if npy.read_magic(stream) == (1, 0):
        read = npy.read_array_header_1_0
    try:
        shape, fortran, dtype = read(stream)
    except (SyntaxError, TokenError, TypeError) as error:  # NumPy parses it as Python.
        raise ValueError(f"the header of an array is damaged: {error}") from None
    if fortran:
        return dtype, shape, "F"
    return dtype, shape, "C"


def _npz_array(path: Path, name: str) -> NDArray[Any]:
    with reading(f"{name!r} in {path}"), zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as stream:
        member = archive.getinfo(f"{name}.npy")
        dtype, shape, order = _npy_header(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which could run code. Save an array of numbers")
        if stream.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"its size does not fit its shape {shape}")
        if member.compress_type != zipfile.ZIP_STORED:
            return unpacked(stream, dtype, shape, order)
        with path.open("rb") as file:
            file.seek(member.header_offset)
            start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
        return mapped(path, start + stream.tell(), dtype, shape, order)
