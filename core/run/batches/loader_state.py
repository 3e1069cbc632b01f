"""What a loader carries from one epoch to the next: generators, counters, and lists that it shuffles in place."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.generators import generators_within
from milepost.core.checkpoint.reach import has_state, within
from milepost.core.checkpoint.state import capture_object, load_object
from milepost.core.errors import StateError

MAX_ORDER_BYTES = 64 << 20  # A larger array is data, and no order of samples.
MAX_NESTED_ITEMS = 10_000


class Noted(NamedTuple):
    value: Any
    digest: int


class _Attribute(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


def note_attributes(loader: Any, *, of_dataset: bool = False) -> dict[str, Noted]:
    noted = {}
    for key, attribute in _attributes(loader):
        if of_dataset and "dataset" not in key.split("."):
            continue
        with suppress(StateError):  # No checkpoint can hold it.
            value = attribute.read()
            digest = state_digest(value)
            noted[key] = Noted(copy.deepcopy(value), digest)
    return noted


def set_attributes(loader: Any, values: Mapping[str, Any]) -> None:
    if not values:
        return
    for key, attribute in list(_attributes(loader)):
        if key in values:
            attribute.write(copy.deepcopy(values[key]))


def counters_of(dataset: Any) -> dict[str, tuple[Any, str]]:
    """Its integers, such as an epoch, each by its holder and its name there."""
    return {
        f"{path}.{name}": (holder, name)
        for path, holder in within(dataset)
        if _gives_data(holder)
        for name, value in vars(holder).items()
        if type(value) is int
    }


def _gives_data(holder: Any) -> bool:
    kind = type(holder)
    has_items = hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")
    return has_items and hasattr(holder, "__dict__") and not isinstance(holder, nn.Module | torch.Tensor | type)


def _attributes(loader: Any) -> Iterator[tuple[str, _Attribute]]:
    for path, generator in generators_within(loader).items():
        yield path, _of_object(generator)
    stateful: list[str] = []
    for path, holder in within(loader):
        if any(f"{path}.".startswith(outer) for outer in stateful):  # Its parts are its own business.
            continue
        if not _gives_data(holder) or "_iterator" in path.split("."):
            continue
        if isinstance(holder, DataLoader):
            names = [name for name in vars(holder) if name == "iteration"]  # Accelerate counts the epochs there.
        elif has_state(holder):
            stateful.append(f"{path}.".lstrip("."))
            if not is_hugging_faces(holder):
                yield path, _of_object(holder)
            continue
        else:
            may_shuffle = hasattr(type(holder), "__iter__") and not is_stock(holder)
            names = [name for name, one in vars(holder).items() if type(one) is int or (may_shuffle and _is_order(one))]
        for name in names:
            yield f"{path}.{name}", _Attribute(partial(_read, holder, name), partial(_write, holder, name))


def is_stock(part: Any) -> bool:
    """Whether it is one of the samplers or data sets whose habits are known."""
    return type(part).__module__.startswith(("torch.", "torchdata.", "accelerate."))


def is_hugging_faces(stream: Any) -> bool:
    """Its state is that of its last pass, and once that is loaded, every later pass of the same epoch begins there."""
    return "_starting_state_dict" in getattr(stream, "__dict__", ())


def _of_object(target: Any) -> _Attribute:
    return _Attribute(partial(capture_object, target), partial(load_object, target))


def _is_order(value: Any) -> bool:
    if type(value) in (np.ndarray, torch.Tensor):
        return value.nbytes <= MAX_ORDER_BYTES
    if type(value) is not list:
        return False
    if _is_flat(value):
        return 8 * len(value) <= MAX_ORDER_BYTES
    return len(value) <= MAX_NESTED_ITEMS and not any(isinstance(one, torch.Tensor | np.ndarray) for one in value)


def _is_flat(items: list[Any]) -> bool:
    return set(map(type, items)) == {int}


def _read(holder: Any, name: str) -> Any:
    value = vars(holder)[name]
    if type(value) is list and _is_flat(value):
        return np.array(value)  # A checkpoint holds that far more cheaply.
    return value


def _write(holder: Any, name: str, value: Any) -> None:
    old = vars(holder)[name]
    if type(old) is list:
        old[:] = value.tolist() if isinstance(value, np.ndarray) else value
    elif isinstance(old, torch.Tensor):
        vars(holder)[name] = value.to(old.device)
    else:
        vars(holder)[name] = value
