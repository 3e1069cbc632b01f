"""Choosing runs by name, tag, status, or conditions on their config, their fields and their metrics."""

import ast
import json
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any

from milepost.analysis.reading.stock.stock_run import QUEUED
from milepost.analysis.reading.summary import (
    CONFIG_PREFIX,
    FIELDS,
    TEXT_LABELS,
    UNREADABLE,
    Summary,
    passing_over_damage,
    split_statistic,
)
from milepost.core.errors import NotFoundError, UsageError, suggest
from milepost.core.store.records import COMPLETED, DEAD, FAILED, INTERRUPTED, RUNNING

Words = str | Iterable[str] | None

_STATUSES = (RUNNING, COMPLETED, INTERRUPTED, FAILED, DEAD, QUEUED, UNREADABLE)
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"(.*?)(!=|<=|>=|==|[=<>])(.*)", re.DOTALL)
_FIELD_PREFIX = "run."
_SECOND_CONDITION = re.compile(
    r"""([^"'\[{]*?\s(and|or|&&?|\|\|?)\s|[-+.0-9e]+[,;])\s*[\w./:-]+\s*(!=|[=<>])""", re.IGNORECASE
)
_EXPONENT = re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+")


@dataclass(frozen=True)
class Condition:
    """`relation` is one of = != < <= > >=. A `value` that is text also stands for what it spells."""

    key: str
    relation: str
    value: Any

    def holds(self, run: Summary) -> bool:
        """`!=` is the opposite of `=`, so it also holds of a run that lacks the key."""
        found = _values_of(run, self.key)
        if self.relation in _ORDERS:
            return any(map(self._is_in_order, found))
        wanted = self.value
        if self.key.removeprefix(_FIELD_PREFIX) == "status" and self.key not in run.leaves:
            wanted = str(wanted).upper()
        is_equal = any(_equal(stored, wanted) for stored in found)
        if self.relation == "=":
            return is_equal
        return not is_equal and not run.error

    @cached_property
    def _bound(self) -> float | None:
        number = _number(self.value)
        if number is None and self.key.removeprefix(_FIELD_PREFIX) == "created":
            with suppress(ValueError, OverflowError):
                return datetime.fromisoformat(self.value).timestamp()
        return number

    def _is_in_order(self, stored: Any) -> bool:
        in_order = _ORDERS[self.relation]
        number = _number(stored)
        if self._bound is not None:
            return number is not None and bool(in_order(number, self._bound))
        if isinstance(stored, str):
            return bool(in_order(stored, self.value))
        if number is not None:
            kind = "a date such as 2026-01-31" if self.key.endswith("created") else "a number"
            raise UsageError(f"{self.key}{self.relation} needs {kind}, not {self.value!r:.80}")
        return False


@dataclass(frozen=True)
class Selection:
    """A run must have one of the names, all of the tags and one of the statuses, and meet the conditions.

    Of several `=` for one key, it need meet only one.
    """

    names: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    statuses: tuple[str, ...] = ()  # In capitals.
    conditions: tuple[Condition, ...] = ()

    def __post_init__(self) -> None:
        for status in self.statuses:
            if status not in _STATUSES:
                raise UsageError(f"there is no status {status!r}.{suggest(status, _STATUSES)}")

    @property
    def reads_records(self) -> bool:
        return bool(self.tags or self.statuses or self.conditions)

    def takes_name(self, name: str) -> bool:
        return not self.names or name in self.names or any(fnmatchcase(name, pattern) for pattern in self.names)

    def takes(self, run: Summary) -> bool:
        return (
            set(self.tags) <= set(run.tags)
            and (not self.statuses or run.status in self.statuses)
            and all(any(condition.holds(run) for condition in choice) for choice in self._choices)
        )

    @cached_property
    def _choices(self) -> list[list[Condition]]:
        choices: dict[object, list[Condition]] = defaultdict(list)
        for number, condition in enumerate(self.conditions):
            if condition.relation == "=":
                choices[condition.key].append(condition)
            else:
                choices[number].append(condition)
        return list(choices.values())

    def check_names(self, known: Collection[str], location: str) -> None:
        for name in self.names:
            if name not in known and not set("*?[") & set(name):
                raise NotFoundError(f"there is no run {name!r} in {location}.{suggest(name, known)}")

    def check_keys(self, runs: Iterable[Summary]) -> None:
        """A key that no run has is a slip of the pen, which would otherwise look like an empty result."""
        unknown = [one.key for one in self.conditions if one.key.removeprefix(_FIELD_PREFIX) not in FIELDS]
        if not unknown:
            return
        known: set[str] = set()
        readable = []
        for run in runs:
            known.update(run.leaves)
            unknown = [key for key in unknown if key not in known and key.removeprefix(CONFIG_PREFIX) not in known]
            if not unknown:
                return
            if not run.error:
                readable.append(run)
        for run in readable:  # Only now, since it opens the journals.
            with passing_over_damage(run.name):
                metrics = run.run.metrics
                known.update(metrics)
                unknown = [key for key in unknown if split_statistic(key)[0] not in metrics]
            if not unknown:
                return
        if known:
            key = unknown[0].removeprefix(CONFIG_PREFIX)
            hint = suggest_key(split_statistic(key)[0], known.union(FIELDS))
            raise NotFoundError(f"no run has the config key or metric {key!r}.{hint}")


def _values_of(run: Summary, key: str) -> list[Any]:
    """What a key stands for in this run: a label, else a config key, else a field, else a metric."""
    if key in TEXT_LABELS:
        return [run.field_value(key)]
    if key in ("name", "tags"):  # The config's stay as they were when a run is renamed or tagged.
        return [*_field_values(run, key), *_values_of(run, CONFIG_PREFIX + key)]
    for leaf in (key, key.removeprefix(CONFIG_PREFIX)):
        if leaf in run.leaves:
            return [run.leaves[leaf]]
    if key.removeprefix(_FIELD_PREFIX) in FIELDS:
        return _field_values(run, key.removeprefix(_FIELD_PREFIX))
    if key.startswith(CONFIG_PREFIX):
        return []
    value = run.statistic(key)
    return [] if value is None else [value]


def _field_values(run: Summary, name: str) -> list[Any]:
    if name == "tags":
        return [*run.tags, list(run.tags)]
    return [getattr(run, name)]


def suggest_key(key: str, known: Iterable[str]) -> str:
    """As `suggest`, but `lr` leads to `model.net_optimizer.lr`, which spelling alone would not find."""
    names = sorted(known)
    longer = [name for name in names if name.endswith((f".{key}", f"/{key}"))]
    if not longer:
        return suggest(key, names)
    return f" Did you mean {' or '.join(map(repr, longer[:3]))}?"


def words(given: Words) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, str):
        return (given,)
    return tuple(given)


def parse_conditions(texts: Iterable[str]) -> tuple[Condition, ...]:
    """From texts such as `lr>1e-4`, `group=base` or `val/loss:min<0.3`."""
    return tuple(map(_parse_condition, texts))


def _parse_condition(text: str) -> Condition:
    match = _CONDITION.fullmatch(text) if isinstance(text, str) else None
    if match is not None:
        key, relation, value = (part.strip() for part in match.groups())
        if _SECOND_CONDITION.match(value):
            raise UsageError(
                f"{text!r:.200} holds several conditions. Give each on its own, and a run must meet all. "
                "If it is one, put its value in double quotes"
            )
        # As in `lr=>1` or `lr<>1`. Other values may well begin so, as a token `<eos>` does.
        is_garbled = value.startswith(("<", ">", "=")) and _number(value[1:]) is not None
        if key and not is_garbled and (value or relation not in _ORDERS):
            return Condition(key, relation.replace("==", "="), value)
    raise UsageError(
        f"cannot read the condition {text!r:.200}: write KEY=VALUE, or use one of != < <= > >=. "
        "In a shell, put it in quotes: 'lr>1e-4'"
    )


def _number(value: Any) -> float | None:
    """Also of text, since YAML leaves `1e-4` as that."""
    if isinstance(value, str):
        for parse in (int, float):
            with suppress(ValueError):
                return parse(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return None


def _equal(stored: Any, wanted: Any) -> bool:
    """Text also equals what it spells, so `1e-4` finds 0.0001."""
    if isinstance(wanted, str) and stored != wanted:
        wanted = _spelled(wanted)
    if isinstance(stored, str) and isinstance(wanted, int | float) and _EXPONENT.fullmatch(stored):
        stored = _number(stored)  # YAML leaves `1e-4` as text.
    if isinstance(stored, list) and isinstance(wanted, list | tuple):
        return len(stored) == len(wanted) and all(map(_equal, stored, wanted))
    return isinstance(stored, bool) == isinstance(wanted, bool) and bool(stored == wanted)


@lru_cache(maxsize=256)  # It is asked once for each run, and a failed parse is slow.
def _spelled(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (int, float, json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    if text.startswith("[") and text.endswith("]"):  # A shell has taken the quotes from ["a", "b"].
        return [part.strip() for part in text[1:-1].split(",")]
    return text
