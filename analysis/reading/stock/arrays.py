"""The numbers in the bytes that jsonpickle wrote for a NumPy array or a torch tensor. Nothing is unpickled."""

import base64
import io
import json
import math
import pickletools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MAX_BYTES = 2**26
_MAX_ELEMENT_BYTES = 1024
# bfloat16 is the upper half of a float32, and NumPy has no type for it.
_STORAGES = {
    "torch BFloat16Storage": "<u2",
    "torch BoolStorage": "?",
    "torch ByteStorage": "u1",
    "torch CharStorage": "i1",
    "torch ComplexDoubleStorage": "<c16",
    "torch ComplexFloatStorage": "<c8",
    "torch DoubleStorage": "<f8",
    "torch FloatStorage": "<f4",
    "torch HalfStorage": "<f2",
    "torch IntStorage": "<i4",
    "torch LongStorage": "<i8",
    "torch ShortStorage": "<i2",
}
_NEWER_TYPES = {"torch.uint16": "<u2", "torch.uint32": "<u4", "torch.uint64": "<u8"}


def numpy_array(node: Mapping[str, Any]) -> np.ndarray:
    """jsonpickle writes up to 16 elements as a list, and compresses more. Raises ValueError or TypeError."""
    dtype = _dtype(node)
    if isinstance(node["values"], list):
        return np.array(node["values"], dtype, order=node.get("order", "C"))
    if dtype.hasobject:
        size = _MAX_BYTES
    else:
        size = math.prod(node["shape"]) * dtype.itemsize
    if not 0 < size <= _MAX_BYTES:
        raise ValueError("it is too large")
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(node["values"]), size)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if dtype.hasobject:
        return np.array(json.loads(data), object).reshape(node["shape"])
    return np.frombuffer(data, dtype).reshape(node["shape"], order=node.get("order", "C"))


def numpy_view(node: Mapping[str, Any], base: Mapping[str, Any]) -> np.ndarray:
    """A slice, a transpose or another shape of `base`."""
    memory = numpy_array(base)
    dtype = _dtype(node, memory.dtype.byteorder)
    if dtype.hasobject or memory.dtype.hasobject:
        raise ValueError("bytes must not be taken for the addresses of objects")
    return _view(memory.tobytes("A"), dtype, node.get("offset", 0), node["shape"], node.get("strides"))


def _dtype(node: Mapping[str, Any], order_of_base: Any = "=") -> np.dtype:
    """A view's byte order is relative to that of its base."""
    dtype: np.dtype = np.dtype(node["dtype"]).newbyteorder(order_of_base).newbyteorder(node.get("byteorder") or "|")
    if dtype.itemsize > _MAX_ELEMENT_BYTES:
        raise ValueError("its elements are too large")
    return dtype


def _view(data: bytes, dtype: np.dtype, offset: int, shape: Sequence[int], strides: Sequence[int] | None) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)
    if strides is not None:
        # In Python's integers, which cannot overflow as NumPy's own check can.
        reaches = [(side - 1) * stride for side, stride in zip(shape, strides, strict=True)]
        first = offset + sum(reach for reach in reaches if reach < 0)
        last = offset + sum(reach for reach in reaches if reach > 0)
        if first < 0 or last + dtype.itemsize > len(data):
            raise ValueError("it reaches beyond its memory")
    elif offset < 0:
        raise ValueError("it starts before its memory")
    return np.ndarray(shape, dtype, data, offset, strides)


def torch_array(storage: bytes, dtype: Any, offset: int, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """A view of a storage in `torch.save`'s old format: five pickles, the number of elements, and the elements."""
    stream = io.BytesIO(storage)
    # `genops` only lists a pickle's instructions, and stops at its end.
    names = [argument for _ in range(5) for code, argument, _ in pickletools.genops(stream) if code.name == "GLOBAL"]
    data = stream.read()[8:]
    if isinstance(dtype, str):
        element = np.dtype(_NEWER_TYPES[dtype])
    else:
        element = np.dtype(_STORAGES[str(names[0])])
    array = _view(data, element, offset * element.itemsize, shape, [one * element.itemsize for one in strides])
    if names[0] == "torch BFloat16Storage":
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return array
