"""The recorder that joins what the ranks have logged, many steps in one exchange."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from milepost.core.media.media_writer import Logged
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.recording.recorder import Recorder
from milepost.core.run.recording.reduction import Reduction, merged
from milepost.core.run.recording.values import Scalar
from milepost.core.store.journal.journal_writer import FLUSH_SECONDS
from milepost.core.store.names import check_metric_name
from milepost.core.transfer import Transfer

SALVAGE_SECONDS = 1.0


class Row(NamedTuple):
    step: int
    time: float
    values: Mapping[str, Reduction]
    at: int  # Where it is drawn.


_Held = tuple[Row, Transfer | None]  # The transfer brings values and weights to the host, if any is on a GPU.


class PooledRecorder:
    """Holds this rank's rows until an exchange, and passes the joined ones on. `key` is unique to the attempt.

    A point is reduced over the ranks that logged its name. Media are taken from the lowest rank that did.
    """

    def __init__(self, ranks: Ranks, key: str, inner: Recorder) -> None:
        self._ranks = ranks
        self._key = key
        self.inner = inner
        self._rows: list[_Held] = []
        self._names: set[str] = set()
        self._media: list[Logged] = []  # Those that this rank may yet have to send to the first.
        self._passed_on: set[tuple[int, str]] = set()  # The steps and names of the first rank's own.
        self._exchanged_at = time.monotonic()
        self._exchanges = 0

    @property
    def due(self) -> bool:
        holds_any = bool(self._rows or self._media or self._passed_on)
        return holds_any and time.monotonic() - self._exchanged_at >= FLUSH_SECONDS

    @property
    def has_rows(self) -> bool:
        return bool(self._rows)

    @property
    def on_host(self) -> bool:
        """Whether the newest row can be sent without waiting for a GPU."""
        return not self._rows or self._rows[-1][1] is None

    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        self.record_drawn(step, step, names, values)

    def record_drawn(
        self, step: int, at: int, names: Sequence[str], values: Sequence[Scalar], when: float | None = None
    ) -> None:
        self.record_shares(step, {name: Reduction("mean", one, 1) for name, one in zip(names, values, strict=True)}, at)

    def record_shares(self, step: int, values: Mapping[str, Reduction], at: int | None = None) -> None:
        """This rank's share of each point, with its weight and its kind of reduction."""
        for name in values.keys() - self._names:
            self._names.add(check_metric_name(name))
        numbers = [number for one in values.values() for number in (one.value, one.weight)]
        transfer = None
        if not all(isinstance(number, float | int) for number in numbers):
            transfer = Transfer(numbers)
        if at is None:
            at = step
        self._rows.append((Row(step, time.time(), values, at), transfer))

    def record_at(self, step: int, name: str, value: float, at: int | None) -> int | None:
        return self.inner.record_at(step, name, value, at)

    def add_artifact(self, step: int, name: str, content: bytes | Path, **details: Any) -> None:
        self.inner.add_artifact(step, name, content, **details)

    def add_medium(self, logged: Logged) -> None:
        if self._ranks.first:
            self._passed_on.add((logged.step, logged.name))
            self.inner.add_medium(logged)
        else:
            self._media.append(logged)

    def exchange(self, last: int) -> None:
        """Join the rows of the steps up to `last`. Every rank calls this."""
        ready = [entry for entry in self._rows if entry[0].step <= last]
        media = [one for one in self._media if one.step <= last]
        keys = {(one.step, one.name) for one in media} | {key for key in list(self._passed_on) if key[0] <= last}
        rows_by_rank, keys_by_rank = zip(*self._ranks.gather((_on_host(ready), keys)), strict=True)
        del self._rows[: len(ready)]  # In place, since other threads may be appending.
        self._exchanged_at = time.monotonic()
        self._exchanges += 1
        self._pass_on(rows_by_rank)
        del self._media[: len(media)]
        self._passed_on -= keys
        if set().union(*keys_by_rank) - keys_by_rank[0]:  # Usually the first rank has logged all, and none is sent.
            taken = set().union(*keys_by_rank[: self._ranks.rank])
            for sent in self._ranks.gather([one for one in media if (one.step, one.name) not in taken]):
                for logged in sent:
                    self.inner.add_medium(logged)

    def salvage(self) -> None:
        """After a failure: the first rank joins the rows that are left, if all ranks hand theirs in."""
        held = self._rows
        self._rows = []
        # A rank that the failure caught within an exchange holds other steps than the rest, and must not count.
        key = f"{self._key}/{self._exchanges}"
        rows_by_rank = self._ranks.hand_in(key, partial(_on_host, held), SALVAGE_SECONDS)
        if rows_by_rank is not None:
            self._pass_on(rows_by_rank)
        elif held:  # A mean over some ranks would pass for the mean over all.
            logger.warning(f"the points from step {held[0][0].step} on are lost, since not every rank sent its share")

    def _pass_on(self, rows_by_rank: Iterable[Iterable[Row]]) -> None:
        for row in join_rows(rows_by_rank):
            numbers = [one.value for one in row.values.values()]
            if row.at == row.step:
                self.inner.record(row.step, [*row.values], numbers, True, row.time)
            else:
                self.inner.record_drawn(row.step, row.at, [*row.values], numbers, row.time)


def _on_host(held: Sequence[_Held]) -> list[Row]:
    for row, transfer in held:
        if transfer is not None:
            numbers = iter(transfer.wait())
            for reduction in row.values.values():
                reduction.value = next(numbers)
                reduction.weight = next(numbers)
    return [row for row, _ in held]


def join_rows(rows_by_rank: Iterable[Iterable[Row]]) -> Iterator[Row]:
    """A row per step. Where a name is logged again in a step, each rank's n-th value goes into an n-th row."""
    parts: dict[tuple[int, int, int], list[Row]] = {}
    for rows in rows_by_rank:
        seen: Counter[tuple[int, int, str]] = Counter()
        for row in rows:
            for name, reduction in row.values.items():
                key = row.step, row.at, seen[row.step, row.at, name]
                parts.setdefault(key, []).append(row._replace(values={name: reduction}))
                seen[row.step, row.at, name] += 1
    for _, rows in sorted(parts.items()):
        yield rows[0]._replace(values=merged(row.values for row in rows))
