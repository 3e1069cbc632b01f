"""Copying many tensors at the speed of memory."""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

_THREAD_BYTES = 16 << 20  # Less is not worth a thread.
_MAX_PIECE_BYTES = 128 << 20
_MAX_THREADS = 16


def lies_flat(tensor: torch.Tensor) -> bool:
    """Whether its bytes are in host memory and in logical order. `encode` has checked that the storage is whole."""
    return tensor.is_cpu and tensor.is_contiguous() and bool(tensor.data_ptr())


def copy_flat(pairs: Sequence[tuple[np.ndarray, torch.Tensor]]) -> None:
    """Fill each array of bytes from a tensor of its size that `lies_flat`.

    Threads that each take whole pieces beat `copy_`, whose threads meet after every tensor. It goes by address,
    since `Tensor.numpy` would forbid resizing the tensor ever after.
    """
    size = sum(len(target) for target, _ in pairs)
    # Pieces are as long as still keeps all threads busy, since `memmove` bypasses the cache only on long ones.
    length = min(max(size // (4 * _threads_for(size)), _THREAD_BYTES), _MAX_PIECE_BYTES)
    pieces = [
        (target.ctypes.data + start, source.data_ptr() + start, min(length, len(target) - start))
        for target, source in pairs
        for start in range(0, len(target), length)
    ]
    waiting = iter(sorted(pieces, key=lambda piece: -piece[2]))

    def work() -> None:
        for piece in waiting:
            ctypes.memmove(*piece)

    on_threads(work, size)


def _threads_for(size: int) -> int:
    return max(1, min(torch.get_num_threads(), _MAX_THREADS, size // _THREAD_BYTES))


def on_threads(work: Callable[[], None], size: int) -> None:
    """Call `work` on as many threads as a pass over `size` bytes is worth, this one included."""
    started = []
    with ThreadPoolExecutor(_MAX_THREADS, "milepost-copy") as helpers:
        with suppress(RuntimeError):  # Python starts no thread for a save from an atexit handler.
            for _ in range(_threads_for(size) - 1):
                started.append(helpers.submit(work))
        work()
    for one in started:
        one.result()
