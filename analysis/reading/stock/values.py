"""The values that stock Sacred stored through jsonpickle, as plain data.

jsonpickle's own decoder would import and call whatever a record names. Here a name is only ever compared.
"""

import base64
import datetime
import json
import math
import uuid
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from milepost.analysis.reading.stock.arrays import numpy_array, numpy_view, torch_array

_MAX_EXPANDED = 5_000_000  # Values that references and arrays may add. A few bytes can stand for any number of them.
_KEY_PREFIX = "json://"
_SEQUENCES = ("py/tuple", "py/set", "py/iterator")
_BYTES: dict[str, Callable[[str], bytes]] = {"py/b64": base64.b64decode, "py/b85": base64.b85decode}
_UNEXPECTED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)

# Objects that are rebuilt from their arguments.
_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "builtins.frozenset": list,
    "builtins.range": lambda *bounds: str(range(*bounds)),
    "collections.Counter": dict,
    "datetime.timedelta": lambda *parts: str(datetime.timedelta(*parts)),
    "decimal.Decimal": float,
    "fractions.Fraction": lambda *parts: _fraction(*parts),
    "pathlib.PosixPath": lambda *parts: str(PurePosixPath(*parts)),
    "pathlib.PurePosixPath": lambda *parts: str(PurePosixPath(*parts)),
    "pathlib.PureWindowsPath": lambda *parts: str(PureWindowsPath(*parts)),
    "pathlib.WindowsPath": lambda *parts: str(PureWindowsPath(*parts)),
    "torch.Size": list,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "torch._utils._rebuild_parameter": lambda data, *rest: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: data,
}
_MOMENTS: dict[str, Any] = {
    "datetime.date": datetime.date,
    "datetime.datetime": datetime.datetime,
    "datetime.time": datetime.time,
}


class Decoder:
    """For the parts of one document. `targets` are the nodes that its `py/id`s stand for, where that is known."""

    def __init__(self, targets: Mapping[int, Any]) -> None:
        self._targets = targets
        self._following: set[int] = set()
        self._budget = _MAX_EXPANDED

    def plain(self, node: Any) -> Any:
        """What is not understood stays the dict that describes it."""
        if self._following:
            cost = len(node) // 8 + 1 if isinstance(node, str) else 1
            self._spend(cost)
        if node is None or isinstance(node, str | int | float):
            return node
        if isinstance(node, list):
            return [self.plain(item) for item in node]
        if not isinstance(node, dict):
            return str(node)  # One of MongoDB's own types.
        try:
            return self._untagged(node)
        except _UNEXPECTED:
            return self._members(node)

    def _untagged(self, node: dict[str, Any]) -> Any:
        if "py/object" in node:
            return self._object(node["py/object"], node)
        if len(node) != 1:
            return self._members(node)
        [(tag, content)] = node.items()
        if tag in _SEQUENCES or tag in ("py/bytea", "py/memoryview"):
            return self.plain(content)
        if tag in _BYTES:
            return str(_BYTES[tag](content))
        if tag in ("py/type", "py/function"):
            return str(content)
        if tag in ("py/mod", "py/repr"):
            return content.partition("/")[2]
        if tag == "py/id":
            return self._referenced(content)
        if tag == "py/reduce":
            return self._reduced(*content)
        return self._members(node)

    def _members(self, node: dict[str, Any]) -> dict[str, Any]:
        return {self.key(key): self.plain(item) for key, item in node.items()}

    def key(self, key: str) -> str:
        """A key that was no text becomes its text, as in our own configs."""
        if not key.startswith(_KEY_PREFIX):
            return key
        try:
            written = json.loads(key.removeprefix(_KEY_PREFIX))
        except ValueError:
            return key
        value = self.plain(written)
        if isinstance(value, list):
            value = tuple(value)
        return str(value)

    def _referenced(self, number: int) -> Any:
        if number in self._following or number not in self._targets:
            return {"py/id": number}  # It is part of what it stands for, or what it stands for is unknown.
        self._following.add(number)
        try:
            return self.plain(self._targets[number])
        finally:
            self._following.remove(number)

    def _object(self, name: str, node: dict[str, Any]) -> Any:
        if name.startswith("numpy."):
            return self._numpy(node)
        if name.startswith("pandas."):
            return self._table(name, node)
        if name in _MOMENTS:
            return str(_MOMENTS[name](base64.b64decode(node["__reduce__"][1][0]))) + self._zone(node["__reduce__"][1])
        if name == "uuid.UUID":
            return str(uuid.UUID(node["hex"]))
        if name == "builtins.complex":
            return str(complex(*node["py/newargs"]["py/tuple"]))
        if "py/seq" in node:
            return self.plain(node["py/seq"])
        members = self._members(node)
        if name in ("collections.defaultdict", "collections.OrderedDict") or name.startswith("sacred.config."):
            return {
                key: item for key, item in members.items() if key not in ("py/object", "default_factory", "__dict__")
            }
        if isinstance(members.get("py/state"), dict):
            members.update(members.pop("py/state"))
        return members

    def _numpy(self, node: dict[str, Any]) -> Any:
        if "value" in node:
            return self.plain(node["value"])
        if "shape" not in node or isinstance(node.get("values"), list):
            return self.plain(node.get("values", node["dtype"]))  # A small array, or a dtype.
        self._spend(math.prod(max(side, 1) for side in node["shape"]))
        if "base" not in node:
            return self.plain(numpy_array(node).tolist())
        return self.plain(numpy_view(node, self._resolved(node["base"])).tolist())

    def _resolved(self, node: dict[str, Any]) -> Any:
        return self._targets[node["py/id"]] if "py/id" in node else node

    def _zone(self, arguments: list[Any]) -> str:
        return "".join(f" {self.plain(zone)}" for zone in arguments[1:])

    def _table(self, name: str, node: dict[str, Any]) -> Any:
        """As `to_dict` gives it, which is how a tracked run stores a table."""
        if name.endswith(".Timestamp"):
            return str(node["meta"]["isoformat"])
        if name.endswith(".Series"):
            return dict(zip(map(str, self.plain(node["index"])), self.plain(node["values"]), strict=True))
        values = self.plain(json.loads(node["values"]))
        if not name.endswith(".DataFrame"):
            return values
        index = [str(label) for label in self.plain(json.loads(node["meta"]["index"]))]
        return {column: dict(zip(index, cells, strict=True)) for column, cells in values.items()}

    def _reduced(self, maker: Any, arguments: Any, state: Any = None, items: Any = None, pairs: Any = None) -> Any:
        """The five parts that `__reduce__` returns."""
        name = _named(maker)
        given = arguments["py/tuple"]
        if name == "torch._tensor._rebuild_from_type_v2":  # A subclass, or a tensor with attributes.
            return self._reduced(given[0], given[2])
        if name in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            return self._tensor(*given)
        values = self.plain(given)
        if pairs is not None:
            return {str(key): value for key, value in self.plain(pairs)}
        if items is not None:
            return self.plain(items)
        if name in _FROM_ARGUMENTS:
            return _FROM_ARGUMENTS[name](*values)
        if state is None:
            return f"{name}({', '.join(map(repr, values))})"  # Such as a member of an enum.
        described: dict[str, Any] = {"py/object": name}
        if values:
            described["py/newargs"] = values
        return described | _as_members(self.plain(state))

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        [(tag, text)] = self._resolved(storage)["py/reduce"][1]["py/tuple"][0].items()
        self._spend(math.prod(max(side, 1) for side in shape["py/tuple"]))
        # A type that is newer than typed storages follows `requires_grad` and the hooks.
        dtype = self.plain(rest[2]) if len(rest) > 2 else None
        array = torch_array(_BYTES[tag](text), dtype, offset, shape["py/tuple"], strides["py/tuple"])
        return self.plain(array.tolist())

    def _spend(self, values: int) -> None:
        if values > self._budget:
            raise ValueError(f"it stands for more than {_MAX_EXPANDED:,} values")
        self._budget -= values


def _named(maker: dict[str, str]) -> str:
    [name] = maker.values()
    return name.rpartition("/")[2].replace("pathlib._local.", "pathlib.")


def _as_members(state: Any) -> dict[str, Any]:
    return state if isinstance(state, dict) else {"py/state": state}


def _fraction(numerator: int | str, denominator: int | str = 1) -> float:
    if isinstance(numerator, str) and "/" in numerator:  # Before Python 3.11.
        numerator, denominator = numerator.split("/")
    return int(numerator) / int(denominator)
