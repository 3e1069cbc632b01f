"""Turning raw config values into typed ones, with errors that name the key."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from milepost.core.errors import UsageError, suggest
from milepost.core.store.plain_data.redaction import redact_data

_Model = TypeVar("_Model", bound=BaseModel)
_UNION_MEMBER = re.compile(r"bool|int|float|str|.*\[.*")  # Pydantic puts the type that it tried among the keys.

# Says where a dotted key was set, such as " (in my.yaml)".
Origins = Callable[[str], str]


def validated(
    model: type[_Model],
    values: Mapping[str, Any],
    prefix: str = "",
    origin: Origins = lambda key: "",
    other_keys: Sequence[str] = (),
) -> _Model:
    """`other_keys` are valid too, but were taken out of `values` before."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        keys = [*dotted_keys(model), *other_keys]
        problems = error.errors()[:10]
        lines = dict.fromkeys(_describe(keys, problem, prefix, origin) for problem in problems)
        concerned = [key for problem in problems for key in _keys_in_conflict(problem, prefix)]
        raise UsageError("\n".join(lines), keys=concerned) from None


def _keys_in_conflict(problem: Any, prefix: str) -> list[str]:
    """Pydantic knows only the group whose validator refused a combination. The refusal knows the keys within it."""
    refusal = problem.get("ctx", {}).get("error")
    if not isinstance(refusal, UsageError):
        return []
    group = "".join(f"{part}." for part in problem["loc"])
    return [prefix + group + key for key in refusal.keys]


def _describe(keys: list[str], problem: Any, prefix: str, origin: Origins) -> str:
    path = [str(part) for part in problem["loc"]]
    if problem["type"] != "extra_forbidden":
        path = [part for part in path if not _UNION_MEMBER.fullmatch(part)]
    key = prefix + ".".join(path)
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r:.200}{origin(key)}.{_nearest(keys, path, prefix)}"
    if problem["type"] == "missing":
        return f"{key}{origin(key)} needs a value"
    if problem["type"] in ("model_type", "dict_type"):
        message = "this is a group of keys, not a value"
    elif problem["type"] in ("tuple_type", "list_type"):
        message = "input should be a list, in square brackets"
    elif isinstance(problem["input"], Mapping) and problem["type"] == "value_error":
        if not path:
            return message
        return f"{key}{origin(key)}: {message}"
    [shown] = redact_data({key: problem["input"]}).values()
    return f"{key}={shown!r:.100}{origin(key)}: {message[0].lower()}{message[1:]}"


def _nearest(keys: list[str], path: list[str], prefix: str) -> str:
    group = "".join(f"{part}." for part in path[:-1])
    siblings = [key.removeprefix(group) for key in keys if key.startswith(group) and "." not in key.removeprefix(group)]
    elsewhere = [prefix + key for key in keys if key.rpartition(".")[2] == path[-1]]
    if elsewhere:
        return f" Did you mean {' or '.join(map(repr, elsewhere[:3]))}?"
    return suggest(path[-1], siblings)


def dotted_keys(model: type[BaseModel], prefix: str = "", outer: tuple[type, ...] = ()) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + (field.alias or name))
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel) and kind not in outer:
                keys += dotted_keys(kind, f"{prefix}{name}.", (*outer, model))
    return keys
