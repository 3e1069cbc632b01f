"""The step of a checkpoint, whose points come partly from before a resume and partly from after it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from milepost.core.run.recording.values import Scalar
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.journal.journal_writer import JournalWriter
from milepost.core.store.media import branch_media
from milepost.core.store.records import JournalId, Position


class Seam:
    """A reader takes all points of one name at that step from the later attempt. So an attempt that logs `lr` after an
    epoch must bring along the `lr` of the epoch's last step. Those are the points up to the time `covers_until`.
    """

    def __init__(self, run: Path, base: Position, covers_until: float) -> None:
        self.step = base.step
        self.is_before_place: Callable[[], bool] = lambda: False
        self._folder = RunFolder(run, warn=False)
        self._base = base
        self._covers_until = covers_until if base.step else 0  # All of step 0 runs again.
        self._joined: set[tuple[str, int]] = set()

    def join(
        self, journal: JournalWriter, at: int, names: Sequence[str], values: Sequence[Scalar]
    ) -> tuple[list[str], list[Scalar]]:
        """Returns what to append of a row that is drawn at `at`, once its earlier points are in `journal`."""
        row = dict(zip(names, values, strict=True))
        for name in [name for name in names if (name, at) not in self._joined]:
            covered = self._covered(name, at)
            if len(covered.steps) and self.is_before_place():
                del row[name]
                continue
            self._joined.add((name, at))
            for when, value in zip(covered.times.tolist(), covered.values.tolist(), strict=True):
                if at == self.step:
                    journal.append_dated(self.step, when, {name: value})
                else:
                    journal.append_drawn(self.step, at, (name,), [value].copy, when)
        return list(row), list(row.values())

    def first_number(self, name: str) -> int | None:
        """Where this attempt goes on counting the step's media of one name. None if it only repeats one of them."""
        covered = self._covered_media.get(name, 0)
        if covered and self.is_before_place():
            return None
        return covered

    @cached_property
    def _covered_media(self) -> dict[str, int]:
        media = branch_media(self._segments, self._folder.all_artifacts())
        return {one.name: one.number + 1 for one in media if one.logged_at <= self._covers_until}

    @cached_property
    def _segments(self) -> list[lineage.Segment]:
        return [one._replace(first=self.step) for one in self._folder.branch(self._base) if one.last == self.step]

    def _covered(self, name: str, at: int) -> Points:
        points = lineage.join((self._folder.points_in(JournalId(one.attempt), name), one) for one in self._segments)
        is_here = (points.steps == self.step) & (points.drawn_at == at)  # No later point overrules the others.
        return points.take(is_here & (points.times <= self._covers_until))
