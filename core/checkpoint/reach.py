"""Finding what an object holds: the generator of a sampler, or the optimizer inside a wrapper."""

import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from milepost.core.checkpoint.wrappers import plain_key

MAX_DEPTH = 8
MAX_OBJECTS = 10_000
MAX_ITEMS = 256  # A longer container holds data.

_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def within(target: Any) -> Iterator[tuple[str, Any]]:
    """`target` and the objects that its attributes lead to, nearest first, each with a path such as `sampler.rng`."""
    waiting = deque([("", target, 0)])
    seen = {id(target)}
    while waiting:
        path, found, depth = waiting.popleft()
        yield path, found
        if depth == MAX_DEPTH:
            continue
        for name, value in _held_by(found):
            if type(value) not in _PLAIN and id(value) not in seen and len(seen) < MAX_OBJECTS:
                seen.add(id(value))
                waiting.append((f"{path}.{name}".strip("."), value, depth + 1))


def has_state(target: Any) -> bool:
    kind = type(target)  # A config object may answer to any name, or raise what it likes.
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return True
    return isinstance(target, SimpleNamespace) and {"state_dict", "load_state_dict"} <= vars(target).keys()


def _held_by(target: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(target, torch.Tensor | np.ndarray | type | ModuleType):
        return
    if isinstance(target, nn.Module):  # Its layers cost no depth, and keep their names under any wrapper.
        for prefix, layer in target.named_modules():
            attributes = vars(layer)
            for name in sorted(attributes.keys() - _OF_EVERY_MODULE):
                if type(attributes[name]) not in _PLAIN:
                    yield plain_key(target, f"{prefix}.{name}".lstrip(".")), attributes[name]
    elif isinstance(target, list | tuple):
        if len(target) <= MAX_ITEMS:
            yield from enumerate(target)
    elif isinstance(target, dict):
        if len(target) <= MAX_ITEMS:
            yield from ((key, value) for key, value in list(target.items()) if isinstance(key, str | int))
    elif isinstance(target, MethodType):
        yield "self", target.__self__
    elif isinstance(target, partial):
        yield from (("func", target.func), *enumerate(target.args), *target.keywords.items())
    elif isinstance(target, FunctionType):
        for name, cell in zip(target.__code__.co_freevars, target.__closure__ or (), strict=True):
            if cell != type(cell)():  # A variable that is not assigned yet has an empty cell.
                yield name, cell.cell_contents
    elif isinstance(target, SimpleNamespace) or not _is_machinery(target):
        yield from list(getattr(target, "__dict__", {}).items())


def _is_machinery(target: Any) -> bool:
    """Loggers, threads and open runs lead to everything, and hold nothing that training depends on."""
    module = str(type(target).__module__)
    if module == "milepost.core.checkpoint.values":  # All that it holds is the script's.
        return False
    if "_accelerator_connector" in getattr(target, "__dict__", ()):  # Lightning's trainer, which its module refers to.
        return True
    package = module.partition(".")[0]
    return package == "milepost" or package in sys.stdlib_module_names
