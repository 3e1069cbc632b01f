"""Checking stored JSON against the annotations of the class that it stands for.

Not with pydantic, which the commands that only read would have to import just for this.
"""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

from milepost.core.errors import DamageError

MAX_DEPTH = 64
_MAX_NUMBER = 2**63 - 1
_LAST_SECOND = 2e11  # Dates end with the year 9999.


def check_fields(record: Any, kind: type, where: object, *, unchecked: str = "") -> dict[str, Any]:
    """`record`, if it has the fields of `kind`. A dataclass has no others, while a TypedDict may.

    No number may be negative, and no `float` too large to be a time. The caller checks the field `unchecked`.
    """
    if (problem := _problem(record, kind, unchecked)) is not None:
        raise DamageError(f"{where} is damaged: {problem}")
    return record


def _problem(record: Any, kind: type, unchecked: str = "") -> str | None:
    if not isinstance(record, dict):
        return f"a record is {record!r:.60}"
    tests, required = _fields(kind)
    if missing := required - record.keys():
        return f"the field {min(missing)!r} is missing"
    for name, value in record.items():
        if name not in tests and not is_typeddict(kind):
            return f"the field {name!r:.60} is unknown"
        if name != unchecked and not tests.get(name, _is_shallow)(value):
            return f"the field {name!r:.60} " + (f"cannot be {value!r:.100}" if _is_shallow(value) else "is too deep")
    return None


@cache
def _fields(kind: Any) -> tuple[dict[str, Callable[[Any], bool]], frozenset[str]]:
    tests = {name: _test(hint) for name, hint in get_type_hints(kind).items()}
    if is_typeddict(kind):
        return tests, kind.__required_keys__
    fields = dataclasses.fields(kind)
    return tests, frozenset(one.name for one in fields if one.default is one.default_factory is dataclasses.MISSING)


def _test(hint: Any) -> Callable[[Any], bool]:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return _is_shallow
    if hint is int:
        return lambda value: type(value) is int and 0 <= value <= _MAX_NUMBER
    if hint is float:
        return lambda value: type(value) in (int, float) and 0 <= value <= _LAST_SECOND
    if is_typeddict(hint) or dataclasses.is_dataclass(hint):
        return lambda value: _problem(value, hint) is None
    if origin is None and not issubclass(hint, tuple):
        return lambda value: type(value) is hint
    parts = [_test(part) for part in arguments or get_type_hints(hint).values()]
    if origin is UnionType:
        return lambda value: any(part(value) for part in parts)
    if hint == list[tuple[str, str]]:
        return _is_text_pairs
    if hint == list[str]:
        return lambda value: type(value) is list and _types(value) <= {str}
    if origin is list:
        return lambda value: type(value) is list and all(map(parts[0], value))
    if origin is dict and arguments[1] is Any:
        return lambda value: type(value) is dict and _is_shallow(value)
    if origin is dict:
        return lambda value: type(value) is dict and all(map(parts[1], value.values()))
    return lambda value: (
        type(value) is list
        and len(value) == len(parts)
        and all(part(item) for part, item in zip(parts, value, strict=True))
    )


def _types(values: Iterable[Any]) -> set[type]:
    return set(map(type, values))


def _is_text_pairs(value: Any) -> bool:
    """Without a Python call per pair: an attempt lists hundreds of sources, and `ls` reads thousands of attempts."""
    if type(value) is not list or not _types(value) <= {list}:
        return False
    return set(map(len, value)) <= {2} and _types(chain.from_iterable(value)) <= {str}


def _is_shallow(value: Any) -> bool:
    """Whether code that recurses through it is safe to."""
    level = [value]
    for _ in range(MAX_DEPTH):
        holders = _types(level) & {dict, list}
        if not holders:
            return True
        inner = [item.values() if type(item) is dict else item for item in level if type(item) in holders]
        level = list(chain.from_iterable(inner))
    return False
