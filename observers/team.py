"""Ranks that share a long scoring, and leave it together when one of them fails or gets a stop signal."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self, TypeVar

from milepost.core.errors import MilepostError
from milepost.core.ranks.group import ALONE, Ranks
from milepost.core.training.hooks.callback import CutShort

_Value = TypeVar("_Value")


class _Report(NamedTuple):
    value: Any = None
    stops: bool = False
    failure: str | None = None


class Team:
    """Every rank enters it with `with`, and then makes the same calls.

    All that the ranks exchange is a `_Report`, so the one of a rank that has failed fits wherever the others are.
    """

    def __init__(self, ranks: Ranks = ALONE, stop_requested: Callable[[], bool] = lambda: False) -> None:
        self.first = ranks.first
        self._ranks = ranks
        self._stop_requested = stop_requested
        self._all_have_left = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._exchange(_Report())
        elif isinstance(error, Exception) and not self._all_have_left:
            with suppress(RuntimeError, MilepostError):  # The others may be gone.
                self._ranks.gather(_Report(failure=f"rank {self._ranks.rank} could not score: {error!r}"))

    def parts(self, count: int, size: int) -> Iterator[range]:
        """This rank's batches of `range(count)`. All ranks get equally many, so the last may be empty."""
        for start in range(0, count, size * self._ranks.size):
            own = start + size * self._ranks.rank
            yield range(own, min(own + size, count))

    def share(self, value: _Value) -> list[_Value]:
        """Each rank's value. A stop signal to any rank raises `CutShort` on all."""
        return self._exchange(_Report(value, self._stop_requested()))

    def check(self) -> None:
        """Raise on all ranks if one has failed or has had a stop signal."""
        self.share(None)

    def lead(self, work: Callable[[], _Value]) -> _Value:
        """The result of `work`, which only the first rank runs. It may call `check` as often as it likes."""
        done = [work()] if self.first else None
        while True:
            result = self.share(done)[0]
            if result is not None:
                return result[0]

    def _exchange(self, own: _Report) -> list[Any]:
        reports = self._ranks.gather(own)
        for report in reports:
            if report.failure is not None:
                self._all_have_left = True
                raise MilepostError(report.failure)
        if any(report.stops for report in reports):
            raise CutShort
        return [report.value for report in reports]
