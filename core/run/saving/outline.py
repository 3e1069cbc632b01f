"""An outline of some state: what in it could be a setting, small enough for every checkpoint to hold.

Plain values stand for themselves, and dicts and lists keep their form. An array or a long container is a tuple of its
digest. What is certainly no setting is left out of a dict, and is `NO_SETTING` in a list.
"""

from collections import Counter, deque
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from milepost.core.checkpoint.deferred import Deferred
from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.reach import MAX_ITEMS
from milepost.core.store.volatile import is_clock_reading

NO_SETTING = ()

_MAX_ELEMENTS = 1 << 20  # A larger array holds data, and reading it would delay every launch.
_OF_GROUPS = ("params", "param_names", "fused", "foreach", "capturable")
_OF_NORMS = ("running_mean", "running_var", "num_batches_tracked")  # They belong to the weights, even when frozen.


def outline(value: Any, parameters: Collection[int] = ()) -> Any:
    """`parameters` has the addresses of the modules' parameters, which a state dict shows as plain tensors."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _of_array(value, parameters)
    if isinstance(value, PurePath | str):
        return str(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict) and "bit_generator" in value:  # The state of a NumPy generator.
        return NO_SETTING
    if isinstance(value, dict) and not isinstance(value, Counter) and (len(value) <= MAX_ITEMS or not is_plain(value)):
        return _of_dict(value, parameters)
    if isinstance(value, list | tuple | deque) and len(value) <= MAX_ITEMS:
        return [outline(item, parameters) for item in value]
    if is_plain(value):
        return (state_digest(value),)
    return NO_SETTING


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple | deque | set | frozenset):
        return all(map(is_plain, value))
    return value is None or isinstance(value, int | float | str)


def is_parameter_group(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("params"), list)):
        return False
    return all(isinstance(number, int) for number in value["params"])  # An average may keep its tensors there.


def _of_dict(value: dict[Any, Any], parameters: Collection[int]) -> Any:
    is_group = is_parameter_group(value)
    found = {}
    for key, item in value.items():
        if (is_group and key in _OF_GROUPS) or str(key).endswith(_OF_NORMS) or key == "_restoring":
            continue
        leaf = outline(item, parameters)
        if leaf != NO_SETTING and not is_clock_reading(leaf):
            found[key] = leaf
    return found


def _of_array(array: Any, parameters: Collection[int]) -> Any:
    if not 0 < np.prod(array.shape) <= _MAX_ELEMENTS:
        return NO_SETTING
    if isinstance(array, Deferred):
        array = array.clone()
    if isinstance(array, torch.Tensor):
        is_ordinary = type(array) is torch.Tensor and array.layout is torch.strided and not array.is_quantized
        if not is_ordinary or array.requires_grad or array.data_ptr() in parameters:
            return NO_SETTING
        array = array.contiguous()
    if np.prod(array.shape) == 1 and is_plain(array.item()):
        return array.item()
    return (state_digest(array),)
