"""Images that are the rows of one array on disk."""

import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from milepost.core.data.handles import Handle
from milepost.core.data.images import ImageStore, class_numbers, spread
from milepost.core.data.pixels import MAX_PIXELS, Shape
from milepost.core.errors import MilepostError, UsageError

_CHUNK = 1 << 22
_HASHED_BYTES = 1 << 26
_RANGE_SAMPLE = 256
_FLOAT_RANGES = ((0, 1), (-1, 1), (0, 255))
_SLACK = 0.05  # Of a range. Resampling overshoots a little.


class ArrayStore(ImageStore):
    """An array of N×H×W, N×H×W×C or N×C×H×W."""

    def __init__(self, path: Path, array: Handle[Any], labels: Any) -> None:
        self.path = path
        self._array = array
        shape = array.get().shape
        dtype = array.get().dtype
        self._channels_first = len(shape) == 4 and shape[1] <= 4 and shape[3] not in (1, 3) and shape[1] <= shape[3]
        too_many_channels = len(shape) == 4 and min(shape[1], shape[3]) > 4
        if len(shape) not in (3, 4) or too_many_channels or 0 in shape:
            raise UsageError(
                f"{path} has an array of the shape {shape}. Images are N×H×W, or N×H×W×C or N×C×H×W with C up to 4"
            )
        if dtype.kind not in "buif":
            raise UsageError(f"{path} has images of the type {dtype}, which are not plain numbers")
        if math.prod(shape[1:]) > MAX_PIXELS:
            raise UsageError(f"{path} has images of the shape {shape[1:]}, with more than {MAX_PIXELS:,} values each")
        self._length = shape[0]
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.labels = None
        if labels is not None:
            self.labels = class_numbers(labels, shape[0], f"the array of labels of {path}")
        self._range = None if dtype == np.uint8 else self._value_range(dtype)

    def __len__(self) -> int:
        return int(self._length)

    def pixels(self, index: int) -> NDArray[Any]:
        row = self._row(index)
        if self._range is None:
            return row
        low, high = self._range
        unit = (row.astype(np.float32) - low) / (high - low)
        if not (np.abs(unit - 0.5) <= 0.5 + _SLACK).all():
            raise UsageError(
                f"image {index} of {self.path} has values from {row.min()} to {row.max()}, "
                f"but the others lie in {low}…{high}. Store the images as uint8"
            )
        return unit

    def shape_of(self, index: int) -> Shape:
        shape = self._array.get().shape[1:]
        if self._channels_first:
            return shape
        return math.prod(shape[2:]), shape[0], shape[1]

    def hash_into(self, digest: xxhash.xxh3_64) -> None:
        digest.update(repr((len(self), self.shape_of(0))).encode())
        for index in spread(len(self), max(1, _HASHED_BYTES // max(self._row_bytes, 1024))):
            digest.update(self._row(index).tobytes())

    def _row(self, index: int) -> NDArray[Any]:
        with reading(f"image {index} of {self.path}"):
            row = np.asarray(self._array.get()[index])
        if self._channels_first:
            return row.transpose(1, 2, 0)
        return np.atleast_3d(row)

    def _value_range(self, dtype: np.dtype[Any]) -> tuple[int, int]:
        """The values of black and of white."""
        if dtype.kind == "u" and dtype.itemsize == 2:
            return 0, 65535
        rows = (self._row(index).astype(np.float64) for index in spread(len(self), _RANGE_SAMPLE))
        ends = np.array([(row.min(), row.max()) for row in rows])
        ends = ends[np.isfinite(ends)]  # Such an image is named when it is read.
        least = ends.min(initial=0)
        most = ends.max(initial=0)
        for low, high in _FLOAT_RANGES:
            if low - _SLACK * (high - low) <= least and most <= high + _SLACK * (high - low):
                return low, high
        raise UsageError(f"{self.path} has values from {least:g} to {most:g}. Pixels must lie in 0…1, −1…1 or 0…255")


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Name `what` in the errors that a damaged file causes."""
    try:
        yield
    except MilepostError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"cannot read {what}: {error}") from error


def mapped(
    file: Path | IO[bytes], offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], order: Literal["C", "F"] = "C"
) -> NDArray[Any]:
    """An array whose bytes stay on disk until they are used."""
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.memmap(file, dtype, "r", offset, shape, order).view(np.ndarray)


def unpacked(
    stream: IO[bytes] | BufferedIOBase, dtype: np.dtype[Any], shape: tuple[int, ...], order: Literal["C", "F"] = "C"
) -> NDArray[Any]:
    """The array in a compressed stream, by way of a temporary file that has no name and so outlives no process."""
    left = math.prod(shape) * dtype.itemsize
    folder = tempfile.gettempdir()
    if left > shutil.disk_usage(folder).free // 2:
        raise ValueError(
            f"it unpacks to {left:,} bytes, over half the free space in {folder}. Store it uncompressed, or set TMPDIR"
        )
    with tempfile.TemporaryFile() as file:
        while left:
            chunk = stream.read(min(left, _CHUNK))
            if not chunk:
                raise EOFError(f"it ends {left:,} bytes early")
            left -= file.write(chunk)
        if stream.read(1):  # Reaching the end also checks the stream's CRC.
            raise ValueError("it is longer than its header says")
        file.flush()
        return mapped(file, 0, dtype, shape, order)
