"""Hashes of every bit of live state, to tell whether it has changed, or is the same as another rank's."""

import ctypes
import json
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.core.checkpoint.copying import on_threads
from milepost.core.checkpoint.decode import as_bits
from milepost.core.checkpoint.encode import encode
from milepost.core.store.checkpoints.tensor_files import tensor_name

_BLOCK_BITS = 21  # A device sums 2**21 words at a time, for which it needs 32 MiB of its memory.


def state_digest(state: Any) -> int:
    """It waits for the device, so it is not for a step."""
    tree, leaves = encode({"": state})
    digest = xxhash.xxh3_64(json.dumps([tree, [leaf.record["shape"] for leaf in leaves]]).encode())
    for leaf in leaves:
        digest.update(host_bytes(leaf.value))
    return digest.intdigest()


def array_digests(arrays: Sequence[torch.Tensor | np.ndarray]) -> list[int]:
    """One for each, computed where it lies, so only those of one kind of device compare. Each is waited for once."""
    digests = [xxhash.xxh3_64() for _ in arrays]
    on_devices: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for number, array in enumerate(arrays):
        if isinstance(array, np.ndarray) or array.is_cpu:
            digests[number].update(host_bytes(array))
        else:
            on_devices[array.device][number] = array
    for tensors in on_devices.values():
        for number, sums in zip(tensors, weighted_sums(list(tensors.values())), strict=True):
            digests[number].update(host_bytes(sums))
    return [digest.intdigest() for digest in digests]


def wide_digests(tensors: Sequence[torch.Tensor]) -> list[str]:
    """128 bits for each, computed where it lies. On the CPU that is the name of its file; a device has its own kind."""
    digests = [""] * len(tensors)
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for number, tensor in enumerate(tensors):
        by_device[tensor.device].append(number)
    on_host = sorted(by_device.pop(torch.device("cpu"), []), key=lambda number: -tensors[number].nbytes)
    waiting = iter(on_host)

    def work() -> None:
        for number in waiting:
            digests[number] = tensor_name(host_bytes(tensors[number]))

    on_threads(work, sum(tensors[number].nbytes for number in on_host))
    for numbers in by_device.values():
        for number, digest in zip(numbers, device_digests([tensors[number] for number in numbers]), strict=True):
            digests[number] = digest
    return digests


def device_digests(tensors: Sequence[torch.Tensor]) -> list[str]:
    """From two independent sets of `weighted_sums`, so a change goes unseen about once in 2**64 at worst."""
    digests = []
    for tensor, *sums in zip(tensors, weighted_sums(tensors), weighted_sums(tensors, seed=1), strict=True):
        # Sums cannot tell how many zeros they were given, nor how wide the words were.
        layout = f"{tensor.dtype} {tensor.shape} {tensor.storage_offset() % 4}"
        digests.append(xxhash.xxh3_128_hexdigest(b"".join([layout.encode(), *map(host_bytes, sums)])))
    return digests


def host_bytes(array: torch.Tensor | np.ndarray) -> memoryview:
    """Its bytes in logical order. Those of a tensor that lies so in host memory are not copied."""
    if isinstance(array, np.ndarray):
        return memoryview(array.tobytes())
    if not array.numel():
        return memoryview(b"")
    tensor = as_bits(array.resolve_conj().resolve_neg()).cpu().contiguous()
    if not tensor.data_ptr():  # Autograd's zeros have no memory.
        tensor = torch.zeros(tensor.nbytes, dtype=torch.uint8, device="cpu")
    # Not through numpy(), which would leave the live tensor's storage unresizable for good.
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory)


def weighted_sums(tensors: Sequence[torch.Tensor], seed: int = 0) -> Sequence[torch.Tensor]:
    """For tensors on one device: the sum of each block of their 32-bit words, each word times its weight, mod 2**64.

    Only the sums cross to the host. Those of integers do not depend on the order in which a kernel adds. A changed
    word always changes a sum, as do two swapped ones. Any other change goes unseen about once in 2**32 at worst,
    and independently for each `seed`.
    """
    weights = torch.from_numpy(_weights(seed)).to(tensors[0].device)
    sums = []
    counts = []
    for tensor in tensors:
        blocks = _words(tensor).split(len(weights))
        sums += [(block * weights[: len(block)]).sum() for block in blocks]
        counts.append(len(blocks))
    return torch.stack(sums).cpu().split(counts)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """Its bits in logical order, as 32-bit integers where its size and its place in memory allow, or else narrower."""
    flat = as_bits(tensor.resolve_conj().resolve_neg()).contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))  # `view` would keep the stride of a single element.
    if flat.nbytes % 4 or flat.storage_offset() * flat.itemsize % 4:
        return flat
    return flat.view(torch.int32)


@cache
def _weights(seed: int) -> np.ndarray:
    """Random, but odd and unlike in their low bits, so that neither one nor a difference of two can cancel a word."""
    random = np.random.RandomState(seed)  # Its numbers are the same in every version of NumPy.
    high = random.randint(-(1 << 63), 1 << 63, 1 << _BLOCK_BITS, np.int64)
    return high << (_BLOCK_BITS + 1) | random.permutation(1 << _BLOCK_BITS) << 1 | 1
