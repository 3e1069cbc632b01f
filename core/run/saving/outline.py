"""An outline of some state: what in it could be a setting, small enough for every checkpoint to hold.

Plain values stand for themselves, and dicts and lists keep their form. Anything else is a pair of its digest and
whether it looks drawn at random. What is certainly no setting is left out of a dict, and is `NO_SETTING` in a list.
"""

import time
from collections import Counter, deque
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from milepost.core.checkpoint.deferred import Deferred
from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.reach import MAX_ITEMS
from milepost.core.store.volatile import is_volatile

NO_SETTING = ()

_MAX_ELEMENTS = 1 << 20  # A larger array holds data, and reading it would delay every launch.
_FEW = 64  # So many numbers can be judged one by one, and more by statistics.
_SAMPLE = 4096
_OF_GROUPS = ("params", "param_names", "fused", "foreach", "capturable")
_OF_NORMS = ("running_mean", "running_var", "num_batches_tracked")  # They belong to the weights, even when frozen.


def outline(value: Any, parameters: Collection[int] = ()) -> Any:
    """`parameters` has the addresses of the modules' parameters, which a state dict shows as plain tensors."""
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if isinstance(value, torch.Tensor):
        return _of_tensor(value, parameters)
    if isinstance(value, np.ndarray):
        return _of_array(value)
    if isinstance(value, PurePath):
        return str(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str) and len(value) <= MAX_ITEMS:
        return value
    if isinstance(value, list | tuple | deque):
        return _of_sequence(value, parameters)
    if isinstance(value, dict) and not isinstance(value, Counter):
        return _of_dict(value, parameters)
    if is_plain(value):
        return state_digest(value), False
    return NO_SETTING


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple | deque | set | frozenset):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str)


def looks_drawn(leaf: Any) -> bool:
    """Whether a leaf of an outline is like what a generator or a clock gives, and unlike what a person writes."""
    if isinstance(leaf, tuple):
        return bool(leaf[1])
    if isinstance(leaf, str):
        return sum(map(str.isdigit, leaf)) >= 5
    if isinstance(leaf, float) and is_float32(leaf):
        return _digits(str(np.float32(leaf))) >= 6
    if isinstance(leaf, float):
        return _digits(f"{leaf:.13g}") >= 9  # Not all 17, since 3 * 0.1 is as good as written.
    return isinstance(leaf, int) and (abs(leaf) >= 1 << 64 or _digits(str(leaf)) >= 9)


def is_float32(number: float) -> bool:
    return abs(number) < 1e38 and float(np.float32(number)) == number


def _digits(number: str) -> int:
    return len(number.partition("e")[0].replace(".", "").strip("-0"))


def _of_dict(value: dict[Any, Any], parameters: Collection[int]) -> Any:
    if "bit_generator" in value:  # The state of a NumPy generator.
        return NO_SETTING
    if len(value) > MAX_ITEMS and is_plain(value):
        return state_digest(value), True
    is_group = is_parameter_group(value)
    found = {}
    for key, item in value.items():
        if (is_group and key in _OF_GROUPS) or str(key).endswith(_OF_NORMS) or key == "_restoring":
            continue
        leaf = outline(item, parameters)
        if leaf != NO_SETTING and not _is_clock_reading(leaf, str(key)):
            found[key] = leaf
    return found


def is_parameter_group(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("params"), list)):
        return False
    return all(isinstance(number, int) for number in value["params"])  # An average may keep its tensors there.


def has_volatile_name(name: str) -> bool:
    return is_volatile(name) and not name.startswith("eta_m")  # `eta_min` and `eta_max` are rates.


def _is_clock_reading(leaf: Any, name: str) -> bool:
    if not (isinstance(leaf, int | float) and looks_drawn(leaf)):
        return False
    return has_volatile_name(name) or any(max(now - 3600, 60) < leaf <= now for now in (time.time(), time.monotonic()))


def _of_sequence(value: Any, parameters: Collection[int]) -> Any:
    kinds = set(map(type, value))
    is_long = len(value) > MAX_ITEMS
    if (kinds == {int} and len(value) > 4) or (kinds <= {int, float} and is_long):  # It may be a shuffled order.
        return _of_array(np.array(value))
    if is_long:
        return NO_SETTING
    return [outline(item, parameters) for item in value]


def _of_tensor(tensor: torch.Tensor, parameters: Collection[int]) -> Any:
    if tensor.numel() > _MAX_ELEMENTS:
        return NO_SETTING
    if isinstance(tensor, Deferred):
        tensor = tensor.clone()
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_quantized:
        return NO_SETTING
    if tensor.requires_grad or tensor.is_complex() or tensor.data_ptr() in parameters:
        return NO_SETTING
    if tensor.is_floating_point() and tensor.itemsize < 4:  # NumPy lacks most of these.
        tensor = tensor.float()
    # A copy, since numpy() would leave the live tensor's storage unresizable for good.
    return _of_array(tensor.to("cpu", copy=True).numpy())


def _of_array(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biuf" or not 0 < array.size <= _MAX_ELEMENTS:
        return NO_SETTING
    if array.size == 1:
        return array.item() if array.itemsize <= 8 else NO_SETTING
    is_noise = not _has_pattern(array)
    if is_noise and array.size > _FEW:
        return NO_SETTING
    return state_digest(np.ascontiguousarray(array, np.float64)), is_noise


def _has_pattern(array: np.ndarray) -> bool:
    """Whether it is constant, sorted, smooth, or a few round numbers."""
    array = array.squeeze()
    side = max(round(_SAMPLE ** (1 / array.ndim)), 2)
    with np.errstate(all="ignore"):
        corner = np.nan_to_num(array[(slice(side),) * array.ndim].astype(np.float64), posinf=1e30, neginf=-1e30)
        rises = np.diff(corner.ravel())
        if not rises.any() or (array.size > 4 and (rises.min() >= 0 or rises.max() <= 0)):
            return True
        if array.size > _FEW:  # Between independent numbers, the mean square of a step is twice their variance.
            return any(0 < np.mean(np.diff(corner, axis=axis) ** 2) < corner.var() / 2 for axis in range(corner.ndim))
    numbers = array.ravel().tolist()
    is_mask = set(numbers) <= {-1, 0, 1}
    return array.dtype.kind == "f" and not is_mask and not any(map(looks_drawn, numbers))
