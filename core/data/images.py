"""A user's images as a data set of one shape, whatever they are stored in."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from milepost.core.data.pixels import Shape, fit
from milepost.core.errors import UsageError, listed
from milepost.core.networks.denoiser import NO_LABEL

_SHAPE_SAMPLE = 256
_LARGEST_KEPT = 256  # At their own size, photos would exhaust the memory in the first step.
_REDUCED = 64
_MAX_CLASSES = 100_000
_DARK = -0.8  # A tenth of the range. 12-bit values stored as 16-bit reach a sixteenth.


class ImageStore(ABC):
    """Images that are read one at a time, in any process. `labels` has a class for each, or is None."""

    path: Path
    labels: NDArray[np.int64] | None
    unread: Sequence[str] = ()  # Files among them that are images too, but in a format that is not read.
    left_out: Sequence[str] = ()  # Images that could be read, but that the run began without.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def pixels(self, index: int) -> NDArray[Any]:
        """Height × width × channels, as uint8 or as float32 in 0…1."""

    @abstractmethod
    def shape_of(self, index: int) -> Shape:
        """Channels, height and width, without decoding the image."""

    @abstractmethod
    def hash_into(self, digest: xxhash.xxh3_64) -> None:
        """Add what tells these images from others, and nothing that a copy would change."""

    def files(self) -> Iterable[Path]:
        """Those that hold the pixels."""
        return [self.path]

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64()
        if self.labels is not None:
            digest.update(self.labels.astype("<i8").tobytes())
        self.hash_into(digest)
        return digest.hexdigest()


class Images(Dataset[dict[str, Tensor]]):
    """Items are dicts: `real` (float32 of `image_shape`, −1…1), `condition` (the class) and `neg_condition`."""

    def __init__(self, store: ImageStore, shape: Shape | None = None) -> None:
        self._store = store
        self.image_shape = shape or _usual_shape(store)
        self.num_classes = 0 if store.labels is None else int(store.labels.max()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the images and labels, but not with their place, their dates or `image_shape`."""
        return self._store.fingerprint()

    def stamp(self) -> str:
        """Changes with any write to the files, where the fingerprint reads only a part of them. A copy has another."""
        digest = xxhash.xxh3_128()
        for file in self._store.files():
            try:
                status = file.stat()
            except OSError as error:
                raise UsageError(f"cannot read {file}: {error.strerror}") from error
            digest.update(b"%d %d %d," % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return digest.hexdigest()

    def doubts(self) -> list[str]:
        """Signs that these images are not read as their owner means them."""
        path = self._store.path
        doubts = []
        for names, reason in (
            (self._store.unread, "they cannot be read. Convert them to PNG or JPEG"),
            (self._store.left_out, "this run began without them. A new run uses them"),
        ):
            if names:
                which = listed([repr(name) for name in names])
                doubts.append(f"passing over {len(names):,} of the images in {path} ({which}), since {reason}")
        # The first image that is bright ends this, so ordinary data pays for one.
        if all(self[index]["real"].max() < _DARK for index in spread(len(self), 16)):
            doubts.append(
                f"the images in {path} are nearly black as they are read. "
                "If their values use only a part of their type's range, such as 0…1 in uint8, rescale them"
            )
        return doubts

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]  # Resolves a negative index, and refuses one out of range.
        labels = self._store.labels
        label = NO_LABEL if labels is None else int(labels[index])
        return {
            "real": torch.from_numpy(fit(self._store.pixels(index), self.image_shape)),
            "condition": torch.tensor(label),
            "neg_condition": torch.tensor(NO_LABEL),
        }


def spread(length: int, count: int) -> list[int]:
    """`count` indices at even distances, or all if there are no more than that."""
    count = min(length, count)
    return [index * length // count for index in range(count)]


def class_numbers(values: Any, count: int, where: object) -> NDArray[np.int64] | None:
    """One class for each of `count` images, from numbers, one-hot rows or names. None if no image has one."""
    labels = np.asarray(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.shape != (count,):
        raise UsageError(f"{where} must have one class for each of {count} images, but has the shape {labels.shape}")
    if labels.dtype.kind in "OSU" and all(isinstance(label, str | bytes) for label in labels):
        labels = np.unique(labels, return_inverse=True)[1]
    if labels.dtype.kind not in "buif":
        raise UsageError(f"{where} has labels that are neither numbers nor names")
    labels = labels.astype(np.float64)
    wrong = labels[(labels < NO_LABEL) | (labels >= _MAX_CLASSES) | (labels != np.floor(labels))]
    if len(wrong):
        raise UsageError(f"{where} has the label {wrong[0]:g}. Classes are whole numbers from 0 to {_MAX_CLASSES - 1}")
    if (labels == NO_LABEL).all():
        return None
    return labels.astype(np.int64)


def _usual_shape(store: ImageStore) -> Shape:
    shapes = [store.shape_of(index) for index in spread(len(store), _SHAPE_SAMPLE)]
    sides = [min(height, width) for _, height, width in shapes]
    side = statistics.median_low(sides)
    if side > _LARGEST_KEPT or len(set(sides)) > 1:
        side = min(side, _REDUCED)
    if any(channels >= 3 for channels, _, _ in shapes):
        return 3, side, side
    return 1, side, side
