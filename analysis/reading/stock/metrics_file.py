"""The points in a `FileStorageObserver`'s `metrics.json`, which Sacred reads back and encodes again at each heartbeat.

That escapes the tags of a tensor once more every time: `py/reduce` becomes `json://"py/reduce"`, and so on. The number
of escapes is the item's age in heartbeats, and its `py/id`s count in the file as it was at that age.
"""

import json
from collections.abc import Mapping
from typing import Any

from milepost.analysis.reading.stock.references import targets_in_metrics
from milepost.analysis.reading.stock.values import Decoder

_ESCAPE = 'json://"'
_ENCODED_COLUMNS = ("values", "steps")


class StockMetrics:
    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._metrics = {Decoder({}).key(_unescaped_key(name)[0]): metric for name, metric in stored.items()}
        self._targets: dict[int, dict[int, Any]] = {}
        self.names = list(self._metrics)

    def column(self, name: str, column: str) -> list[Any]:
        """A metric's `values`, `steps` or `timestamps`, as plain data."""
        decoders: dict[int, Decoder] = {}
        items = []
        for item in self._metrics[name][column]:
            if isinstance(item, dict | list):
                age = _age(item) or 0
                if age not in decoders:
                    decoders[age] = Decoder(self._targets_at(age))
                item = decoders[age].plain(_unescaped(item))
            items.append(item)
        return items

    def _targets_at(self, age: int) -> dict[int, Any]:
        if age not in self._targets:
            self._targets[age] = self._find_targets(age)
        return self._targets[age]

    def _find_targets(self, age: int) -> dict[int, Any]:
        """Rebuild the file as it was written `age` heartbeats before the last, as far as counting needs it."""
        metrics = {}
        new = set()
        for name, metric in self._metrics.items():
            first_ages = {_age(item) for column in _ENCODED_COLUMNS for item in metric[column][:1]} - {None}
            if any(first is not None and first < age for first in first_ages):
                continue  # It had no point yet.
            if age in first_ages:
                new.add(name)
            then = {column: [_as_written(item, age) for item in metric[column]] for column in _ENCODED_COLUMNS}
            metrics[name] = {**metric, **then}
        return targets_in_metrics(metrics, new)


def _as_written(item: Any, age: int) -> Any:
    own = _age(item)
    if own is None or own > age:
        return item
    return _unescaped(item) if own == age else None


def _age(item: Any) -> int | None:
    """None for an item without tags, such as a number."""
    if isinstance(item, list):
        return next((age for age in map(_age, item) if age is not None), None)
    if isinstance(item, dict):
        return next((age for key, age in map(_unescaped_key, item) if key.startswith("py/")), None)
    return None


def _unescaped(item: Any) -> Any:
    if isinstance(item, list):
        return [_unescaped(one) for one in item]
    if isinstance(item, dict):
        return {_unescaped_key(key)[0]: _unescaped(one) for key, one in item.items()}
    return item


def _unescaped_key(key: str) -> tuple[str, int]:
    escapes = 0
    while key.startswith(_ESCAPE):
        key = json.loads(key.removeprefix("json://"))
        escapes += 1
    return key, escapes
