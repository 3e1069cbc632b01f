"""Reads the NumPy values and OmegaConf configs of a .pth file as data, through stand-ins for what it names.

FastGen's files have both: its schedules compute with NumPy, and its optimizers get their betas from a config. To allow
the real classes would let a file set their inner state, from which NumPy takes flags and pointers on trust.
"""

import pickle
import re
import threading
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

_PLAIN_DTYPE = re.compile(r"[biufcSU][0-9]+")
# What torch allows is global, so one load's end would take it from another that is under way.
_LOADING = threading.Lock()


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        if not _PLAIN_DTYPE.fullmatch(code):
            raise pickle.UnpicklingError(f"it has NumPy values of the type {code!r:.20}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    value: Any

    def __init__(self, *_: Any) -> None:
        self.value = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, data = state
        stored = np.frombuffer(data, kind.dtype)
        if is_fortran:
            stored = stored.reshape(shape, order="F")
        else:
            stored = stored.reshape(shape)
        self.value = stored.astype(kind.dtype.newbyteorder("="))


class _Config:
    """A container or a single value of OmegaConf's. Its parent and its types are dropped."""

    value: Any = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.value = state.get("_content", state.get("_val"))


def _scalar(kind: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, kind.dtype).item()


def _no_bytes() -> bytes:
    return b""


def _plain_dict(_factory: Any = None) -> dict[Any, Any]:
    return {}


def _type_name() -> None:
    """For a type that is only mentioned, as a config mentions those of its keys and values."""
    raise pickle.UnpicklingError("it constructs a type that may only be mentioned")


_STAND_INS: list[Any] = [
    (_Dtype, "numpy.dtype"),
    # NumPy 2 renamed the package.
    *((_scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    *((_Array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    (_no_bytes, "builtins.bytes"),
    (_plain_dict, "collections.defaultdict"),
    (_Config, "omegaconf.listconfig.ListConfig"),
    (_Config, "omegaconf.dictconfig.DictConfig"),
    *((_Config, f"omegaconf.base.{name}") for name in ("Metadata", "ContainerMetadata")),
    *((_Config, f"omegaconf.nodes.{name}Node") for name in ("Any", "Boolean", "Integer", "Float", "String")),
    *((_type_name, f"builtins.{name}") for name in ("bool", "int", "float", "str", "list", "tuple", "dict")),
    *((_type_name, name) for name in ("numpy.ndarray", "typing.Any", "typing.List", "typing.Dict")),
]


def load_as_data(source: Path | BinaryIO, *, mapped: bool) -> Any:
    """`torch.load` with `weights_only`, on the CPU. NumPy's scalars become Python's, and configs lists and dicts."""
    with _LOADING, torch.serialization.safe_globals(_STAND_INS):
        content = torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    return _resolved(content, {})


def _resolved(value: Any, done: dict[int, tuple[Any, Any]]) -> Any:
    """`done` spares a second walk through what is shared. It holds each original, so that no id is used again."""
    if id(value) in done:
        return done[id(value)][1]
    if isinstance(value, _Array | _Config):
        return _resolved(value.value, done)
    if isinstance(value, _Dtype):
        return value.dtype
    if isinstance(value, dict):  # In place, since a state dict carries its `_metadata` as an attribute.
        done[id(value)] = value, value
        for key, item in value.items():
            value[key] = _resolved(item, done)
    elif isinstance(value, list):
        done[id(value)] = value, value
        value[:] = [_resolved(item, done) for item in value]
    elif type(value) is tuple:
        items = tuple(_resolved(item, done) for item in value)
        done[id(value)] = value, items
        return items
    return value
