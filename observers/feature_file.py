"""The features of many images in a file, with their moments, and the cache that keeps those of real images."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from milepost.core.notices import logger
from milepost.core.store.files import replacing

_FORMAT = 1
_ROW = np.dtype("<f4")
_MOMENT = np.dtype("<f8")
_ROWS_AT_ONCE = 1024
_BYTES_AT_ONCE = 2**22
_DIGEST_BYTES = 16

Check = Callable[[], None]  # Called every now and then. It raises if the work is to end.


def cache_path(key: str) -> Path:
    """The format is part of the name, so several versions of Milepost can share the folder."""
    return _cache_folder() / f"{key}.v{_FORMAT}.features"


class FeatureFile:
    """`count` rows of `width` features, and after them their mean and covariance. Few rows are ever in memory."""

    def __init__(self, file: IO[bytes], count: int, width: int) -> None:
        self.count = count
        self.width = width
        self._file = file
        self._row_bytes = width * _ROW.itemsize
        self._moments_at = count * self._row_bytes
        self._end = self._moments_at + (width + 1) * width * _MOMENT.itemsize
        weakref.finalize(self, file.close)

    @classmethod
    def temporary(cls, count: int, width: int) -> Self:
        """One without a name, of which a kill leaves nothing. It prefers the cache's disk, since /tmp may be memory."""
        try:
            _cache_folder().mkdir(parents=True, exist_ok=True)
            return cls(tempfile.TemporaryFile(dir=_cache_folder()), count, width)
        except OSError:
            return cls(tempfile.TemporaryFile(), count, width)

    @classmethod
    def cached(cls, key: str, count: int, width: int, check: Check) -> Self | None:
        """None unless the cache has it whole. It stays open, so others may replace or remove it meanwhile."""
        path = cache_path(key)
        try:
            found = cls(path.open("rb"), count, width)
            digest = xxhash.xxh3_128(key.encode())
            for piece in found._pieces(check):
                digest.update(piece)
            if found._file.read(_DIGEST_BYTES + 1) == digest.digest():
                return found
        except OSError:
            return None
        logger.warning(f"{path} is damaged, and is computed again")
        return None

    def keep(self, key: str, check: Check) -> None:
        """Copy it into the cache. Runs that do so at once each write a whole file, and the last one stays."""
        digest = xxhash.xxh3_128(key.encode())
        try:
            with replacing(cache_path(key)) as temporary, temporary.open("wb") as copy:
                for piece in self._pieces(check):
                    digest.update(piece)
                    copy.write(piece)
                copy.write(digest.digest())
        except OSError as error:
            logger.warning(f"{error}. The next launch computes these features again; TORCH_HOME names another place")

    def write(self, start: int, rows: NDArray[Any]) -> None:
        self._file.seek(start * self._row_bytes)
        self._file.write(rows.astype(_ROW).tobytes())

    def rows(self, indices: Iterable[int]) -> NDArray[np.float64]:
        return np.concatenate([self._read(index, 1) for index in indices])

    def write_moments(self, check: Check) -> None:
        """Once all rows are there. In two passes, since a sum of raw squares would lose digits to the mean."""
        mean = sum(block.sum(axis=0) for block in self._blocks(check)) / self.count
        scatter = np.zeros((self.width, self.width))
        for block in self._blocks(check):
            block -= mean
            scatter += block.T @ block
        self._file.seek(self._moments_at)
        self._file.write(np.vstack([mean, scatter / (self.count - 1)]).astype(_MOMENT).tobytes())

    def moments(self) -> dict[str, NDArray[np.float64]]:
        """Under torch-fidelity's names."""
        self._file.seek(self._moments_at)
        both = np.frombuffer(self._file.read(self._end - self._moments_at), _MOMENT).reshape(-1, self.width)
        return {"mu": both[0], "sigma": both[1:]}

    def _read(self, start: int, count: int) -> NDArray[np.float64]:
        self._file.seek(int(start) * self._row_bytes)
        return np.frombuffer(self._file.read(count * self._row_bytes), _ROW).reshape(count, -1).astype(np.float64)

    def _blocks(self, check: Check) -> Iterator[NDArray[np.float64]]:
        for start in range(0, self.count, _ROWS_AT_ONCE):
            check()
            yield self._read(start, min(_ROWS_AT_ONCE, self.count - start))

    def _pieces(self, check: Check) -> Iterator[bytes]:
        self._file.seek(0)
        for start in range(0, self._end, _BYTES_AT_ONCE):
            check()
            yield self._file.read(min(_BYTES_AT_ONCE, self._end - start))


def _cache_folder() -> Path:
    return Path(torch.hub.get_dir(), "milepost-fid")
