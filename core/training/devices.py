"""Choosing the device, and getting batches onto it."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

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
        raise UsageError(f"trainer.device={name!r} is none of auto, cpu, cuda and cuda:N", keys=["trainer.device"])
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"trainer.device={name!r}, but torch sees {torch.cuda.device_count()} GPUs", keys=["trainer.device"]
        )
    return device


def to_device(batch: Any, device: torch.device) -> Any:
    if device == _CPU and not torch.cuda.is_initialized():  # Reading `device.type` takes microseconds.
        return batch
    is_cuda = device.type == "cuda"

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf
        if is_cuda and leaf.is_cpu and leaf.layout is torch.strided:
            if 0 in leaf.stride():  # An expanded tensor cannot be pinned as it is.
                leaf = leaf.contiguous()
            leaf = leaf.pin_memory()  # Or the copy may wait for the device.
        return leaf.to(device, non_blocking=is_cuda)  # The step would read a copy to the host before it has arrived.

    return map_leaves(move, batch)


def size_of(batch: Any) -> int:
    """The length of the batch's first tensor; 1 if it has none."""
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(note, batch)
    return next((len(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim), 1)


def map_leaves(convert: Callable[[Any], Any], batch: Any) -> Any:
    """A converted copy. torch's own `tree_map` enters no dataclass, and no mapping of a class that it does not know."""

    def visit(node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            return convert(node)
        if isinstance(node, PackedSequence):  # Its `batch_sizes` must stay on the CPU.
            data, order, undo = map_leaves(convert, [node.data, node.sorted_indices, node.unsorted_indices])
            return PackedSequence(data, node.batch_sizes, order, undo)
        if isinstance(node, dict | UserDict):
            node = copy.copy(node)
            for key, value in list(node.items()):
                node[key] = map_leaves(convert, value)
            return node
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            node = copy.copy(node)
            for field in dataclasses.fields(node):  # It may be frozen.
                object.__setattr__(node, field.name, map_leaves(convert, getattr(node, field.name, None)))
            return node
        return convert(node)

    return tree_map(visit, batch, is_leaf=lambda node: isinstance(node, PackedSequence))
