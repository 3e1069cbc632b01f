"""Stand-ins for stored tensors, so that restoring a module never holds its weights twice."""

import ctypes
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from milepost.core.checkpoint.shards import whole_shape
from milepost.core.store.checkpoints.checkpoint_file import CheckpointFile

# The loaders of torch's own layers. Those of the norms only add or refuse keys of old versions, and then copy too.
_COPYING_LOADERS = (
    nn.Module.load_state_dict,
    nn.Module._load_from_state_dict,
    nn.BatchNorm1d._load_from_state_dict,
    nn.InstanceNorm1d._load_from_state_dict,
)


class Deferred(torch.Tensor):
    """Has a stored tensor's shape and dtype, but leaves its bytes in the file, which must stay open.

    Copying it into a tensor reads the file straight into that. Any other operation gets it read first.
    """

    _file: CheckpointFile
    _number: int
    _read: Callable[[CheckpointFile, int], torch.Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        file: CheckpointFile, number: int, dtype: torch.dtype, read: Callable[[CheckpointFile, int], torch.Tensor]
    ) -> "Deferred":
        shape = whole_shape(file.arrays[number])
        tensor = torch.Tensor._make_wrapper_subclass(Deferred, shape, dtype=dtype, device=torch.device("cpu"))
        tensor._file = file
        tensor._number = number
        tensor._read = read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.copy_.default and isinstance(args[1], cls) and _same_bytes(*args[:2]):
            target, source = args[:2]
            # Not through numpy(), which would leave the live tensor's storage unresizable for good.
            memory = (ctypes.c_char * target.nbytes).from_address(target.data_ptr())
            source._file.read_array(source._number, memoryview(memory).cast("B"))
            return target
        args, kwargs = tree_map_only(cls, lambda one: one._read(one._file, one._number), (args, kwargs or {}))
        return function(*args, **kwargs)


def _same_bytes(target: torch.Tensor, source: Deferred) -> bool:
    """Whether `target` lies in memory just as `source` does in the file."""
    return (
        type(target) in (torch.Tensor, nn.Parameter)
        and "shard" not in source._file.arrays[source._number]
        and (target.device.type, target.layout) == ("cpu", torch.strided)
        and (target.dtype, target.shape) == (source.dtype, source.shape)
        and target.is_contiguous()
        and not (target.is_conj() or target.is_neg())
        and target.untyped_storage().nbytes() >= target.storage_offset() * target.itemsize + target.nbytes
    )


def copied_keys(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The keys whose values `load_state_dict` only copies from. Code of the user's own might keep or change them."""
    if not _only_copies(module):
        return
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if type(tensor) in (torch.Tensor, nn.Parameter):
            yield prefix + name
    for name, child in module._modules.items():
        if child is not None:
            yield from copied_keys(child, f"{prefix}{name}.")


def _only_copies(module: nn.Module) -> bool:
    if module._load_state_dict_pre_hooks:
        return False
    loaders = (module.load_state_dict, module._load_from_state_dict)
    return all(isinstance(loader, MethodType) and loader.__func__ in _COPYING_LOADERS for loader in loaders)
