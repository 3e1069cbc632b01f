"""What earlier launches of a run without a loop have logged, and moving a launch's own points back to step 0."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.store.artifacts import EncodedMedium, newest_versions
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Integers
from milepost.core.store.media import branch_media
from milepost.core.store.records import COMPLETED, Artifact, JournalId, Position


class History:
    """The branch up to `end`, where this launch has taken over."""

    def __init__(self, run: Path, end: Position) -> None:
        self.end = end
        self._folder = RunFolder(run, warn=False)
        self._known: dict[str, tuple[Integers, Integers]] = {}

    @property
    def is_complete(self) -> bool:
        record = self._folder.read_attempt(self.end.attempt)
        return record is not None and record.status == COMPLETED

    def first_repeated(self, names: Iterable[str], at: int) -> int | None:
        """The step from which a script is running again if it logs these names at `at`. None if they are new there."""
        found = []
        for steps, places in map(self._points, names):
            # A point that is drawn on an axis of its own, such as epochs, tells only of the step that logged it.
            found += np.where(steps == places, at, steps)[places >= at].tolist()
        return min(found, default=None)

    def has_steps_before(self, names: Iterable[str], step: int) -> bool:
        """Whether any of these names was logged after set-up, and before `step`."""
        return any(((steps > 0) & (steps < step)).any() for steps, _ in map(self._points, names))

    def has_set_up(self, name: str) -> bool:
        return bool((self._points(name)[1] == 0).any())

    def _points(self, name: str) -> tuple[Integers, Integers]:
        """The steps that have logged a name, and where each is drawn."""
        if name not in self._known:
            curve = self._folder.curve(name, self.end)
            media = np.array([(one.step, one.drawn_at) for one in self._media if one.name == name], np.int64)
            steps, places = media.reshape(-1, 2).T
            self._known[name] = np.append(curve.steps, steps), np.append(curve.drawn_at, places)
        return self._known[name]

    @cached_property
    def _media(self) -> list[Artifact]:
        return branch_media(self._folder.branch(self.end), self._folder.all_artifacts())


def copy_to_set_up(number: int, files: AttemptFiles, placed: Collection[str]) -> None:
    """Store all that attempt `number` has logged at step 0 of `files`. The curves in `placed` are drawn as before."""
    folder = RunFolder(files.folder.path)
    for name in folder.names_in(JournalId(number)):
        points = folder.points_in(JournalId(number), name)
        for at, value, when in zip(*(one.tolist() for one in (points.drawn_at, *points[1:3])), strict=True):
            files.journal.append_drawn(0, at if name in placed else 0, (name,), [value].copy, when)
    artifacts = newest_versions(one for one in folder.all_artifacts() if one.attempt == number)
    files.artifacts.add_media(_renumbered(folder, [one for one in artifacts if one.is_medium]))
    for one in artifacts:
        if not one.is_medium:
            with folder.open_artifact(one) as content:
                files.artifacts.add(0, one.name, content)


def _renumbered(folder: RunFolder, media: Iterable[Artifact]) -> Iterator[EncodedMedium]:
    counts: Counter[str] = Counter()
    for one in media:
        metadata = {**(one.metadata or {}), "number": counts[one.name]}
        counts[one.name] += 1
        yield EncodedMedium(0, one.name, one.kind, metadata, folder.read_artifact(one))
