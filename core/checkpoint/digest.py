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

from milepost.core.checkpoint.decode import as_bits
from milepost.core.checkpoint.encode import encode

_BLOCK_BITS = 21  # A device sums 2**21 words at a time, for which it needs 32 MiB of its memory.


def state_digest(state: Any) -> int:
    """It waits for the device, so it is not for a step."""
    tree, leaves = encode({"": state})
    digest = xxhash.xxh3_64(json.dumps([tree, [leaf.record["shape"] for leaf in leaves]]).encode())
    for leaf in leaves:
        _feed(digest, leaf.value)
    return digest.intdigest()


def array_digests(arrays: Sequence[torch.Tensor | np.ndarray]) -> list[int]:
    """One for each, computed where it lies, so only those of one kind of device compare. Each is waited for once."""
    digests = [xxhash.xxh3_64() for _ in arrays]
    on_devices: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for number, array in enumerate(arrays):
        if isinstance(array, np.ndarray) or array.is_cpu:
            _feed(digests[number], array)
        else:
            on_devices[array.device][number] = array
    for tensors in on_devices.values():
        for number, sums in zip(tensors, weighted_sums(list(tensors.values())), strict=True):
            _feed(digests[number], sums)
    return [digest.intdigest() for digest in digests]


def _feed(digest: xxhash.xxh3_64, array: torch.Tensor | np.ndarray) -> None:
    if isinstance(array, np.ndarray):
        digest.update(array.tobytes())
    elif array.numel():
        tensor = as_bits(array.resolve_conj().resolve_neg()).cpu().contiguous()
        # Not through numpy(), which would leave the live tensor's storage unresizable for good.
        digest.update(memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())))


def weighted_sums(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """For tensors on one device: the sum of each block of their 32-bit words, each word times its weight, mod 2**64.

    Only the sums cross to the host. Those of integers do not depend on the order in which a kernel adds. A changed
    word always changes a sum, as do two swapped ones. Any other change goes unseen about once in 2**32 at worst.
    """
    weights = torch.from_numpy(_weights()).to(tensors[0].device)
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
def _weights() -> np.ndarray:
    """Random, but odd and unlike in their low bits, so that neither one nor a difference of two can cancel a word."""
    random = np.random.RandomState(0)  # Its numbers are the same in every version of NumPy.
    high = random.randint(-(1 << 63), 1 << 63, 1 << _BLOCK_BITS, np.int64)
    return high << (_BLOCK_BITS + 1) | random.permutation(1 << _BLOCK_BITS) << 1 | 1
