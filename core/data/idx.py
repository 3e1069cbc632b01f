"""IDX files, the format of MNIST and its relatives."""

import gzip
import math
import re
import struct
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milepost.core.data.arrays import ArrayStore, mapped, reading, unpacked
from milepost.core.data.handles import Handle
from milepost.core.errors import UsageError

_IMAGES = re.compile(r"(?!\.)(.*)images[-.]idx[34]-\w+(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP = b"\x1f\x8b"


def is_idx(start: bytes) -> bool:
    """Whether a file that starts so is IDX, or is compressed and so may be."""
    return start.startswith(_GZIP) or (len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _TYPES)


def idx_in(folder: Path) -> Path | None:
    """The folder's IDX file of images; of several, the one for training."""
    files = sorted((file for file in folder.glob("*[iI][dD][xX]*") if file.is_file()), reverse=True)
    splits = {}
    for file in files:
        match = _IMAGES.fullmatch(file.name)
        if match:
            splits[match[1].lower()] = file
    found = [file for split, file in splits.items() if "train" in split] or list(splits.values())
    if len(found) > 1:
        raise UsageError(f"{folder} holds several sets of images. Name one: {', '.join(file.name for file in found)}")
    return found[0] if found else None


def open_idx(path: Path) -> ArrayStore:
    """The images in `path`, with the labels of the `…labels-idx1…` file beside it if there is one."""
    labels = None
    match = _IMAGES.fullmatch(path.name)
    if match:
        pattern = re.compile(rf"{re.escape(match[1])}labels[-.]idx1-\w+(\.gz)?", re.IGNORECASE)
        beside = [file for file in sorted(path.parent.iterdir()) if pattern.fullmatch(file.name) and file.is_file()]
        if beside:
            labels = _array(beside[0])
    return ArrayStore(path, Handle(partial(_array, path), inherit=True), labels)


def _header(stream: BufferedIOBase) -> tuple[np.dtype[Any], tuple[int, ...]]:
    magic = stream.read(4)
    if is_idx(magic) and not magic.startswith(_GZIP):
        dimensions = magic[3]
        sizes = stream.read(4 * dimensions)
        if len(sizes) == 4 * dimensions:
            return np.dtype(_TYPES[magic[2]]), struct.unpack(f">{dimensions}I", sizes)
    raise ValueError("it has no IDX header. If it is an archive, unpack it")


def _array(path: Path) -> NDArray[Any]:
    with reading(path), path.open("rb") as file:
        compressed = file.peek(2).startswith(_GZIP)
        stream = gzip.GzipFile(fileobj=file) if compressed else file
        dtype, shape = _header(stream)
        if compressed:
            return unpacked(stream, dtype, shape)
        missing = file.tell() + math.prod(shape) * dtype.itemsize - path.stat().st_size
        if missing > 0:
            raise EOFError(f"it ends {missing:,} bytes early")
        return mapped(path, file.tell(), dtype, shape)
