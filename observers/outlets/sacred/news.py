"""What a launch has recorded since Sacred's other observers were last told. They can only append."""

import datetime
from collections import defaultdict, deque
from collections.abc import Iterator

from sacred.metrics_logger import ScalarMetricLogEntry

from milepost.core.run.attempt_files import AttemptView
from milepost.core.store import lineage
from milepost.core.store.journal.blocks import Points
from milepost.core.store.journal.journal_reader import JournalFollower
from milepost.core.store.records import Artifact
from milepost.observers.outlets.followed import FollowedFolder

_REMEMBERED = 16  # Points of each metric. The guard doubts only the last few before a bad one.


class News:
    """Of the attempts from `first` on, which are several if the guard goes back. Abandoned tails are left out."""

    def __init__(self, first: int) -> None:
        self._first = first
        self._folder: FollowedFolder | None = None
        self._followers: dict[int, JournalFollower] = {}
        self._artifacts_told: dict[int, int] = {}
        self._told: dict[str, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        # A second try logs again what has been told: surely up to these steps, and perhaps these points.
        self._repeated: dict[str, int] = {}
        self._doubted: set[tuple[str, int, float]] = set()

    def artifacts(self, view: AttemptView) -> list[Artifact]:
        folder = self._folder_of(view)
        new = []
        for segment in self._segments(view):
            attempt = folder.read_attempt(segment.attempt)
            own = folder.artifacts_of(attempt) if attempt else []
            new += [one for one in own[self._artifacts_told.get(segment.attempt, 0) :] if one.step <= segment.last]
            self._artifacts_told[segment.attempt] = len(own)
        return new

    def points(self, view: AttemptView) -> list[ScalarMetricLogEntry]:
        """Apart from those that came through `log_scalar`."""
        entries: list[ScalarMetricLogEntry] = []
        for segment in self._segments(view):
            if segment.attempt not in self._followers:
                self._follow(self._folder_of(view), segment.attempt)
            for batch in self._followers[segment.attempt].poll():
                for name, points in batch.items():
                    if points.at is None:
                        entries += self._entries(
                            name, lineage.cut(points, self._repeated.get(name, -1) + 1, segment.last)
                        )
        return entries

    def _folder_of(self, view: AttemptView) -> FollowedFolder:
        """One of its own, since the attempt's serves another thread."""
        if self._folder is None:
            self._folder = FollowedFolder(view.folder.path)
        return self._folder

    def _follow(self, folder: FollowedFolder, number: int) -> None:
        before = None
        if self._followers:
            before = folder.read_attempt(max(self._followers))
        if before is not None and before.goes_back_to is not None:
            self._repeated = {name: min(max(told)[0], before.goes_back_to) for name, told in self._told.items()}
            self._doubted = {(name, *point) for name, told in self._told.items() for point in told}
        self._followers[number] = JournalFollower(folder.attempt_path(number))

    def _entries(self, name: str, points: Points) -> Iterator[ScalarMetricLogEntry]:
        for step, value, time in zip(*(column.tolist() for column in points[:3]), strict=True):
            if (name, step, value) in self._doubted:
                continue
            self._told[name].append((step, value))
            when = datetime.datetime.fromtimestamp(time, datetime.UTC).replace(tzinfo=None)
            yield ScalarMetricLogEntry(name, step, when, value)

    def _segments(self, view: AttemptView) -> list[lineage.Segment]:
        if view.number <= self._first:  # The usual case, which needs no record.
            return [lineage.Segment(view.number, 0, lineage.OPEN_END)]
        return [segment for segment in self._folder_of(view).branch() if segment.attempt >= self._first]
