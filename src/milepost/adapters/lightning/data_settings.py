"""What the hooks around epochs set in the data, such as `dataset.noise = 0.5` or `transform.enabled = False`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from milepost.core.checkpoint.reach import within

_SETTINGS = (type(None), bool, float, str)  # A pass sees to integers.


class DataSettings:
    """A resume calls the hooks of its own epoch again, and gets from here what those of earlier ones have set.

    What changes while the data is read does not count: that may be a flag which says that a file is open.
    """

    def __init__(self, loaders: Callable[[], Mapping[str, Any]]) -> None:
        self._loaders = loaders
        self._set: dict[tuple[str, str], tuple[int, Any]] = {}  # By holder and name, the holder's id and the value.
        self._before: list[tuple[Any, str, Any]] = []  # Holders, names, and what the hooks have replaced there.

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = {path: dict(vars(holder)) for path, holder in self._holders().items()}
        yield
        for path, holder in self._holders().items():
            old = before.get(path, vars(holder))
            changed = {name: value for name, value in vars(holder).items() if old.get(name, self) is not value}
            # If it has also been given an object, a flag may stand for that.
            if all(type(value) in (*_SETTINGS, int) for value in changed.values()):
                self._set |= {(path, name): (id(holder), one) for name, one in changed.items() if type(one) is not int}
                self._before += [(holder, name, old[name]) for name in changed.keys() & old.keys()]

    def put_back(self) -> None:
        """Undo what the hooks of this launch have set."""
        while self._before:
            holder, name, value = self._before.pop()
            vars(holder)[name] = value
        self._set = {}

    def state_dict(self) -> dict[tuple[str, str], Any]:
        holders = self._holders() if self._set else {}
        return {key: value for key, (holder, value) in self._set.items() if id(holders.get(key[0])) == holder}

    def load_state_dict(self, saved: Mapping[tuple[str, str], Any]) -> None:
        holders = self._holders()
        for (path, name), value in saved.items():
            if path in holders:
                self._before.append((holders[path], name, vars(holders[path]).get(name)))
                vars(holders[path])[name] = value
                self._set[path, name] = id(holders[path]), value

    def _holders(self) -> dict[str, Any]:
        found = {}
        for name, loader in self._loaders().items():
            if getattr(loader, "persistent_workers", False):  # They never hear of such a change.
                continue
            for path, part in within(loader):
                if isinstance(getattr(part, "__dict__", None), dict) and path and "_iterator" not in path:
                    found[f"{name}.{path}"] = part
        return found
