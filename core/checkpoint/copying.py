"""Copying many tensors at the speed of memory."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

_PIECE_BYTES = 16 << 20
_MAX_THREADS = 16


def lies_flat(tensor: torch.Tensor) -> bool:
    """Whether its bytes are in host memory and in logical order. That they are all there, `encode` has checked."""
    return tensor.is_cpu and tensor.is_contiguous() and bool(tensor.data_ptr())


def copy_flat(pairs: Sequence[tuple[np.ndarray, torch.Tensor]]) -> None:
    """Fill each array of bytes from a tensor of its size that `lies_flat`.

    Threads that each take whole pieces beat `copy_`, whose threads meet after every tensor. It goes by address,
    since `Tensor.numpy` would forbid resizing the tensor ever after.
    """
    pieces = iter(
        [
            (target.ctypes.data + start, source.data_ptr() + start, min(_PIECE_BYTES, len(target) - start))
            for target, source in pairs
            for start in range(0, len(target), _PIECE_BYTES)
        ]
    )

    def work() -> None:
        for piece in pieces:
            ctypes.memmove(*piece)

    on_threads(work, sum(len(target) for target, _ in pairs))


def on_threads(work: Callable[[], None], size: int) -> None:
    """Call `work` on as many threads as a pass over `size` bytes is worth, this one included."""
    threads = min(torch.get_num_threads(), _MAX_THREADS, size // _PIECE_BYTES)
    started = []
    with ThreadPoolExecutor(_MAX_THREADS, "milepost-copy") as helpers:
        with suppress(RuntimeError):  # Python starts no thread for a save from an atexit handler.
            for _ in range(threads - 1):
                started.append(helpers.submit(work))
        work()
    for one in started:
        one.result()
