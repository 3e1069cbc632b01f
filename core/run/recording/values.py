"""Turning logged values into float64, without ever making a step wait for a GPU."""

import numbers
import warnings
from collections.abc import Callable, Mapping, Set
from typing import Any

import numpy as np
import torch

from milepost.core.errors import UsageError
from milepost.core.media.image import is_picture
from milepost.core.media.medium import media_in
from milepost.core.run.recording.nesting import flat_metrics
from milepost.core.store.names import check_metric_name
from milepost.core.transfer import widest_float

MAX_STEP = 2**63 - 2  # A journal's steps have 64 bits, and readers count one past the last.
_FLOATS = frozenset([float])

Scalar = float | torch.Tensor  # A tensor is a private float64 copy that is still on its GPU.


class NotScalarError(UsageError, TypeError):
    """A logged value is not one real number."""


def scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, torch.Tensor):
        if value.numel() == 1 and not value.is_complex():
            if not value.is_cpu:
                return value.detach().to(widest_float(value), copy=True).reshape(())
            return float(value.item())
    elif isinstance(value, np.ndarray | np.generic):
        if value.size == 1 and value.dtype.kind in "biuf":
            return float(value.item())
    elif isinstance(value, numbers.Real):
        return float(value)
    shape = ""
    if isinstance(value, torch.Tensor | np.ndarray):
        shape = f" of shape {tuple(value.shape)} and dtype {value.dtype}"
    raise NotScalarError(
        f"cannot log {name!r}: it is a {type(value).__name__}{shape}, not one real number{_advice(value)}"
    )


def kept(name: str, value: Any) -> Any:
    """A number or a list of media, which does not change with the script's own value."""
    check_metric_name(name)
    return media_in(value) or scalar(name, value)


def are_known_floats(values: Mapping[str, Any], checked: Set[str]) -> bool:
    """The usual case: all names are among those that have been `checked`, and no value needs converting."""
    return type(values) is dict and values.keys() <= checked and _FLOATS.issuperset(map(type, values.values()))


def kept_values(values: Mapping[str, Any], checked: Set[str] = frozenset()) -> dict[str, Any]:
    """All that `log` was given, flat and checked."""
    if are_known_floats(values, checked):
        return dict(values)
    return {name: kept(name, value) for name, value in flat_metrics(values).items()}


def checked_step(step: Any) -> int:
    """A counter that is kept in a tensor or a float will do, if it is whole."""
    number = step
    if isinstance(step, torch.Tensor | np.ndarray) and step.reshape(-1).shape == (1,):
        number = step.item()
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 <= float(number) <= MAX_STEP:
        raise UsageError(f"step takes a whole number from 0 on, not {step!r:.80}")
    if number % 1:
        raise UsageError(f"step takes a whole number, not {step!r:.80}. Log a fraction as a curve, and plot against it")
    return min(int(number), MAX_STEP)  # type: ignore[call-overload]


def _advice(value: Any) -> str:
    if isinstance(value, str):
        return ". To log a text, wrap it in milepost.Text"
    if is_picture(value):
        return ". To log a picture, wrap it in milepost.Image"
    if isinstance(value, torch.Tensor | np.ndarray | list | tuple):
        return ". Reduce it to one, or wrap it in milepost.Histogram or milepost.Image"
    return ""


@torch._disable_dynamo  # `torch.compiler.disable` would import the compiler now, which takes seconds.
def uncompiled(log: Callable[..., None], *arguments: Any) -> None:
    """Call `log` between two graphs of compiled code. Traced, it would be compiled anew for every step's number."""
    log(*arguments)


def is_only_captured() -> bool:
    """Whether CUDA is capturing a graph. Its kernels do not run then, so a tensor has no value to log."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return False
    warnings.warn(
        "a tensor that is logged while a CUDA graph is captured has no value yet, and makes no point. "
        "Log the graph's output after each `graph.replay()`",
        stacklevel=1,
    )
    return True
