"""Choosing the device, and getting batches onto it."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from milepost.core.errors import UsageError

_CPU = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    if name.lower() == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name.lower())
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"trainer.device={name!r} is none of auto, cpu, cuda and cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"trainer.device={name!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return device


def to_device(batch: Any, device: torch.device) -> Any:
    if device == _CPU:  # Reading `device.type` takes microseconds.
        return batch
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def size_of(batch: Any) -> int:
    """The length of the batch's first tensor; 1 if it has none."""
    return next((len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim), 1)
