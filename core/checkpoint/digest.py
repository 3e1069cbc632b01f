"""A hash of every bit of some live state, to tell whether it has changed."""

import ctypes
import json
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.core.checkpoint.encode import encode


def state_digest(state: Any) -> int:
    """It waits for the device, so it is not for a step."""
    tree, leaves = encode({"": state})
    digest = xxhash.xxh3_64(json.dumps([tree, [leaf.record["shape"] for leaf in leaves]]).encode())
    for leaf in leaves:
        if isinstance(leaf.value, np.ndarray):
            digest.update(leaf.value.tobytes())
        elif leaf.value.numel():
            tensor: torch.Tensor = leaf.value.resolve_conj().resolve_neg().cpu().contiguous()
            # Not through numpy(), which would leave the live tensor's storage unresizable for good.
            digest.update(memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())))
    return digest.intdigest()
