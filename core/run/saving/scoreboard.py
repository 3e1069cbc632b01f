"""The value of `best_metric` at each checkpoint of a live run, from reading each point about once."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from milepost.core.store import lineage
from milepost.core.store.files import names_in
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.journal.journal_reader import JournalReader
from milepost.core.store.records import AttemptRecord, JournalId, Position
from milepost.core.store.retention import without_score

_STEP = attrgetter("step")


class Scoreboard:
    """Its `scores` are those that `scores_of` finds in the whole curve. The last of `attempts` is the live one."""

    def __init__(self, folder: RunFolder, attempts: Sequence[AttemptRecord], metric: str | None) -> None:
        self._folder = folder
        self._metric = metric
        self._attempts = {attempt.number: attempt for attempt in attempts}
        self._segments = {segment.attempt: segment for segment in lineage.branch(attempts)}
        self._live = JournalId(attempts[-1].number)
        self._side_paths = {number: os.fspath(folder.sides_path(number)) for number in self._segments}
        self._damaged: set[lineage.Segment] = set()
        self._start_over()

    def _start_over(self) -> None:
        self.scores: dict[int, float] = {}
        self._givers: dict[int, tuple[str, int]] = {}  # For each score, how its journal ranks. The highest counts.
        self._sides: dict[int, set[str]] = {}
        self._newest = 0  # The step of the newest checkpoint that it has been shown.
        # The journals that may still have something to say, each with the step from which on.
        self._unread = {JournalId(number): 0 for number in self._segments}
        self._readers: dict[JournalId, JournalReader] = {}

    def expect(self, step: int) -> None:
        """There is a new checkpoint. That of an old step, as a replay fetches one, has had its points passed over."""
        if step < self._newest:
            self._start_over()

    def read_history(self, checkpoints: Sequence[Position]) -> None:
        """As `update`, before the live attempt has a journal."""
        del self._unread[self._live]
        self.update(checkpoints)
        self._unread[self._live] = 0

    def update(self, checkpoints: Sequence[Position]) -> None:
        """`checkpoints` are those of the branch, oldest first."""
        if self._metric is None or not checkpoints:
            return
        self._find_side_journals()
        self._newest = checkpoints[-1].step
        for journal, since in list(self._unread.items()):
            points = self._read(journal, self._metric, since)
            self._take(journal, points, checkpoints)
            # The newest step may get more points, and a point may be drawn at a step that has yet to be saved.
            steps = points.steps[points.drawn_at > self._newest][:1].tolist()
            if journal == self._live:
                steps.append(self._newest)
            if steps:
                self._unread[journal] = min(steps)
            else:
                del self._unread[journal]
                del self._readers[journal]

    def unjudged(self, checkpoints: Sequence[Position]) -> set[Position]:
        """Those whose score a damaged journal may have lost."""
        return without_score(checkpoints, self.scores, self._damaged)

    def _find_side_journals(self) -> None:
        # Most attempts have none, and asking is cheaper than failing.
        paths = [(number, path) for number, path in self._side_paths.items() if os.access(path, os.F_OK)]
        found = {number: set(names_in(path)) for number, path in paths}
        if any(not known <= found.get(number, set()) for number, known in self._sides.items()):
            self._start_over()
        for number, names in found.items():
            known = self._sides.setdefault(number, set())
            for name in names - known:
                if not name.startswith("."):  # Else it is still being written.
                    known.add(name)
                    self._unread[JournalId(number, name)] = 0

    def _read(self, journal: JournalId, metric: str, since: int) -> Points:
        reader = self._readers.get(journal)
        if reader is None:
            promised = 0
            if not journal.side and journal != self._live:
                promised = self._folder.promised_rows(self._attempts[journal.attempt])
            reader = JournalReader(self._folder.journal_path(journal), promised=promised)
            self._readers[journal] = reader
        else:
            reader.refresh()
        segment = self._segments[journal.attempt]
        points = reader.points(metric, since=since)
        if reader.damage:  # It shows as points are read.
            self._damaged.add(segment)
        return lineage.cut(points, max(since, segment.first), segment.last)

    def _take(self, journal: JournalId, points: Points, checkpoints: Sequence[Position]) -> None:
        drawn_at = points.drawn_at
        if not len(drawn_at):
            return
        start = bisect_left(checkpoints, drawn_at.min(), key=_STEP)
        stop = bisect_right(checkpoints, drawn_at.max(), key=_STEP)
        hits = np.isin(drawn_at, [one.step for one in checkpoints[start:stop]])
        rank = journal.side, journal.attempt
        for step, value in zip(drawn_at[hits].tolist(), points.values[hits].tolist(), strict=True):
            if rank >= self._givers.get(step, rank):
                self.scores[step] = value
                self._givers[step] = rank
