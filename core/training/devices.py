"""Choosing the device, and getting batches onto it."""

import copy
import dataclasses
import functools
import os
from collections import UserDict
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.agent import has_agent, is_only_agent
from milepost.core.ranks.group import current_ranks, script_has_set_up_group

_CPU = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    """The device that `trainer.device` means for this rank. A GPU also becomes torch's current one."""
    is_auto = name.lower() == "auto"
    if is_auto and not torch.cuda.is_available():
        return _CPU
    spec = "cuda" if is_auto else name.lower()
    try:
        device = torch.device(spec)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"trainer.device={name!r} is none of auto, cpu, cuda and cuda:N", keys=["trainer.device"])
    if device.type == "cpu":
        return device
    gpus = torch.cuda.device_count()
    if (device.index or 0) >= gpus:
        raise UsageError(f"trainer.device={name!r}, but torch sees {gpus} GPUs", keys=["trainer.device"])
    if device.index is not None:
        torch.cuda.set_device(device.index)
        return device
    if "LOCAL_RANK" not in os.environ or _script_has_chosen_gpu():
        return device

    sharers = _ranks_that_share_gpus()
    if sharers <= gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)  # A rank may see only its own.
        return device
    shortage = f"the {sharers} ranks of this machine need a GPU each, and torch sees {gpus}"
    if is_auto and is_only_agent():  # Other machines may have enough, and would not follow.
        _warn_once(f"{shortage}, so they train on the CPU")
        return _CPU
    raise UsageError(f"{shortage}. Launch fewer ranks, or set trainer.device=cpu", keys=["trainer.device"])


def _script_has_chosen_gpu() -> bool:
    """GPU 0 is also what a script has that never chose. It counts if another rank has chosen, or there is no choice."""
    has_chosen = torch.cuda.is_initialized() and torch.cuda.current_device() != 0
    if not script_has_set_up_group():
        return has_chosen
    ranks = current_ranks()
    if any(ranks.gather(has_chosen)):
        return True
    if not torch.cuda.is_initialized():
        return False
    return ranks.size == 1 or _ranks_that_share_gpus() > torch.cuda.device_count()


def _ranks_that_share_gpus() -> int:
    """How many ranks are known to see the GPUs that this one sees. All ranks of a machine get the same answer."""
    if "SLURM_LOCALID" in os.environ and not has_agent():  # Each task may have been given its own.
        return 1
    try:
        launchers = psutil.Process(os.getppid()).environ().get("CUDA_VISIBLE_DEVICES")
    except psutil.Error:
        return 1
    if launchers != os.environ.get("CUDA_VISIBLE_DEVICES") and torch.cuda.device_count() == 1:
        return 1  # It was picked for this rank, as by torchrun's --virtual-local-rank.
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def to_device(batch: Any, device: torch.device) -> Any:
    if device == _CPU and not torch.cuda.is_initialized():  # Reading `device.type` takes microseconds.
        return batch
    is_cuda = device.type == "cuda"

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            if callable(getattr(leaf, "to", None)):
                return leaf.to(device)
            return leaf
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
