"""What a Sacred script reports and a run folder cannot hold. It is named once, and the script goes on."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from milepost.core.errors import MilepostError, UsageError
from milepost.core.notices import logger
from milepost.core.store.plain_data.plain import MAX_BYTES, MAX_DEPTH, to_plain
from milepost.core.store.plain_data.redaction import redact


class Omissions:
    def __init__(self) -> None:
        self._named: set[str] = set()

    def warn(self, what: str, message: str) -> None:
        """Only the first message about `what` is given."""
        if what not in self._named:
            self._named.add(what)
            logger.warning(redact(message))

    @contextmanager
    def storing(self, what: str) -> Iterator[None]:
        """Any error is caught, since turning a user's object into data runs that object's own methods."""
        try:
            yield
        except Exception as error:
            self.failed(what, error)

    def failed(self, what: str, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, MilepostError):
            reason = f"{type(error).__name__}: {reason}"
        if what not in reason:  # Only so that the sentence does not say it twice.
            reason = f"{what}: {reason}"
        self.warn(what, f"{redact(reason):.400}, so it is not stored")

    def plain(self, value: Any, what: str) -> Any:
        """`value` as plain data, or None."""
        with self.storing(what):
            return _plain(value, what)
        return None

    def entries(self, values: Any, what: str) -> dict[str, Any]:
        """A dict as plain data. An entry that cannot be stored costs no other."""
        with suppress(Exception):
            return dict(_plain(dict(values), what))
        kept: dict[str, Any] = {}
        with self.storing(what):
            for key, value in dict(values).items():
                kept.update(self.plain({key: value}, f"{what}[{key!r:.80}]") or {})
        sizes = {key: len(json.dumps({key: value})) for key, value in kept.items()}
        total = sum(sizes.values())
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if total <= MAX_BYTES:
                break
            self.failed(f"{what}[{key!r:.80}]", UsageError(f"it takes the whole beyond {MAX_BYTES >> 20} MiB"))
            total -= sizes[key]
            del kept[key]
        return kept


def has_device_tensor(value: Any) -> bool:
    """Whether reading it would call a GPU. Nothing is read to find out."""
    waiting = [value]
    seen = {}  # It keeps the containers, so that no other gets their id.
    while waiting:
        item = waiting.pop()
        if type(item).__name__ in ("Tensor", "Parameter") and not getattr(item, "is_cpu", True):
            return True
        if isinstance(item, dict | list | tuple | deque) and id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, dict):
                waiting += list(item.values())
            else:
                waiting += list(item)
    return False


def _plain(value: Any, what: str) -> Any:
    plain = to_plain(_without_tables(value, what), what)
    json.dumps(plain)  # What fails here would fail the writing of the whole record.
    return plain


def _without_tables(value: Any, what: str) -> Any:
    """Sacred stores pandas' tables in full. Their text, which any other object is stored as, leaves most rows out."""
    budget = MAX_BYTES  # A list that holds another twice, thirty deep, is small in memory and endless to walk.
    tables = _table_classes()

    def visit(item: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 4
        if depth > MAX_DEPTH or budget < 0:
            raise UsageError(f"{what} is larger than {MAX_BYTES >> 20} MiB or nested deeper than {MAX_DEPTH} levels")
        # Each container is copied in one step first, since the training thread may change it meanwhile.
        if isinstance(item, dict):
            return {key: visit(entry, depth + 1) for key, entry in list(item.items())}
        if isinstance(item, list) or type(item) is tuple:  # A named tuple keeps its names.
            return [visit(entry, depth + 1) for entry in tuple(item)]
        if isinstance(item, tables):
            if not item.index.is_unique:  # Rows of one label would overwrite each other.
                item = item.reset_index(drop=True)
            return item.to_dict()
        return item

    return visit(value, 0)


def _table_classes() -> tuple[Any, ...]:
    """pandas is slow to import, and a script that has not imported it has no tables."""
    pandas = sys.modules.get("pandas")
    # While the training thread is still importing it, it lacks these names.
    return tuple(getattr(pandas, name) for name in ("DataFrame", "Series") if hasattr(pandas, name))
