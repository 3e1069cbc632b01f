"""The trainer's stream of batches, and its place in a checkpoint."""

from typing import Any

import torch

from milepost.core.errors import UsageError
from milepost.core.run.batches.batches import Batches
from milepost.core.training.config import Config


def training_batches(dataset: Any, config: Config, device: torch.device) -> Batches:
    data = config.dataloader_train
    if not isinstance(dataset, Batches):
        # Workers have a thread that pins their batches. Others are pinned as they are moved, if they are on the host.
        pin_memory = device.type == "cuda" and data.num_workers > 0
        return Batches(dataset, data.batch_size, config.seed, data.num_workers, pin_memory=pin_memory)
    if dataset.batch_size != data.batch_size:
        raise UsageError(
            f"the Batches hold {dataset.batch_size} samples, but dataloader_train.batch_size={data.batch_size}",
            keys=["dataloader_train.batch_size"],
        )
    return dataset


def peek(batches: Batches) -> Any:
    """The next batch, which stays the next."""
    state = batches.state_dict()
    batch = next(batches)
    batches.load_state_dict(state)
    return batch


class DataPosition:
    """Stands in for the training loader, which the order of the hooks builds only after the checkpoint is loaded."""

    def __init__(self) -> None:
        self._loader: Any = None
        self._saved: dict[str, Any] = {}

    def attach(self, loader: Any) -> None:
        self._loader = loader
        if len(self._saved) == 1:  # Only the position is left of a fork that has another seed or other data.
            loader.load_state_dict({**loader.state_dict(), **self._saved})
        elif self._saved:
            loader.load_state_dict(self._saved)

    def state_dict(self) -> dict[str, Any]:
        if self._loader is None:
            return self._saved
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict
        if self._loader is not None:  # The guard has gone back.
            self.attach(self._loader)
