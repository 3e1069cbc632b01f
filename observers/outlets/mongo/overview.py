"""The joined curves of a run, reduced to what a browser can draw and kept current as the run grows."""

from collections.abc import Mapping, Sequence

import numpy as np

from milepost.core.store import lineage
from milepost.core.store.journal.blocks import Points, concatenate
from milepost.core.store.journal.journal_reader import JournalCursor, JournalReader
from milepost.core.store.journal.thinning import extremes
from milepost.core.store.records import JournalId
from milepost.observers.outlets.mongo.chunks import ChunkWriter

MAX_POINTS = 4000
NON_FINITE = " (non-finite)"
_MAX_BUCKETS = MAX_POINTS // 2 - 1
_SLICE = 2**18


class Outline:
    """A finite curve, whole while it is short, and then the extremes of ranges of steps.

    The ranges are aligned powers of two, so the result does not depend on the pieces in which points arrived.
    """

    def __init__(self) -> None:
        self.points = concatenate([])
        self._shift: int | None = None

    def add(self, new: Points) -> None:
        if not len(new.steps):
            return
        points = concatenate([self.points, new])
        if (points.steps[1:] < points.steps[:-1]).any():
            points = points.take(np.argsort(points.steps, kind="stable"))
        if self._shift is not None or len(points.steps) > MAX_POINTS:
            self._shift = self._shift or 0
            buckets = points.steps >> self._shift
            while np.count_nonzero(buckets[1:] != buckets[:-1]) >= _MAX_BUCKETS:
                self._shift += 1
                buckets >>= 1
            points = points.take(extremes(buckets, points.values))
        else:
            points = points.take(np.arange(len(points.steps)))  # A view would keep its whole block in memory.
        self.points = points


class _Metric:
    def __init__(self, points: Points) -> None:
        self.finite = Outline()
        self.non_finite = Outline()
        self.add(points)

    def add(self, points: Points) -> None:
        for start in range(0, len(points.steps), _SLICE):
            part = Points(points.drawn_at, points.values, points.times).take(slice(start, start + _SLICE))
            finite = np.isfinite(part.values)
            if finite.all():
                self.finite.add(part)
            else:
                # Omniboard draws NaN as 0, which would read as a perfect score.
                self.finite.add(part.take(finite))
                self.non_finite.add(part._replace(values=np.ones(len(finite))).take(~finite))


def _best_points(name: str, reader: JournalReader, sent: ChunkWriter) -> Points:
    points = reader.points(name)
    if not reader.damage:
        return points
    return max(points, sent.points(name), key=lambda one: len(one.steps))


class Overview:
    """Follows a run's branch. History is read once; after that, only points that may overrule it cause a reread."""

    def __init__(self) -> None:
        self._segments: Sequence[lineage.Segment] = ()
        self._metrics: dict[str, _Metric] = {}
        self._cursors: dict[JournalId, JournalCursor] = {}

    def update(
        self,
        segments: Sequence[lineage.Segment],
        readers: Mapping[JournalId, JournalReader],
        sent: Mapping[JournalId, ChunkWriter],
    ) -> None:
        """Where a journal is damaged, the points that it had `sent` before are drawn."""
        journals = lineage.branch_journals(segments, readers)
        if segments != self._segments:
            self._metrics = {}
            self._cursors = {}
        self._segments = ()  # If this is cut short, the next update starts afresh.
        newest = segments[-1]
        sides = [min(readers[journal].last_step or 0, segment.last) for journal, segment in journals if journal.side]
        shared_step = newest.first if len(segments) > 1 else -1
        contested = max([shared_step, *sides])  # Up to this step, a new point may overrule an old one.
        reread: set[str] = set()
        for journal, _ in journals:
            reader = readers[journal]
            if journal not in self._cursors:
                reread.update(reader.names)
                if reader.damage:
                    reread.update(sent[journal].names)
                self._cursors[journal] = JournalCursor(reader, reader.open_number)
                list(self._cursors[journal].advance())  # They are read below.
                continue
            for batch in self._cursors[journal].advance():
                for name, points in batch.items():
                    if journal != JournalId(newest.attempt) or points.steps[0] <= contested:
                        reread.add(name)
                    elif name in self._metrics:
                        self._metrics[name].add(points)
                    else:
                        self._metrics[name] = _Metric(points)
        for name in reread:
            pieces = ((_best_points(name, readers[one], sent[one]), segment) for one, segment in journals)
            self._metrics[name] = _Metric(lineage.join(pieces))
        self._segments = segments

    def curves(self) -> dict[str, Points]:
        """By name. A curve that has not changed is the same object as before."""
        curves = {}
        for name, metric in sorted(self._metrics.items()):
            companion = name + NON_FINITE
            while companion in self._metrics or companion in curves:
                companion += "*"
            pair = {name: metric.finite.points, companion: metric.non_finite.points}
            curves.update({key: points for key, points in pair.items() if len(points.steps)})
        return curves
