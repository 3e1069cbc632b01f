"""Reading JSON that a person may have written, with errors that name the slip."""

import json
from collections.abc import Callable, Iterable
from typing import Any


def load_json(text: str | bytes, parse_float: Callable[[str], Any] = float) -> Any:
    """None for an empty text. Raises ValueError, also for a key that is there twice."""
    try:
        return json.loads(text, object_pairs_hook=_unique, parse_float=parse_float)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return None
        raise ValueError(f"{_slip(error)} (line {error.lineno}, column {error.colno})") from None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key {key!r:.100} is set twice")
        values[key] = value
    return values


def _slip(error: json.JSONDecodeError) -> str:
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos :]
    if not after:
        return "it ends too early"
    if after.startswith("\xa0"):
        return "JSON allows no no-break spaces"
    if after.startswith(("//", "/*", "#")):
        return "JSON allows no comments"
    if after.startswith(("]", "}")) and before.endswith(","):
        return "JSON allows no comma before a closing bracket"
    if after.startswith("```"):
        return "remove the ``` lines around the JSON"
    if after.startswith(("'", "True", "False", "None")):
        return "JSON needs double quotes, and true, false and null in lower case"
    return error.msg
