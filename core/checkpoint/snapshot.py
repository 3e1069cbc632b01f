"""A private copy of the state, which can be written while training goes on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from milepost.core.checkpoint.copying import copy_flat, lies_flat
from milepost.core.checkpoint.decode import as_bits
from milepost.core.checkpoint.encode import KeyPath, Leaf, describe, encode
from milepost.core.checkpoint.replicas import own_share
from milepost.core.children import delaying_children
from milepost.core.errors import StateError
from milepost.core.ranks.group import ALONE, Ranks
from milepost.core.transfer import Transfer, after_earlier_copies

# Arrays of one dtype share a buffer up to this size. The saver's thread has to win the GIL back after every torch
# call, so it looks at whole buffers. A power of two, since torch rounds pinned memory up to one.
_BUFFER_BYTES = 64 << 20
_CACHE_LINE = 64


class Copy(NamedTuple):
    """One array's bytes in logical order, its record in the manifest, and every place where the state held it."""

    data: np.ndarray
    dtype: torch.dtype | np.dtype
    record: dict[str, Any]
    paths: list[KeyPath]
    in_state: bool = True  # Otherwise its paths start at the file's root.
    checksum: int | None = None  # Of `data`, if someone has computed it already.


@dataclass
class _Bin:
    """The arrays that lie one after another in a buffer, each by its number with its range of bytes."""

    pinned: bool
    dtype: torch.dtype | np.dtype
    is_passing: bool  # Its buffer goes with the snapshot.
    size: int = 0
    ranges: dict[int, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """The state at one moment. It is valid until its Snapshotter takes the next one."""

    tree: Any
    copies: list[Copy]
    events: list[Transfer]
    buffers: Sequence[tuple[_Bin, torch.Tensor]] = ()
    is_share: bool = False  # Whether it lacks what other ranks have copied.

    def wait(self) -> None:
        """Return once the copies from GPUs have arrived."""
        for event in self.events:
            event.wait()

    def all_finite(self, paths: Iterable[KeyPath]) -> bool:
        """Whether the tensors at these key paths hold neither NaN nor infinity."""
        self.wait()
        numbers = {path: number for number, copy in enumerate(self.copies) for path in copy.paths}
        wanted = set()
        for path in paths:
            number = numbers.get(path, numbers.get((*path, "values")))  # A sparse tensor is stored in parts.
            if number is None or not isinstance(self.copies[number].dtype, torch.dtype):
                raise StateError(f"{describe(path)} is not a tensor of this snapshot")
            wanted.add(number)
        for one, buffer in self.buffers:
            ranges = [span for number, span in one.ranges.items() if number in wanted and span[0] < span[1]]
            if not ranges or not isinstance(one.dtype, torch.dtype):
                continue
            with delaying_children():
                all_at_once = _finite(buffer[ranges[0][0] : ranges[-1][1]].view(one.dtype))
                # What lies between them, such as an attention mask, may well be infinite.
                if not (all_at_once or all(_finite(buffer[start:stop].view(one.dtype)) for start, stop in ranges)):
                    return False
        return True


def _finite(values: torch.Tensor) -> bool:
    if values.is_complex():
        values = torch.view_as_real(values)
    if not values.is_floating_point():
        return True
    if values.dtype.itemsize == 1:  # torch has no reductions for float8.
        return all(_finite(part.float()) for part in values.split(1 << 22))
    # A sum is the fastest pass, but may overflow. The extremes are NaN if any value is.
    return math.isfinite(values.sum()) or all(map(math.isfinite, torch.aminmax(values)))


def _bins(leaves: Sequence[Leaf]) -> list[_Bin]:
    bins: dict[object, list[_Bin]] = defaultdict(list)
    for number, leaf in enumerate(leaves):
        value = leaf.value
        size = value.nbytes
        # torch never gives pinned memory back to the system.
        pinned = isinstance(value, torch.Tensor) and value.is_cuda and not leaf.is_passing
        alike = bins[pinned, leaf.record["dtype"], leaf.is_passing]
        if not alike or alike[-1].size + size > _BUFFER_BYTES:
            alike.append(_Bin(pinned, value.dtype, leaf.is_passing))
        last = alike[-1]
        last.ranges[number] = last.size, last.size + size
        last.size += size
    return [one for alike in bins.values() for one in alike]


class Snapshotter:
    """Takes snapshots into buffers that it keeps, since touching fresh memory costs more than the copy itself."""

    def __init__(self) -> None:
        self._held: list[tuple[_Bin, torch.Tensor]] = []

    def take(
        self, state: Mapping[Any, Any], ranks: Ranks = ALONE, sift: Callable[[list[Leaf]], list[Leaf]] | None = None
    ) -> Snapshot:
        """Copy `state`, overwriting the previous snapshot. Of what the `ranks` have alike, each copies a share.

        `sift` is that of `StoreOnce`.
        """
        tree, leaves = encode(state)
        if ranks.size > 1:
            leaves = own_share(leaves, ranks, may_cut=sift is None)
        if sift is not None:
            leaves = sift(leaves)
        copies = {}
        transfers = []
        flat = []
        with torch.inference_mode(False):  # Buffers made in inference mode could not be reused outside it.
            bins = _bins(leaves)
            self._hold([one for one in bins if not one.is_passing])
            buffers = self._held + [(one, _new_buffer(one)) for one in bins if one.is_passing]
            for one, buffer in buffers:
                memory = buffer.numpy()
                for number, (start, stop) in one.ranges.items():
                    leaf = leaves[number]
                    data = memory[start:stop]
                    value = leaf.value
                    copies[number] = Copy(data, value.dtype, leaf.record, leaf.paths)
                    if start == stop:
                        continue
                    if isinstance(value, np.ndarray):
                        if value.dtype.names:  # Padding between fields must not keep an earlier snapshot's bytes.
                            data.fill(0)
                        np.ndarray(value.shape, value.dtype, data)[...] = value
                        continue
                    source = as_bits(value.resolve_conj().resolve_neg())
                    if lies_flat(source):
                        flat.append((data, source))
                    else:
                        transfers.append((buffer[start:stop].view(source.dtype).view(source.shape), source, one.pinned))
            # Apart from the rest, because each copy sweeps the interpreter out of the processor's cache.
            for target, source, pinned in transfers:
                target.copy_(source, non_blocking=pinned)
            copy_flat(flat)
        # On the training stream, so that no later kernel can overtake them. A side stream would need the same wait:
        # even a forward pass changes state, such as a BatchNorm's.
        devices = {source.device for _, source, pinned in transfers if pinned}
        events = [after_earlier_copies(device) for device in devices]
        return Snapshot(tree, [copies[number] for number in range(len(leaves))], events, buffers, ranks.size > 1)

    def _hold(self, bins: list[_Bin]) -> None:
        """Have a buffer for each, reusing those of the last call and dropping the rest."""
        spare = defaultdict(list)
        for one, buffer in reversed(self._held):
            spare[one.pinned, one.size].append(buffer)
        self._held = []
        for one in bins:
            fitting = spare[one.pinned, one.size]
            buffer = fitting.pop() if fitting else _new_buffer(one)
            self._held.append((one, buffer))


def _new_buffer(one: _Bin) -> torch.Tensor:
    if one.pinned or not one.size:
        return torch.empty(one.size, dtype=torch.uint8, device="cpu", pin_memory=one.pinned)
    memory = np.empty(one.size + _CACHE_LINE, np.uint8)  # NumPy asks Linux for huge pages, and torch does not.
    return torch.from_numpy(memory[-memory.ctypes.data % _CACHE_LINE :][: one.size])
