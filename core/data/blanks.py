"""What stands in for the data of a run that needs no real images."""

import torch
from torch import Tensor
from torch.utils.data import Dataset

from milepost.core.networks.denoiser import NO_LABEL

_PER_CLASS = 1000


class Blanks(Dataset[dict[str, Tensor]]):
    """Every class equally often, with an image that only gives the shape. It is NaN, so no loss can use it unseen."""

    fingerprint = "no real images"

    def __init__(self, shape: tuple[int, ...], num_classes: int) -> None:
        self.num_classes = num_classes
        self._image = torch.full(shape, torch.nan)

    def __len__(self) -> int:
        return _PER_CLASS * max(self.num_classes, 1)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        label = index % self.num_classes if self.num_classes else NO_LABEL
        return {"real": self._image, "condition": torch.tensor(label), "neg_condition": torch.tensor(NO_LABEL)}
