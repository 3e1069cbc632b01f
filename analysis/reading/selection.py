"""Choosing runs by name, tag, status or config value."""

import ast
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from milepost.analysis.reading.stock.stock_run import QUEUED
from milepost.analysis.reading.summary import UNREADABLE, Summary
from milepost.core.errors import NotFoundError, UsageError, suggest
from milepost.core.store.records import COMPLETED, DEAD, FAILED, INTERRUPTED, RUNNING

Words = str | Iterable[str] | None

_STATUSES = (RUNNING, COMPLETED, INTERRUPTED, FAILED, DEAD, QUEUED, UNREADABLE)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class Selection:
    """A run must have one of the names, all of the tags, one of the statuses, and one of the values of each key."""

    names: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    statuses: tuple[str, ...] = ()  # In capitals.
    config: Mapping[str, list[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for status in self.statuses:
            if status not in _STATUSES:
                raise UsageError(f"there is no status {status!r}.{suggest(status, _STATUSES)}")

    @property
    def reads_records(self) -> bool:
        return bool(self.tags or self.statuses or self.config)

    def takes_name(self, name: str) -> bool:
        return not self.names or name in self.names or any(fnmatchcase(name, pattern) for pattern in self.names)

    def takes(self, run: Summary) -> bool:
        return (
            set(self.tags) <= set(run.tags)
            and (not self.statuses or run.status in self.statuses)
            and all(
                key in run.leaves and any(_equal(run.leaves[key], value) for value in values)
                for key, values in self.config.items()
            )
        )

    def check_names(self, known: Collection[str], location: str) -> None:
        for name in self.names:
            if name not in known and not set("*?[") & set(name):
                raise NotFoundError(f"there is no run {name!r} in {location}.{suggest(name, known)}")

    def check_keys(self, runs: Iterable[Summary]) -> None:
        """A key that no run has is a slip of the pen, which would otherwise look like an empty result."""
        known: set[str] = set()
        for run in runs if self.config else ():
            known.update(run.leaves)
            if known.issuperset(self.config):
                return
        for key in self.config:
            if known and key not in known:
                raise NotFoundError(f"no run has the config key {key!r}.{suggest_key(key, known)}")


def suggest_key(key: str, known: Iterable[str]) -> str:
    """As `suggest`, but `lr` leads to `model.net_optimizer.lr`, which spelling alone would not find."""
    names = sorted(known)
    longer = [name for name in names if name.endswith((f".{key}", f"/{key}"))]
    return f" Did you mean {' or '.join(map(repr, longer[:3]))}?" if longer else suggest(key, names)


def words(given: Words) -> tuple[str, ...]:
    return () if given is None else (given,) if isinstance(given, str) else tuple(given)


def parse_conditions(texts: Iterable[str]) -> dict[str, list[Any]]:
    """The values of each key among conditions of the form `key=value`."""
    conditions: dict[str, list[Any]] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not key or not equals or key[-1] in "!<>":
            raise UsageError(
                f"cannot read the condition {text!r}: write KEY=VALUE, such as model.net_optimizer.lr=1e-4"
            )
        conditions.setdefault(key, []).append(value.removeprefix("=").strip())
    return conditions


def _equal(stored: Any, wanted: Any) -> bool:
    """Text also equals what it spells, so `1e-4` finds 0.0001."""
    if isinstance(wanted, str) and stored != wanted:
        wanted = _spelled(wanted)
    if isinstance(stored, list) and isinstance(wanted, list | tuple):
        return len(stored) == len(wanted) and all(map(_equal, stored, wanted))
    return isinstance(stored, bool) == isinstance(wanted, bool) and bool(stored == wanted)


def _spelled(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (int, float, json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    if text.startswith("[") and text.endswith("]"):  # A shell has taken the quotes from ["a", "b"].
        return [part.strip() for part in text[1:-1].split(",")]
    return text
