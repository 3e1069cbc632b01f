"""`wandb.summary`: each name's last value, unless the script has set another or asked for an aggregate."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from milepost.adapters.wandb.unsupported import Unsupported, omissions
from milepost.adapters.wandb.values import OWN_NAMES
from milepost.core.errors import UsageError
from milepost.core.media.medium import media_in
from milepost.core.store.folder import RunFolder

_AGGREGATES: dict[str, Callable[[Any], Any]] = {
    "min": np.fmin.reduce,
    "max": np.fmax.reduce,
    "mean": np.mean,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}


def matching(name: str, rules: Mapping[str, Any]) -> Any:
    """The rule for a name: its own, or else that of the longest pattern. W&B allows `*` only at the end."""
    if name in rules:
        return rules[name]
    patterns = [pattern for pattern in rules if pattern.endswith("*") and name.startswith(pattern[:-1])]
    if not patterns:
        return None
    return rules[max(patterns, key=len)]


class Summaries:
    """`read` gives the run's folder with every point in it, if the run has one."""

    def __init__(self, given: dict[str, Any], read: Callable[[], RunFolder | None]) -> None:
        self.given = given  # What the script has set.
        self.is_stored = False
        self.last: dict[str, Any] = {}
        self._read = read
        self._aggregates: dict[str, list[str]] = {}

    def define(self, pattern: str, summary: str) -> None:
        kinds = [kind.strip().lower() for kind in summary.split(",")]
        for kind in kinds:
            if kind not in (*_AGGREGATES, "none", "copy", "best"):
                raise UsageError(f"define_metric takes a summary of {', '.join(_AGGREGATES)} or none, not {kind!r}")
        self._aggregates[pattern] = [kind for kind in kinds if kind in _AGGREGATES]

    def note(self, row: Mapping[str, Any]) -> None:
        self.last.update(row)
        for name in row.keys() & self.given.keys():
            del self.given[name]
            self.is_stored = False

    def names(self) -> list[str]:
        return list(self.last | self.given)

    def value(self, name: str) -> Any:
        if name in self.given:
            return self.given[name]
        if name not in self.last:
            return self._group(name)
        last = self.last[name]
        if isinstance(last, list):
            return last[0] if len(last) == 1 else last
        kinds = matching(name, self._aggregates)
        if not kinds:
            return float(last)
        folder = self._read()
        values: Any = [] if folder is None else folder.curve(name).values
        if not len(values):
            return float(last)
        return {kind: float(_AGGREGATES[kind](values)) for kind in kinds}

    def _group(self, name: str) -> dict[str, Any]:
        """A nested dict, as it was logged."""
        inner = [one.removeprefix(f"{name}/").partition("/")[0] for one in self.last if one.startswith(f"{name}/")]
        if not inner:
            raise KeyError(name)
        return {key: self.value(f"{name}/{key}") for key in inner}

    def to_store(self, *, with_aggregates: bool) -> dict[str, Any] | None:
        """Without last values and media, which the run has anyway."""
        names = [name for name in self.last if with_aggregates and matching(name, self._aggregates)]
        values = {name: self.value(name) for name in names} | self.given
        plain = {name: one for name, one in values.items() if not (media_in(one) or isinstance(one, Unsupported))}
        return omissions.entries(plain, "the summary") or None


class Summary(MutableMapping[str, Any]):
    """The script's view, whose attributes are its items."""

    _summaries: Summaries
    _progress: Callable[[], dict[str, float]]  # W&B's own entries.

    def __init__(self, summaries: Summaries, progress: Callable[[], dict[str, float]]) -> None:
        vars(self).update(_summaries=summaries, _progress=progress)

    def __getitem__(self, name: str) -> Any:
        if name in OWN_NAMES:
            return self._progress()[name]
        return self._summaries.value(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"wandb.summary has no {name!r}")
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if getattr(value, "shape", None) == ():  # It is stored later, by a thread that must not read a GPU.
            value = value.item()
        self._summaries.given[name] = value
        self._summaries.is_stored = False

    __setattr__ = __setitem__

    def __delitem__(self, name: str) -> None:
        self._summaries.given.pop(name, None)
        self._summaries.last.pop(name, None)
        self._summaries.is_stored = False

    def __iter__(self) -> Iterator[str]:
        return iter(self._summaries.names())

    def __len__(self) -> int:
        return len(self._summaries.names())

    def __repr__(self) -> str:
        return repr(self._as_dict())

    def _as_dict(self) -> dict[str, Any]:
        """Private in W&B too, and used all the same."""
        return dict(self)
