"""Rebuilds state from a checkpoint's tree and arrays. Names in the file only ever select from fixed tables."""

import math
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from milepost.core.checkpoint.deferred import Deferred
from milepost.core.checkpoint.encode import FACTORIES, PATHS, SPARSE_PARTS, KeyPath, dense_strides, describe, short_name
from milepost.core.checkpoint.shards import read_part, whole_shape
from milepost.core.errors import NotFoundError, suggest
from milepost.core.store.checkpoints.checkpoint_file import MAPPING_TAGS, CheckpointFile, open_until, trusting_manifest
from milepost.core.store.checkpoints.holding import holding
from milepost.core.store.files import StrPath, refuse_url

DTYPES = {short_name(value): value for value in list(vars(torch).values()) if type(value) is torch.dtype}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_LAYOUTS = {short_name(layout): layout for layout in SPARSE_PARTS}
_FACTORIES: dict[str | None, Any] = {None: None, **{factory.__name__: factory for factory in FACTORIES}}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_VALUES: dict[str, Callable[..., Any]] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "str": lambda text: bytes.fromhex(text).decode("utf-8", "surrogatepass"),
    "complex": complex,
    "str_": np.str_,
    "bytes_": np.bytes_,
    "dtype": DTYPES.__getitem__,
    "device": torch.device,
    "deque": lambda maxlen, *items: deque(items, maxlen),
    **{kind.__name__: kind for kind in PATHS},
}
_PARALLEL_BYTES = 32 << 20


def load_checkpoint(path: StrPath, only: Sequence[Any] = ()) -> Any:
    """Read a checkpoint's state to the CPU, and verify it.

    Of a checkpoint that several ranks wrote, sharded tensors come whole, and all else is the first rank's.

    Args:
        path: The checkpoint's file or folder.
        only: A path of keys, such as `("model", "ema")`. Only that part is read and returned.
    """
    refuse_url(path, "a checkpoint")
    return load_share(path, {}, only)


def load_share(path: StrPath, places: Mapping[KeyPath, torch.Tensor], only: Sequence[Any] = ()) -> Any:
    """As `load_checkpoint`, with only this rank's share of sharded tensors.

    `places` are live DTensors. A tensor of the same shape at that path, or right below it, is cut in the same way.
    """
    with ExitStack() as closing:
        return StoredState(path, closing).load(only, places)


def checkpoint_keys(path: StrPath, under: Sequence[Any] = ()) -> list[Any]:
    """The keys of the state, or of the mapping under a path of keys, without reading an array."""
    with ExitStack() as closing:
        return StoredState(path, closing).keys(under)


class StoredState:
    """A rank's state, or the first rank's if it wrote none. The file stays open until `closing` ends."""

    def __init__(self, path: StrPath, closing: ExitStack, rank: int = 0) -> None:
        self._path = path
        first = open_until(closing, path)
        with trusting_manifest(path):
            if rank >= first.meta.get("world_size", 1):
                rank = 0
            self._file = first.peer(rank)
        if first.tensor_folder.is_dir():  # Pruning cannot take an open file away, but it can take those.
            closing.enter_context(holding(lambda: Path(path)))
        self._children: dict[KeyPath, dict[Any, Any]] = {}

    def keys(self, under: Sequence[Any] = ()) -> list[Any]:
        with trusting_manifest(self._path):
            return list(self._children_of(_key_path(under)))

    def tensor_paths(self, under: Sequence[Any] = ()) -> list[KeyPath]:
        with trusting_manifest(self._path):
            return [path for path, _ in _Decoder(self._file).tensors(self._find(_key_path(under)), _key_path(under))]

    def load(
        self,
        only: Sequence[Any] = (),
        places: Mapping[KeyPath, torch.Tensor] | None = None,
        deferred: Collection[KeyPath] = (),
    ) -> Any:
        """As `load_share`. The tensors at the paths `deferred` are verified too, but may come as `Deferred`."""
        with trusting_manifest(self._path):
            decoder = _Decoder(self._file)
            node = self._find(_key_path(only))
            uses = Counter(_references(node))  # An array is deferred only if all of its uses are.
            cuts = {}
            if places or deferred:
                for path, number in decoder.tensors(node, _key_path(only)):
                    like = places.get(path, places.get(path[:-1])) if places else None
                    if like is not None and like.shape == whole_shape(self._file.arrays[number]):
                        cuts[number] = like
                    if path in deferred:
                        uses[number] -= 1
            decoder.read(sorted(uses), cuts, {number for number, others in uses.items() if not others})
            try:
                return decoder.value(node)
            except RuntimeError as error:  # How torch refuses a device, a dtype or a shape.
                if "allocate" in str(error):  # A lack of memory must not pass for damage.
                    raise
                raise self._file.damage(f"torch cannot build its state: {error!s:.200}") from error

    def devices(self) -> dict[KeyPath, str]:
        """Where each tensor lay that was not on the CPU."""
        with trusting_manifest(self._path):
            arrays = self._file.arrays
            if not any("device" in record for record in arrays):
                return {}
            tensors = _Decoder(self._file).tensors(self._find(()), (), only_dense=False)
            return {path: str(arrays[number]["device"]) for path, number in tensors if "device" in arrays[number]}

    def _children_of(self, path: KeyPath) -> dict[Any, Any]:
        if path not in self._children:
            self._children[path] = _Decoder(self._file).children(self._find(path))
        return self._children[path]

    def _find(self, path: KeyPath) -> Any:
        if not path:
            return self._file.trees["state"]
        children = self._children_of(path[:-1])
        if path[-1] not in children:
            hint = suggest(str(path[-1]), map(str, children))
            raise NotFoundError(f"checkpoint {self._file.path} has no {describe(path)}.{hint}")
        return children[path[-1]]


def _key_path(keys: Sequence[Any]) -> KeyPath:
    return (keys,) if isinstance(keys, str) else tuple(keys)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers of the same width, which torch copies exactly and in any layout, whatever the dtype."""
    return tensor.view(INTEGERS.get(tensor.dtype.itemsize, tensor.dtype))


def _references(node: Any) -> Iterator[int]:
    if isinstance(node, dict):
        yield node["array"]
    elif isinstance(node, list):
        for part in node:
            if isinstance(part, list | dict):
                yield from _references(part)


def _stored_tensor(file: CheckpointFile, number: int) -> torch.Tensor:
    decoder = _Decoder(file)
    decoder.read_bytes([number])
    return decoder.value({"array": number})


def _joined_tensor(file: CheckpointFile, number: int) -> torch.Tensor:
    return read_part(file, number, None, _stored_tensor)


def _numpy_dtype(description: Any) -> np.dtype:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("a NumPy dtype holds objects")
    return dtype


class _Decoder:
    def __init__(self, file: CheckpointFile) -> None:
        self._file = file
        self._bytes: dict[int, torch.Tensor] = {}
        self._built: dict[object, Any] = {}

    def children(self, node: Any) -> dict[Any, Any]:
        if not (isinstance(node, list) and node[0] in MAPPING_TAGS):
            return {}
        return {self.value(key): item for _, key, item in node[1]}

    def tensors(self, node: Any, path: KeyPath, *, only_dense: bool = True) -> Iterator[tuple[KeyPath, int]]:
        """The tensors under `node`, each with the number of its array, or of the first of its arrays."""
        if not isinstance(node, list):
            return
        if node[0] in ("Tensor", "Parameter") and (isinstance(node[2], dict) or not only_dense):
            yield path, next(_references(node))
        items: Iterable[tuple[Any, Any]] = self.children(node).items()
        if node[0] in ("list", "tuple"):
            items = enumerate(node[1:])
        elif node[0] == "deque":  # Its `maxlen` comes first.
            items = enumerate(node[2:])
        for key, item in items:
            yield from self.tensors(item, (*path, key), only_dense=only_dense)

    def read(self, numbers: list[int], cuts: Mapping[int, torch.Tensor], deferred: Collection[int]) -> None:
        """`cuts` has the DTensor to follow for each array that is to be cut."""
        unread = []
        for number in numbers:
            is_shard = "shard" in self._file.arrays[number]
            if is_shard and number in deferred and number not in cuts:
                dtype = _joined_tensor(self._file, number).dtype  # Which verifies every part.
                self._built[number] = Deferred.of(self._file, number, dtype, _joined_tensor)
            elif is_shard or number in cuts:
                self._built[number] = read_part(self._file, number, cuts.get(number), _stored_tensor)
            elif number in deferred and self._file.size_of(number):
                self._built[number] = Deferred.of(self._file, number, self._dense_layout(number)[0], _stored_tensor)
                unread.append(number)
        self.read_bytes([number for number in numbers if number not in self._built], unread)

    def read_bytes(self, kept: Sequence[int], only_verified: Sequence[int] = ()) -> None:
        for number in kept:
            self._bytes[number] = torch.empty(self._file.size_of(number), dtype=torch.uint8, device="cpu")
        numbers = [*kept, *only_verified]
        targets = [self._bytes[number].numpy().data for number in kept] + [None] * len(only_verified)
        if sum(map(self._file.size_of, numbers)) < _PARALLEL_BYTES:
            list(map(self._file.read_array, numbers, targets))
        else:  # Reading, faulting pages in and hashing all release the GIL.
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(self._file.read_array, numbers, targets))

    def value(self, node: Any) -> Any:
        if isinstance(node, dict):
            return self._dense(node["array"])
        if not isinstance(node, list):
            return node
        tag, *parts = node
        if tag in MAPPING_TAGS:
            return self._mapping(tag, *parts)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag]([self.value(part) for part in parts])
        if tag in ("bytes", "bytearray"):
            data: bytes | memoryview
            if isinstance(parts[0], str):
                data = bytes.fromhex(parts[0])
            else:
                data = self._bytes[parts[0]["array"]].numpy().data
            return bytes(data) if tag == "bytes" else bytearray(data)
        if tag == "ndarray":
            return self._ndarray(_numpy_dtype(self.value(parts[0])), parts[1]["array"])
        if tag == "scalar":
            return np.ndarray((), _numpy_dtype(self.value(parts[0])), bytearray.fromhex(parts[1]))[()]
        if tag in ("Tensor", "Parameter"):
            return self._tensor(tag, *parts)
        return _VALUES[tag](*map(self.value, parts))

    def _mapping(self, tag: str, items: list[Any], extra: Any = None) -> dict[Any, Any]:
        values = {self.value(key): self.value(item) for _, key, item in items}
        if tag == "dict":
            return values
        if tag == "defaultdict":
            return defaultdict(_FACTORIES[extra], values)
        mapping: Any = OrderedDict(values) if tag == "OrderedDict" else Counter(values)
        if extra is not None:
            mapping._metadata = self.value(extra)
        return mapping

    def _tensor(self, tag: str, requires_grad: bool, body: Any) -> torch.Tensor:
        source = body["array"] if isinstance(body, dict) else id(body)
        identity = (tag, requires_grad, source)
        if identity not in self._built:
            if isinstance(body, dict):
                tensor = self._dense(body["array"])
            elif body[0] == "sparse":
                tensor = self._sparse(*body[1:])
            else:
                tensor = self._quantized(*body[1:])
            if isinstance(tensor, Deferred):
                return tensor
            if tag == "Parameter":
                tensor = torch.nn.Parameter(tensor, requires_grad)
            elif requires_grad:
                tensor = tensor.detach().requires_grad_()
            self._built[identity] = tensor
        return self._built[identity]

    def _layout(self, number: int, itemsize: int) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        record = self._file.arrays[number]
        shape = tuple(record["shape"])
        strides = None if record["strides"] is None else tuple(record["strides"])
        fits = min(shape, default=0) >= 0 and math.prod(shape) * itemsize == self._file.size_of(number)
        if not fits or (strides is not None and not dense_strides(shape, strides)):
            raise self._file.damage(f"the shape or strides of {record['name']} do not fit its bytes")
        return shape, strides

    def _dense_layout(self, number: int) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...] | None]:
        dtype = DTYPES[self._file.arrays[number]["dtype"]]
        if short_name(dtype).startswith(("qint", "quint")):  # torch cannot use these without a quantizer.
            raise ValueError(f"a dense array is {dtype}")
        return dtype, *self._layout(number, dtype.itemsize)

    def _dense(self, number: int) -> torch.Tensor:
        if number not in self._built:
            dtype, shape, strides = self._dense_layout(number)
            storage = self._bytes.pop(number).untyped_storage()
            tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(shape).detach()
            if strides is not None and strides != tensor.stride():
                logical = tensor
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
                as_bits(tensor).copy_(as_bits(logical))
            self._built[number] = tensor
        return self._built[number]

    def _ndarray(self, dtype: np.dtype, number: int) -> np.ndarray:
        if number not in self._built:
            shape, strides = self._layout(number, dtype.itemsize)
            logical = np.ndarray(shape, dtype, self._bytes.pop(number).numpy())
            array = np.zeros(shape, dtype)
            if strides is not None:
                wanted = tuple(stride * dtype.itemsize for stride in strides)
                if wanted != array.strides:
                    array = np.ndarray(shape, dtype, array, strides=wanted)
            array[...] = logical
            self._built[number] = array
        return self._built[number]

    def _sparse(self, layout: str, shape: list[int], coalesced: bool, *parts: Any) -> torch.Tensor:
        tensors = [self.value(part) for part in parts]
        # Unchecked indices would let a file make torch read and write out of bounds.
        options: dict[str, Any] = {"size": shape, "check_invariants": True, "device": "cpu"}
        try:
            if _LAYOUTS[layout] == torch.sparse_coo:
                return torch.sparse_coo_tensor(*tensors, is_coalesced=coalesced, **options)
            compressed, plain, values = (tensor.contiguous() for tensor in tensors)
            return torch.sparse_compressed_tensor(compressed, plain, values, layout=_LAYOUTS[layout], **options)
        except RuntimeError as error:
            raise self._file.damage(f"a sparse tensor is not valid: {error}") from error

    def _quantized(self, dtype: str, shape: list[int], *parts: Any) -> torch.Tensor:
        integers, scale, zero_point, axis = map(self.value, parts)
        if math.prod(shape) > 4 * integers.numel():  # The narrowest dtype packs four values into a byte.
            raise self._file.damage("the shape of a quantized tensor does not fit its bytes")
        options: dict[str, Any] = {"dtype": DTYPES[dtype], "device": "cpu"}
        if axis is None:
            tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, **options)
        else:
            tensor = torch._empty_per_channel_affine_quantized(
                shape, scales=scale, zero_points=zero_point, axis=axis, **options
            )
        storage = torch.empty(0, dtype=integers.dtype, device="cpu").set_(tensor.untyped_storage())
        storage[: integers.numel()] = integers.flatten()
        return tensor
