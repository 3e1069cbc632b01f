"""A private copy of a tensor or an array in the host's memory, taken without waiting for a GPU."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from milepost.core.errors import UsageError
from milepost.core.transfer import Transfer, after_earlier_copies

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_SMALLEST_BUFFER = 4096

# Pinned memory by its size, each with the arrival of the last copy into it. As in `transfer`, it is never freed.
_spare: dict[int, deque[tuple[torch.Tensor, Transfer]]] = defaultdict(deque)


@torch._disable_dynamo  # Only on this, since its first call imports the compiler, which takes seconds.
def outside_graph(make: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """For a medium that compiled code makes. Traced, its copy would become part of the graph."""
    make(*arguments, **options)


def real_numbers(data: Any, wrapper: str) -> torch.Tensor | np.ndarray:
    """What a user gave to `wrapper`, as a dense tensor or an array. It may still share their memory."""
    if isinstance(data, torch.Tensor):
        return _plain_tensor(data, wrapper)
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"{wrapper} cannot make an array of this {type(data).__name__}: {error}") from None
    if array.dtype.kind == "O":
        odd = next((one for one in array.flat if not isinstance(one, Real)), data)
        raise UsageError(f"{wrapper} takes real numbers in a tensor, an array or a list, not a {type(odd).__name__}")
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{wrapper} takes real numbers, and this {type(data).__name__} holds {array.dtype}")
    return array


def _plain_tensor(tensor: torch.Tensor, wrapper: str) -> torch.Tensor:
    sharding = sys.modules.get("torch.distributed.tensor")
    if sharding is not None and isinstance(tensor, sharding.DTensor):
        # Gathering it here would hang, unless every rank came by.
        raise UsageError(f"{wrapper} cannot take a sharded tensor. Give it `tensor.full_tensor()`, on every rank")
    if tensor.is_complex() or tensor.is_meta or tensor.is_nested:
        raise UsageError(f"{wrapper} takes real numbers, not a complex, meta or nested tensor")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UsageError(f"a tensor has no values while a CUDA graph is captured. Make {wrapper} after its replay")
    tensor = tensor.detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.to_dense()


class HostCopy:
    """`wait` gives the values as they were at this point of the device's work, and never calls the device."""

    def __init__(self, data: torch.Tensor | np.ndarray) -> None:
        self._arrival: Transfer | None = None
        self._give_back: Callable[[], None] | None = None
        if isinstance(data, np.ndarray):
            self._array = np.array(data)
            return
        dtype = data.dtype
        if data.is_floating_point() and dtype not in _NUMPY_FLOATS:
            dtype = torch.float32
        if data.is_cuda:
            self._start_from_cuda(data.to(dtype))
        else:
            self._array = data.to("cpu", dtype, copy=True).numpy()

    def _start_from_cuda(self, tensor: torch.Tensor) -> None:
        size = max(1 << (tensor.nbytes - 1).bit_length(), _SMALLEST_BUFFER)
        buffer = _pinned_buffer(size)
        host = buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        host.copy_(tensor.contiguous(), non_blocking=True)
        self._array = host.numpy()
        self._arrival = after_earlier_copies(tensor.device)
        self._give_back = partial(_spare[size].append, (buffer, self._arrival))

    def __del__(self) -> None:
        if self._give_back is not None:
            self._give_back()

    def __reduce__(self) -> tuple[Any, ...]:
        return HostCopy, (np.array(self.wait()),)

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def wait(self) -> np.ndarray:
        """The array is valid for as long as this object lives."""
        if self._arrival is not None:
            self._arrival.wait()
        return self._array


def _pinned_buffer(size: int) -> torch.Tensor:
    with suppress(IndexError):
        buffer, arrival = _spare[size].popleft()
        if arrival.has_arrived:
            return buffer
        _spare[size].append((buffer, arrival))
    with torch.inference_mode(False):  # Or it could not be reused outside that mode.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
