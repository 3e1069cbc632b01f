"""Copies from a device to the host, which any thread can wait for without calling the device.

A second thread that uses MPS aborts the process, and one that waits for CUDA breaks a graph's capture. So the host's
memory is filled with a pattern first, and a number has arrived once the pattern is gone.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch

# By their size in bytes: signalling NaNs, which neither arithmetic nor a conversion gives.
_ABSENT = {8: 0x7FF5_A5A5_A5A5_A5A5, 4: 0x7FA5_A5A5}
_SHORTEST_NAP = 5e-5
_LONGEST_NAP = 5e-3
_SUSPECT_SECONDS = 10

_Buffer = tuple[torch.Tensor, np.ndarray]  # The same memory, as floats and as their bits.
# Buffers are reused and never freed, since freeing pinned memory calls CUDA, on whichever thread lets go of it last.
_spare: dict[tuple[torch.device, int], deque[_Buffer]] = defaultdict(deque)


def widest_float(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_mps else torch.float64


class Transfer:
    """Starts one copy for all the tensors among `values`, which have no dimension."""

    def __init__(self, values: Sequence[float | torch.Tensor]) -> None:
        self._known: list[float | None] = []  # None stands for a tensor.
        tensors = []
        for value in values:
            if isinstance(value, torch.Tensor):
                tensors.append(value)
                self._known.append(None)
            else:
                self._known.append(value)
        self._bits = np.empty(0, np.int64)
        self._give_back: Callable[[], None] | None = None
        if not tensors:
            return
        self._device = tensors[0].device
        dtype = widest_float(tensors[0])
        together = [one if one.device == self._device else one.to(self._device) for one in tensors]
        stacked = torch.stack(together).to(dtype)
        spare = _spare[self._device, len(tensors)]
        host, bits = _buffer_for(stacked, spare)
        bits.fill(_ABSENT[dtype.itemsize])
        host.copy_(stacked, non_blocking=True)
        self._bits = bits
        self._give_back = partial(spare.append, (host, bits))

    def __del__(self) -> None:
        if self._give_back is not None:
            self._give_back()

    @property
    def has_arrived(self) -> bool:
        return _is_filled(self._bits)

    def wait(self) -> list[float]:
        """All the values, as plain numbers."""
        nap = _SHORTEST_NAP
        suspect_at = time.monotonic() + _SUSPECT_SECONDS
        while not self.has_arrived:
            if time.monotonic() > suspect_at and self._device.type == "cuda":
                # After a failed kernel nothing arrives, and this raises its error. No capture is under way meanwhile,
                # since one begins by waiting for all that the device has been given.
                torch.cuda.default_stream(self._device).query()
                suspect_at += _SUSPECT_SECONDS
            time.sleep(nap)
            nap = min(2 * nap, _LONGEST_NAP)
        arrived = iter(self._bits.view(f"f{self._bits.itemsize}").tolist())
        return [next(arrived) if value is None else value for value in self._known]


def _buffer_for(source: torch.Tensor, spare: deque[_Buffer]) -> _Buffer:
    with suppress(IndexError):
        host, bits = spare.popleft()
        if _is_filled(bits):
            return host, bits
        spare.append((host, bits))  # Nobody has waited for its last transfer, which is still on its way.
    with torch.inference_mode(False):  # Or it could not be reused outside that mode.
        host = torch.empty(len(source), dtype=source.dtype, device="cpu", pin_memory=source.is_cuda)
    return host, host.numpy().view(f"i{source.itemsize}")


def _is_filled(bits: np.ndarray) -> bool:
    return _ABSENT[bits.itemsize] not in bits.tolist()


def after_earlier_copies(device: torch.device) -> Transfer:
    """Arrives after all that CUDA's current stream on `device` has been given so far."""
    return Transfer([torch.zeros((), dtype=torch.float64, device=device)])
