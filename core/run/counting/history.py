"""What earlier launches of a run without a loop have logged, and moving a launch's own points to an earlier step."""

from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from milepost.core.media.media_writer import Logged
from milepost.core.media.medium import Encoded
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.store.artifacts import newest_versions
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Integers
from milepost.core.store.media import branch_media
from milepost.core.store.names import MACHINE_METRICS
from milepost.core.store.records import COMPLETED, JournalId, Position
from milepost.core.store.source import CurveReader


class History:
    """The branch up to `end`, where this launch has taken over."""

    def __init__(self, run: Path, end: Position) -> None:
        self.end = end
        self._folder = RunFolder(run, warn=False)
        self._known: dict[str, tuple[Integers, Integers]] = {}

    @cached_property
    def has_completed(self) -> bool:
        """Whether any attempt on the branch has. One that was killed or refused since does not undo that."""
        records = [self._folder.read_attempt(one.attempt) for one in self._folder.branch(self.end) if one.last]
        return any(record is not None and record.status == COMPLETED for record in records)

    def is_evaluation(self, names: Iterable[str]) -> bool:
        """Whether all these curves are much sparser than another, which is then the training's."""
        curves = [name for name in self._folder.metric_names() if not name.startswith(MACHINE_METRICS)]
        most = max((len(self._points(name)[0]) for name in curves), default=0)
        return all(2 * len(self._points(name)[0]) < most for name in names)

    def first_repeated(self, names: Iterable[str], at: int) -> int | None:
        """The step from which a script is running again if it logs these names at `at`. None if they are new there."""
        found = []
        for steps, places in map(self._points, names):
            # A point that is drawn on an axis of its own, such as epochs, tells only of the step that logged it.
            found += np.where(steps == places, at, steps)[places >= at].tolist()
        return min(found, default=None)

    def has_steps_before(self, names: Iterable[str], step: int) -> bool:
        """Whether any of these names is drawn after set-up, and before `step`."""
        return any(((places > 0) & (places < step)).any() for _, places in map(self._points, names))

    def has_set_up(self, name: str) -> bool:
        return bool((self._points(name)[1] == 0).any())

    def _points(self, name: str) -> tuple[Integers, Integers]:
        """The steps that have logged a name, and where each is drawn."""
        if name not in self._known:
            curve = self._curves.curve(name, self.end)
            media = np.array(self._media.get(name, []), np.int64)
            steps, places = media.reshape(-1, 2).T
            self._known[name] = np.append(curve.steps, steps), np.append(curve.drawn_at, places)
        return self._known[name]

    @cached_property
    def _curves(self) -> CurveReader:
        return CurveReader(self._folder)

    @cached_property
    def _media(self) -> dict[str, list[tuple[int, int]]]:
        """By name, the step of each and where it is drawn."""
        places: dict[str, list[tuple[int, int]]] = {}
        for one in branch_media(self._folder.branch(self.end), self._folder.all_artifacts()):
            places.setdefault(one.name, []).append((one.step, one.drawn_at))
        return places


def copy_attempt(number: int, files: AttemptFiles, step: int, placed: Collection[str]) -> None:
    """Store all that attempt `number` has logged at `step` of `files`. The curves in `placed` are drawn as before."""
    folder = RunFolder(files.folder.path)
    for name in folder.names_in(JournalId(number)):
        points = folder.points_in(JournalId(number), name)
        for at, value, when in zip(*(one.tolist() for one in (points.drawn_at, *points[1:3])), strict=True):
            files.journal.append_drawn(step, at if name in placed else step, (name,), [value].copy, when)
    for one in newest_versions(one for one in folder.all_artifacts() if one.attempt == number):
        if one.is_medium:
            medium = Encoded(one.kind, folder.read_artifact(one), one.caption)
            is_placed = one.name in placed and one.drawn_at != step
            files.media.add(Logged(step, one.name, medium, one.logged_at, one.drawn_at if is_placed else None))
        else:
            with folder.open_artifact(one) as content:
                files.artifacts.add(step, one.name, content)
    files.media.sync()
