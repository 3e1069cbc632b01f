"""Tensors that are spread over ranks: where a rank's part lies, and reading a part from whichever files hold it."""

import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from milepost.core.store.checkpoints.checkpoint_file import CheckpointFile


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor, whose module is too slow to import just for asking."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's part, which shares its memory; all of an ordinary tensor."""
    if is_sharded(tensor):
        return tensor.detach().to_local()  # type: ignore[attr-defined]
    return tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it, on every rank. For a DTensor this is collective."""
    if is_sharded(tensor):
        return tensor.full_tensor()  # type: ignore[attr-defined]
    return tensor


def spread_like(like: Any, value: Any) -> Any:
    """`value`, which every rank has whole, cut as the DTensor `like` is. Anything else is returned as it is."""
    if not is_sharded(like) or not isinstance(value, Tensor) or is_sharded(value):
        return value
    offset, shape = chunk_of(like)
    return _as_part_of(like, _window(value, offset, shape).clone())


def chunk_of(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offset and the shape of this rank's part of a DTensor."""
    [chunk] = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def whole_shape(record: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(record.get("shard", record)["shape"])


def read_part(file: CheckpointFile, number: int, like: Any, read: Callable[[CheckpointFile, int], Tensor]) -> Tensor:
    """A stored tensor, cut as the DTensor `like` is, or whole if that is None. `read` gives one file's array."""
    record = file.arrays[number]
    shape = whole_shape(record)
    if like is None:
        wanted = ((0,) * len(shape), shape)
    else:
        wanted = chunk_of(like)
    if wanted == _stored_chunk(record):
        part = read(file, number)
    else:
        part = _assemble(file, number, wanted, read)
    if like is None:
        return part
    return _as_part_of(like, part)


def _stored_chunk(record: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = tuple(record["shape"])
    if "shard" in record:
        return tuple(record["shard"]["offset"]), shape
    return (0,) * len(shape), shape


def _assemble(
    file: CheckpointFile,
    number: int,
    wanted: tuple[tuple[int, ...], tuple[int, ...]],
    read: Callable[[CheckpointFile, int], Tensor],
) -> Tensor:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    record = file.arrays[number]
    holders = file.parts_of(number) if "shard" in record else [(file, number)]
    by_chunk = {_stored_chunk(one.arrays[index]): (one, index) for one, index in holders if one.size_of(index)}
    for one, index in by_chunk.values():
        other = one.arrays[index]
        alike = (other["dtype"], whole_shape(other)) == (record["dtype"], whole_shape(record))
        if not alike or math.prod(other["shape"]) > one.size_of(index):
            raise one.damage(f"its part of {record['name']} does not fit its bytes or the other ranks' parts")
    chunks = [ChunkStorageMetadata(*map(torch.Size, chunk)) for chunk in by_chunk]
    sources = list(by_chunk.values())
    if not math.prod(wanted[1]):
        return read(file, number).new_empty(wanted[1])
    stored = TensorStorageMetadata(TensorProperties(), torch.Size(whole_shape(record)), chunks)
    items = create_read_items_for_chunk_list(record["name"], stored, [ChunkStorageMetadata(*map(torch.Size, wanted))])
    if sum(math.prod(item.lengths) for item in items) != math.prod(wanted[1]) or _overlap(sorted(by_chunk)):
        raise file.damage(f"the ranks' parts of {record['name']} do not add up to it")
    part = None
    for item in items:
        source = read(*sources[item.storage_index.index or 0])
        if part is None:
            part = source.new_empty(wanted[1])
        _window(part, item.dest_offsets, item.lengths).copy_(_window(source, item.storage_offsets, item.lengths))
    assert part is not None
    return part


def _overlap(chunks: list[tuple[tuple[int, ...], tuple[int, ...]]]) -> bool:
    """Whether two of these sorted chunks share an element, which would leave another without a value."""
    for index, (offset, shape) in enumerate(chunks):
        for other_offset, other_shape in islice(chunks, index + 1, None):
            if other_offset[0] >= offset[0] + shape[0]:
                break
            sides = zip(offset, shape, other_offset, other_shape, strict=True)
            if all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in sides):
                return True
    return False


def _window(tensor: Tensor, offset: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))]


def _as_part_of(like: Any, part: Tensor) -> Tensor:
    layout = {"shape": like.shape, "stride": like.stride(), "run_check": False}
    return type(like).from_local(part.to(like.device), like.device_mesh, like.placements, **layout)
