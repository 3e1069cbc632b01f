"""Joining what the ranks have logged, many steps in one exchange."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.recording.reduction import Reduction, merged
from milepost.core.run.recording.values import start_transfer
from milepost.core.store.journal.journal_writer import FLUSH_SECONDS
from milepost.core.store.names import check_metric_name

SALVAGE_SECONDS = 1.0


class Row(NamedTuple):
    step: int
    time: float
    values: Mapping[str, Reduction]


_Held = tuple[Row, Callable[[], Sequence[float]] | None]  # With what fetches its values, if they are on a GPU.


class PointPool:
    """Holds this rank's rows until an exchange. A point is reduced over the ranks that logged its name."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._rows: list[_Held] = []
        self._names: set[str] = set()
        self._exchanged_at, self._exchanges = time.monotonic(), 0

    @property
    def due(self) -> bool:
        return bool(self._rows) and time.monotonic() - self._exchanged_at >= FLUSH_SECONDS

    @property
    def on_host(self) -> bool:
        """Whether the newest row can be sent without waiting for a GPU."""
        return not self._rows or self._rows[-1][1] is None

    def add(self, step: int, values: Mapping[str, Reduction]) -> None:
        for name in values.keys() - self._names:
            self._names.add(check_metric_name(name))
        numbers = [one.value for one in values.values()]
        plain = all(isinstance(number, float | int) for number in numbers)
        self._rows.append((Row(step, time.time(), values), None if plain else start_transfer(numbers)))

    def clear(self) -> None:
        self._rows.clear()

    def exchange(self, last: int) -> Iterator[Row]:
        """The joined rows of the steps up to `last`, on every rank."""
        ready = [entry for entry in self._rows if entry[0].step <= last]
        rows_by_rank = self._ranks.gather(_on_host(ready))
        self._rows = self._rows[len(ready) :]
        self._exchanged_at, self._exchanges = time.monotonic(), self._exchanges + 1
        return join_rows(rows_by_rank)

    def salvage(self, key: str) -> Iterator[Row]:
        """After a failure: the joined rows on the first rank, if all hand theirs in. `key` is unique to the attempt."""
        held, self._rows = self._rows, []
        # A rank that the failure caught within an exchange holds other steps than the rest, and must not count.
        rows_by_rank = self._ranks.hand_in(f"{key}/{self._exchanges}", partial(_on_host, held), SALVAGE_SECONDS)
        if rows_by_rank is None and held:  # A mean over some ranks would pass for the mean over all.
            logger.warning(f"the points from step {held[0][0].step} on are lost, since not every rank sent its share")
        return join_rows(rows_by_rank or ())


def _on_host(held: Sequence[_Held]) -> list[Row]:
    for row, fetch in held:
        for reduction, value in zip(row.values.values(), fetch() if fetch else (), strict=False):
            reduction.value = value
    return [row for row, _ in held]


def join_rows(rows_by_rank: Iterable[Iterable[Row]]) -> Iterator[Row]:
    """A row per step. Where a name is logged again in a step, each rank's n-th value goes into an n-th row."""
    parts: dict[tuple[int, int], list[Row]] = {}
    for rows in rows_by_rank:
        seen: Counter[tuple[int, str]] = Counter()
        for row in rows:
            for name, reduction in row.values.items():
                parts.setdefault((row.step, seen[row.step, name]), []).append(row._replace(values={name: reduction}))
                seen[row.step, name] += 1
    for (step, _), rows in sorted(parts.items()):
        yield Row(step, rows[0].time, merged(row.values for row in rows))
