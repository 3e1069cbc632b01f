"""Reading YAML, JSON and TOML config files, and values on the command line, as their authors meant them."""

import ast
import re
import tomllib
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.json_text import load_json
from milepost.core.store.files import refuse_url
from milepost.core.store.plain_data.plain import MAX_BYTES, MAX_DEPTH, to_plain
from milepost.experiments.launch.config_yaml import MAX_VALUES, Spelt, load_yaml

MAX_FILE_BYTES = 2**20
REQUESTS = ("resume", "fork", "replay")
_RUN_KEYS = ("name", *REQUESTS)
# These are names and paths: `name=1e3` or `tags: [1.10]` must not turn into something else.
_TEXT_KEY = re.compile(
    "|".join((*_RUN_KEYS, r"tags(\.\d+)?|notes|group", r"dataloader_train\.path|model\.teacher|trainer\.warm_start"))
)
_WORDS = {"true": True, "false": False, "null": None, "none": None}
# Python refuses to read one of 4,300 digits, and it would then pass for text.
_HUGE_INTEGER = re.compile(r"(?:^|[\s,:(\[])[-+]?[0-9]{4300,}+(?![^\s,)\]}])")
_TOML_SLIPS = {
    "`": "remove the ``` lines around the config",
    "\xa0": "TOML allows no no-break spaces",
    "\r": "TOML's lines end in LF or CRLF, not in CR",
}
_LONG_TOML_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")


def _spelt_float(text: str) -> Spelt:
    return Spelt(float(text), text)


def _load_toml(data: bytes) -> Any:
    text = data.decode("utf-8-sig")
    if _LONG_TOML_KEY.search(text):
        raise RecursionError  # tomllib's memory grows with the square of a key's length.
    try:
        return tomllib.loads(text, parse_float=_spelt_float)
    except tomllib.TOMLDecodeError as error:
        # It says where a key is set again, but not which.
        place = re.match(r"Cannot overwrite a value \(at (?:line (\d+)|end)", str(error))
        if place:
            line = text.split("\n")[int(place[1] or 0) - 1]
            key = re.match(r"""\s*([\w."' -]{1,100})=""", line)
            if key:
                raise ValueError(f"{error}: the key {key[1].strip()!r} is set twice") from None
        place = re.search(r"line (\d+), column (\d+)", str(error))
        if place:
            line = text.split("\n")[int(place[1]) - 1]
            character = line[int(place[2]) - 1 :][:1]
            if character in _TOML_SLIPS:
                raise ValueError(f"{error}: {_TOML_SLIPS[character]}") from None
        raise


_PARSERS: dict[str, Callable[[bytes], Any]] = {
    ".yaml": load_yaml,
    ".yml": load_yaml,
    ".json": lambda data: load_json(data, _spelt_float),
    ".toml": _load_toml,
}


def is_config_file(name: str) -> bool:
    return Path(name).suffix.lower() in _PARSERS


def read_config_file(path: Path, groups: Collection[str] = ()) -> dict[str, Any]:
    """`groups` are the dotted keys that hold other keys. One with nothing under it changes nothing."""
    refuse_url(path, "a config file")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, which is too much for a config")
    try:
        values = _PARSERS[path.suffix.lower()](data)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested deeper than {MAX_DEPTH} levels") from None
    except ValueError as error:
        if "integer string conversion" in str(error):  # Python's own words advise raising its limit.
            raise UsageError(f"{path} has an integer that is too large for a config") from None
        raise UsageError(f"cannot read {path}: {error!s:.300}") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{path} must hold keys with their values, such as seed and trainer")
    return nested(values or {}, str(path), groups)


def parse_value(text: str, key: str = "") -> Any:
    """A command-line value: a Python literal as in Sacred, or `false`, `null` and `[a,b]` as in YAML, or else text."""
    if key and not _TEXT_KEY.fullmatch(key) and _HUGE_INTEGER.search(text):
        raise UsageError(f"{key!r:.100} has an integer that is too large for a config")
    if text.lower() in _WORDS:
        value: Any = _WORDS[text.lower()]
    else:
        value = _literal(text)
    if isinstance(value, str) or not _TEXT_KEY.fullmatch(key):
        return value
    if value is None and (key not in _RUN_KEYS or text == "None"):  # A run may be called `none` or `null`.
        return None
    if key != "tags" or not isinstance(value, list | tuple):
        return text
    if any(isinstance(tag, int | float) for tag in value):
        with suppress(ValueError):
            return load_yaml(f"[{text.strip('[]() ')}]")  # It keeps their spelling.
    return value


def _literal(text: str) -> Any:
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python would warn of a backslash in what is no code.
        tree = ast.parse(text.strip(), mode="eval")
        if all(map(_is_data, ast.walk(tree))):
            return ast.literal_eval(tree)
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return load_yaml(text)
    return text


def _is_data(node: ast.AST) -> bool:
    """Whether a config can hold this part of a literal as it is written. A dict with a key twice would lose one."""
    if isinstance(node, ast.Dict):
        return len({key and ast.literal_eval(key) for key in node.keys}) == len(node.keys)
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str | int | float | None)
    return not isinstance(node, ast.Set | ast.Call)


def nested(values: dict[Any, Any], source: str, groups: Collection[str] = ()) -> dict[str, Any]:
    """`values` with dotted keys opened into groups, within the limits of size and depth."""
    count = 0
    size = 0

    def visit(value: Any, path: tuple[str, ...]) -> Any:
        nonlocal count, size
        if isinstance(value, Spelt):
            value = _meaning(value, ".".join(path), source, groups)
        count += 1
        size += sum(map(len, path))
        if isinstance(value, str):
            size += len(value)
        if size > MAX_BYTES or (isinstance(value, int) and value.bit_length() > 1000):
            raise UsageError(f"{source} is too large for a config at the key {'.'.join(path)!r:.100}")
        if count > MAX_VALUES or len(path) > MAX_DEPTH:
            raise UsageError(f"{source} has more than {MAX_VALUES} values or is nested deeper than {MAX_DEPTH} levels")
        if isinstance(value, list | tuple):
            return [visit(item, (*path, str(index))) for index, item in enumerate(value)]
        if isinstance(value, type):  # A class is stored by its name, and a resume compares it with what was stored.
            return to_plain(value, source)
        if not isinstance(value, dict):
            return value
        group: dict[str, Any] = {}
        for key, item in value.items():
            parts = [part.strip() for part in str(key).split(".")]
            if not all(parts) or any(part.startswith("$") or "=" in part for part in parts):
                raise UsageError(f"{source} has the key {key!r:.100}; a key cannot be empty, start with $ or contain =")
            item = visit(item, (*path, *parts))
            for part in reversed(parts[1:]):
                item = {part: item}
            insert(group, parts[0], item, path)
        return group

    def insert(group: dict[str, Any], key: str, item: Any, path: tuple[str, ...]) -> None:
        if key not in group:
            group[key] = item
        elif isinstance(group[key], dict) and isinstance(item, dict):
            for inner, value in item.items():
                insert(group[key], inner, value, (*path, key))
        else:
            raise UsageError(f"{source} sets the key {'.'.join((*path, key))!r} twice")

    return dict(visit(values, ()))


def _meaning(spelt: Spelt, key: str, source: str, groups: Collection[str]) -> Any:
    if spelt.text:
        if spelt.value is not None and _TEXT_KEY.fullmatch(key):
            return spelt.text
        return spelt.value
    if key.rpartition(".")[0] == "trainer.callbacks":
        raise UsageError(f"{key} (in {source}) has nothing under it. Delete the line, or write null to remove it.")
    return {} if key in groups else None
