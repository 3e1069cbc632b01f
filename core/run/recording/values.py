"""Turning logged values into float64, without ever making a step wait for a GPU."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from milepost.core.errors import UsageError

Scalar = float | torch.Tensor  # A tensor is a private float64 copy that is still on its GPU.


class NotScalarError(UsageError, TypeError):
    """A logged value is not one real number."""


def scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            if not value.is_cpu:
                widest = torch.float32 if value.is_mps else torch.float64
                return value.detach().to(widest, copy=True).reshape(())
            return float(value.item())
    elif isinstance(value, np.ndarray | np.generic):
        if value.size == 1 and value.dtype.kind in "biuf":
            return float(value.item())
    elif isinstance(value, numbers.Real):
        return float(value)
    shape = (
        f" of shape {tuple(value.shape)} and dtype {value.dtype}"
        if isinstance(value, torch.Tensor | np.ndarray)
        else ""
    )
    raise NotScalarError(f"cannot log {name!r}: it is a {type(value).__name__}{shape}, not one real number")


def start_transfer(values: Sequence[Scalar]) -> Callable[[], list[float]]:
    """Start one copy to the host for all the tensors in `values`. The result waits for it, and gives plain floats."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    device = tensors[0].device
    if not all(tensor.is_cuda for tensor in tensors):
        return lambda: [float(value) for value in values]
    host = torch.stack([tensor.to(device) for tensor in tensors]).to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))

    def fetch() -> list[float]:
        arrived.synchronize()
        fetched = iter(host.tolist())
        return [next(fetched) if isinstance(value, torch.Tensor) else value for value in values]

    return fetch
