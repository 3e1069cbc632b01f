"""Splits state into a JSON tree and the arrays that the tree refers to. decode.py is the inverse.

A node is a JSON scalar, a reference `{"array": n}`, or `[tag, ...]`.
"""

import json
import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from operator import mul
from pathlib import PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any

import numpy as np
import torch

from milepost.core.checkpoint.shards import chunk_of, is_sharded, local
from milepost.core.errors import StateError
from milepost.core.store.checkpoints.checkpoint_file import MAX_ARRAYS, MAX_DEPTH, MAX_MANIFEST_BYTES

KeyPath = tuple[Any, ...]

FACTORIES = (bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset, OrderedDict, Counter, deque)
PATHS = (PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)
SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_INLINE_BYTES = 4096


@dataclass(frozen=True)
class Leaf:
    """A live array, its record in the manifest, and every place where the state holds it."""

    value: torch.Tensor | np.ndarray
    record: dict[str, Any]
    paths: list[KeyPath]
    is_passing: bool = False  # Whether no later save is expected to copy it, so that no buffer should be kept.


def describe(path: KeyPath) -> str:
    """A key path as the user would type it."""
    return "state" + "".join([f"[{key_text(key)}]" for key in path])


def key_text(key: object) -> str:
    """A key's repr, cut to a readable length."""
    try:
        return repr(key)[:200]
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return f"<{type(key).__name__}>"


def short_name(value: torch.dtype | torch.layout) -> str:
    """'float32' for torch.float32."""
    return str(value).removeprefix("torch.")


def encode(state: Mapping[Any, Any]) -> tuple[Any, list[Leaf]]:
    """The tree of `state`, which shares nothing with it, and its arrays, which are not copied."""
    if not isinstance(state, Mapping):
        raise StateError(f"the state must be a mapping of names to values, not a {type(state).__name__}")
    encoder = _Encoder()
    if not isinstance(state, dict):
        state = dict(state)
    tree = encoder.node(state, ())
    if len(encoder.leaves) > MAX_ARRAYS:
        raise StateError(f"the state has {len(encoder.leaves)} arrays; a checkpoint holds at most {MAX_ARRAYS}")
    return tree, encoder.leaves


def manifest_bytes(tree: Any, records: list[dict[str, Any]], meta: Mapping[str, Any]) -> bytes:
    """The manifest as it is stored."""
    try:
        text = json.dumps({"meta": dict(meta), "trees": {"state": tree}, "arrays": records}, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise StateError(f"a checkpoint's meta must be plain JSON: {error}") from error
    if len(text) > MAX_MANIFEST_BYTES:
        raise StateError(
            f"the state's plain values take {len(text) >> 20} MiB, and a checkpoint holds at most "
            f"{MAX_MANIFEST_BYTES >> 20} MiB of them. Keep long sequences in tensors or NumPy arrays."
        )
    return text.encode()


def check_storable(state: Mapping[Any, Any]) -> None:
    """Raise the StateError that saving `state` would raise."""
    tree, leaves = encode(state)
    manifest_bytes(tree, [leaf.record for leaf in leaves], {})


def is_storable(value: Any) -> bool:
    try:
        encode({"": value})
    except StateError:
        return False
    return True


def _refusal(path: KeyPath, what: str) -> StateError:
    return StateError(
        f"cannot store {describe(path)}: it is {what}. A checkpoint holds tensors, NumPy values, and Python's "
        "plain values and containers; convert it in state_dict(), or keep it in milepost.Values(allow_pickle=True)."
    )


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


@lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether the strides only reorder the axes, leaving neither holes nor overlaps."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return expected > 0


class _Encoder:
    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self._numbers: dict[object, int] = {}
        self._open: set[int] = set()

    def node(self, value: Any, path: KeyPath, in_key: bool = False) -> Any:
        # Types are matched exactly, because a subclass would come back as something else.
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            if -(1 << 63) <= value < 1 << 64:
                return value
            return ["int", hex(value)]
        if kind is float:
            if math.isfinite(value):
                return value
            return ["float", struct.pack(">d", value).hex()]
        if kind is str:
            # JSON would join two lone surrogates into one character.
            if value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value):
                return value
            return ["str", value.encode("utf-8", "surrogatepass").hex()]
        if kind in (torch.Tensor, torch.nn.Parameter):
            if in_key:
                raise _refusal(path, "a container with a tensor as a key or set member")
            return [kind.__name__, *self._tensor(value, path)]
        if is_sharded(value) and not in_key:
            return ["Tensor", False, self._shard(value, path)]
        if kind in (dict, OrderedDict, Counter, defaultdict, list, tuple, set, frozenset, deque):
            if id(value) in self._open:
                raise _refusal(path, f"a {kind.__name__} that contains itself")
            if len(self._open) >= MAX_DEPTH:
                raise _refusal(path, f"a {kind.__name__} nested more than {MAX_DEPTH} deep")
            self._open.add(id(value))
            if isinstance(value, dict):
                parts = self._mapping(value, path)
            else:
                parts = self._collection(value, path, in_key)
            self._open.remove(id(value))
            return [kind.__name__, *parts]
        if kind in (bytes, bytearray):
            if in_key or len(value) <= _INLINE_BYTES:
                return [kind.__name__, value.hex()]
            return [kind.__name__, self._ndarray(np.frombuffer(value, np.uint8), path)]
        if kind is np.ndarray:
            return ["ndarray", self._numpy_dtype(value, path), self._ndarray(value, path)]
        if kind in (np.str_, np.bytes_):
            return [kind.__name__, self.node(value[:], path, in_key=True)]
        if isinstance(value, np.generic) and kind is value.dtype.type:
            return ["scalar", self._numpy_dtype(value, path), value.tobytes().hex()]
        if kind is complex:
            return ["complex", self.node(value.real, path), self.node(value.imag, path)]
        if kind is torch.Size:
            return ["Size", *value]
        if kind is torch.dtype:
            return ["dtype", short_name(value)]
        if kind is torch.device or kind in PATHS:
            return [kind.__name__, self.node(str(value), path)]
        raise _refusal(path, f"a {_type_name(value)}")

    def _mapping(self, value: dict[Any, Any], path: KeyPath) -> list[Any]:
        items = []
        for key, item in value.items():
            inner = (*path, key)
            items.append(["item", self.node(key, inner, in_key=True), self.node(item, inner)])
        if isinstance(value, defaultdict):
            factory: Any = value.default_factory
            if factory is not None and factory not in FACTORIES:
                raise _refusal(path, f"a defaultdict whose factory {factory!r} is not a builtin type")
            return [items, factory and factory.__name__]
        if hasattr(value, "_metadata"):  # Modules keep their versions there.
            return [items, self.node(value._metadata, (*path, "_metadata"))]
        return [items]

    def _collection(self, value: Any, path: KeyPath, in_key: bool) -> list[Any]:
        if isinstance(value, set | frozenset):  # Sorted, since their own order differs from process to process.
            return sorted((self.node(item, path, in_key=True) for item in value), key=json.dumps)
        items = [self.node(item, (*path, position), in_key) for position, item in enumerate(value)]
        if isinstance(value, deque):
            return [value.maxlen, *items]
        return items

    def _tensor(self, value: torch.Tensor, path: KeyPath) -> list[Any]:
        if value.layout is torch.strided and not (value.is_meta or value.is_nested or value.is_quantized):
            tensor = value.detach() if value.requires_grad else value
            return [value.requires_grad, self._dense(tensor, path)]
        if value.is_meta:
            raise _refusal(path, "a meta tensor")
        if value.is_nested:
            raise _refusal(path, "a nested tensor")
        if not (value.is_quantized or value.layout in SPARSE_PARTS):
            raise _refusal(path, f"a {short_name(value.layout)} tensor")
        tensor = value.detach()
        shape = list(value.shape)
        body: Any
        scheme: list[Any]
        if tensor.layout in SPARSE_PARTS:
            names = SPARSE_PARTS[tensor.layout]
            parts = [self._dense(getattr(tensor, name)(), (*path, name.lstrip("_"))) for name in names]
            body = ["sparse", short_name(tensor.layout), shape, tensor.is_sparse and tensor.is_coalesced(), *parts]
        else:
            if tensor.qscheme() == torch.per_tensor_affine:
                scheme = [tensor.q_scale(), tensor.q_zero_point(), None]
            else:
                scales = tensor.q_per_channel_scales()
                zeros = tensor.q_per_channel_zero_points()
                scheme = [scales, zeros, tensor.q_per_channel_axis()]
            named = zip(("int_repr", "scale", "zero_point", "axis"), (tensor.int_repr(), *scheme), strict=True)
            body = ["quantized", short_name(tensor.dtype), shape, *(self.node(v, (*path, k)) for k, v in named)]
        return [value.requires_grad, body]

    def _shard(self, tensor: Any, path: KeyPath) -> dict[str, int]:
        if any(placement.is_partial() for placement in tensor.placements):
            raise _refusal(path, "a DTensor that has not been reduced")
        reference = self._dense(local(tensor), path)
        self.leaves[reference["array"]].record["shard"] = {"shape": tuple(tensor.shape), "offset": chunk_of(tensor)[0]}
        return reference

    def _dense(self, tensor: torch.Tensor, path: KeyPath) -> dict[str, int]:
        shape = tuple(tensor.shape)
        strides = tensor.stride()
        last = tensor.storage_offset() + sum(map(mul, shape, strides)) - sum(strides)
        if tensor.numel() and (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise _refusal(path, "a tensor whose storage has been freed or cut short")  # A copy could crash.
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, shape, strides, tensor.is_conj(), tensor.is_neg())
        identity = view if tensor.numel() else id(tensor)  # Empty tensors have no address to be told apart by.
        return self._leaf(tensor, identity, short_name(tensor.dtype), strides, path)

    def _ndarray(self, array: np.ndarray, path: KeyPath) -> dict[str, int]:
        strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
        return self._leaf(array, id(array), array.dtype.str, strides, path)

    def _numpy_dtype(self, value: np.ndarray | np.generic, path: KeyPath) -> Any:
        dtype = value.dtype
        if dtype.hasobject or dtype.isbuiltin == 2:
            raise _refusal(path, f"a {_type_name(value)} of dtype {dtype}")
        try:
            if dtype.names is None:
                return self.node(dtype.str, path)
            return self.node(dtype.descr, path)
        except ValueError as error:
            raise _refusal(path, f"a {_type_name(value)} of dtype {dtype} ({error})") from error

    def _leaf(
        self, value: torch.Tensor | np.ndarray, identity: object, dtype: str, strides: tuple[int, ...], path: KeyPath
    ) -> dict[str, int]:
        number = self._numbers.setdefault(identity, len(self.leaves))
        if number == len(self.leaves):
            shape = tuple(value.shape)
            record: dict[str, Any] = {"name": describe(path), "dtype": dtype, "shape": shape, "strides": None}
            if dense_strides(shape, strides) and min(strides, default=0) >= 0:
                record["strides"] = strides
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                record["device"] = str(value.device)
            self.leaves.append(Leaf(value, record, []))
        self.leaves[number].paths.append(path)
        return {"array": number}
