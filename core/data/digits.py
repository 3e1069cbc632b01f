"""The 1,797 handwritten 8×8 digits that come with scikit-learn."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from milepost.core.data.pixels import Shape, fit
from milepost.core.networks.denoiser import NO_LABEL

_SHAPE = (1, 8, 8)


class Digits(Dataset[dict[str, Tensor]]):
    """Items are dicts: `real` (1×8×8 or `shape`, −1…1), `condition` (the digit) and `neg_condition` (no label)."""

    num_classes = 10

    def __init__(self, shape: Shape | None = None) -> None:
        from sklearn.datasets import load_digits  # Slow to import, and only this data set needs it.

        digits = load_digits()
        self.images = torch.from_numpy(digits.images).float()[:, None] / 8 - 1  # Pixels count from 0 to 16.
        self.image_shape = shape or _SHAPE
        if self.image_shape != _SHAPE:
            unit = digits.images.astype(np.float32)[..., None] / 16
            self.images = torch.from_numpy(np.stack([fit(image, self.image_shape) for image in unit]))
        self.labels = torch.from_numpy(digits.target).long()
        self._no_label = torch.tensor(NO_LABEL)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"real": self.images[index], "condition": self.labels[index], "neg_condition": self._no_label}

    def _collated_rows(self, rows: Tensor) -> dict[str, Tensor]:
        """What `Batches` would make of these items, without reading them one by one."""
        return {
            "real": self.images.index_select(0, rows),
            "condition": self.labels.index_select(0, rows),
            "neg_condition": torch.full_like(rows, NO_LABEL),
        }
