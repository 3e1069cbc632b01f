"""`wandb.config`: settings that a script adds to as it goes."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

from milepost.adapters.wandb.unsupported import omissions
from milepost.core.errors import UsageError
from milepost.core.store.plain_data.plain import config_to_plain, differences


class ConfigError(UsageError):
    """A value was changed without `allow_val_change`."""


class Config(Mapping[str, Any]):
    """The script gets back its own values. Only what `on_change` stores is without secrets."""

    _items: dict[str, Any]
    _on_change: Callable[[], None]
    _may_change: bool

    def __init__(self, items: dict[str, Any], on_change: Callable[[], None], *, may_change: bool) -> None:
        vars(self).update(_items=items, _on_change=on_change, _may_change=may_change)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __getattr__(self, key: str) -> Any:
        try:
            return vars(self)["_items"][key]
        except KeyError:
            raise AttributeError(f"wandb.config has no {key!r}") from None

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a checkpoint or a worker, belongs to no run."""
        return _detached, (self.as_dict(),)

    def as_dict(self) -> dict[str, Any]:
        return dict(self._items)

    _as_dict = as_dict  # Private in W&B too, and used all the same.

    def update(self, d: Any, allow_val_change: bool | None = None) -> None:
        new = settings_in(d)
        if allow_val_change is None:
            allow_val_change = self._may_change
        if not allow_val_change:
            shared = new.keys() & self._items.keys()
            old = stored_config({key: self._items[key] for key in shared})
            now = stored_config({key: new[key] for key in shared})
            for change in differences(old, now):
                raise ConfigError(
                    f"wandb.config has {change.key}={change.old!r}, not {change.new!r}. "
                    "To change it, pass allow_val_change=True to config.update()"
                )
        self._items.update(new)
        self._on_change()

    def setdefaults(self, d: Any) -> None:
        self.update({key: value for key, value in settings_in(d).items() if key not in self._items})

    def persist(self) -> None:
        """After a change within a value."""
        self._on_change()


def _detached(items: dict[str, Any]) -> Config:
    return Config(items, lambda: None, may_change=True)


def stored_config(items: Mapping[str, Any]) -> dict[str, Any]:
    return omissions.entries(items, "the config")


def settings_in(given: Any) -> dict[str, Any]:
    """Those of a dict, a YAML file, or an object such as a `Namespace`."""
    if isinstance(given, str | os.PathLike):
        with open(given, encoding="utf-8") as file:
            loaded = yaml.safe_load(file) or {}
        given = {}
        for key, entry in loaded.items():
            if isinstance(entry, dict) and "value" in entry:  # W&B's own files have a description beside each value.
                entry = entry["value"]
            given[key] = entry
    elif dataclasses.is_dataclass(given) and not isinstance(given, type):
        given = dataclasses.asdict(given)
    elif not isinstance(given, Mapping):
        given = {key: getattr(given, key, plain) for key, plain in config_to_plain(given).items()}
    return {str(key).strip("-"): value for key, value in given.items()}  # Docopt's keys begin with dashes.
