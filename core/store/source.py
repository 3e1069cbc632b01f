"""What it takes to read a run, wherever it is stored."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from milepost.core.errors import DamageError, DamageWarning
from milepost.core.store import lineage
from milepost.core.store.code.code_archive import unzip_code
from milepost.core.store.journal.blocks import Points
from milepost.core.store.labels import LabelLog
from milepost.core.store.media import media_by_name
from milepost.core.store.records import Artifact, AttemptRecord, Checkpoint, JournalId, Manifest, Parent, Position


class RunSource(ABC):
    """A run's raw records. Every kind of storage joins them into curves with the same code, here.

    Each call shows the run as it is now.
    """

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def bucket_url(self) -> str | None:
        """If it is read from a bucket."""
        return None

    @abstractmethod
    def manifest(self) -> Manifest: ...

    def name_now(self, other: Parent) -> str | None:
        """What that run is called by now, if it is stored beside this one."""
        return None

    def parent(self) -> Parent | None:
        """Under the name that it has now."""
        parent = self.manifest().parent
        if parent is None:
            return None
        return replace(parent, name=self.name_now(parent) or parent.name)

    @abstractmethod
    def attempts(self) -> list[AttemptRecord]:
        """Oldest first. One that was killed has the status DEAD."""

    def newest_attempt(self) -> tuple[AttemptRecord, int]:
        """With the number of attempts. It may take less reading than all of them."""
        attempts = self.attempts()
        return attempts[-1], len(attempts)

    def outlines(self) -> list[AttemptRecord]:
        """The attempts, of which only `number`, `base` and `holes` count. Every curve needs them."""
        return self.attempts()

    @abstractmethod
    def all_checkpoints(self) -> list[Checkpoint]:
        """Those of abandoned tails too."""

    @abstractmethod
    def all_artifacts(self) -> list[Artifact]:
        """Those of abandoned tails too, in the order they were added."""

    @abstractmethod
    def read_artifact(self, artifact: Artifact) -> bytes:
        """Raises DamageError unless it is what was added."""

    @abstractmethod
    def journals(self) -> list[JournalId]: ...

    @abstractmethod
    def names_in(self, journal: JournalId) -> list[str]: ...

    @abstractmethod
    def points_in(self, journal: JournalId, name: str) -> Points:
        """Empty if the journal has no such metric."""

    def points_by_name(self, journal: JournalId) -> Callable[[str], Points]:
        """`points_in` for many names. It need not show what is logged from now on."""
        return partial(self.points_in, journal)

    @abstractmethod
    def step(self) -> int:
        """How far the newest attempt has got."""

    def progress(self, attempt: AttemptRecord) -> object:
        """Changes whenever a live attempt has logged something. Where that is costly to tell, it always changes."""
        return time.monotonic()

    def sources_archive(self, attempt: AttemptRecord) -> bytes | None:
        """The attempt's code as a zip file, if it is stored as one. Raises DamageError unless it is intact."""
        return None

    def read_source(self, attempt: AttemptRecord, name: str) -> bytes | None:
        """One file of the attempt's code, if it is stored and intact."""
        try:
            archive = self.sources_archive(attempt)
            return archive and unzip_code(archive, attempt, f"the code of run {self.name!r}").get(name)
        except DamageError as error:
            warnings.warn(str(error), DamageWarning, stacklevel=2)
            return None

    def stored_labels(self) -> LabelLog | None:
        return None

    def label_log(self, newest: AttemptRecord | None = None) -> LabelLog:
        """A caller that has the `newest` attempt saves the reading of it."""
        try:
            stored = self.stored_labels()
        except DamageError as error:
            warnings.warn(f"{error}. The labels there are left out.", DamageWarning, stacklevel=2)
            stored = None
        if stored is not None:
            return stored
        newest = newest or self.newest_attempt()[0]
        return LabelLog.from_launch(newest.config, newest.meta)

    def pinned(self) -> set[Position]:
        """The checkpoints that `milepost pin` protects."""
        return set()

    def branch(self, end: Position | None = None) -> list[lineage.Segment]:
        return lineage.branch(self.outlines(), end)

    def checkpoints(self) -> list[Checkpoint]:
        return lineage.branch_checkpoints(self.branch(), self.all_checkpoints())

    def artifacts(self) -> list[Artifact]:
        return lineage.branch_artifacts(self.branch(), self.all_artifacts())

    def media(self) -> dict[str, list[Artifact]]:
        return media_by_name(self.branch(), self.all_artifacts())

    def metric_names(self) -> list[str]:
        journals = lineage.branch_journals(self.branch(), self.journals())
        return sorted({name for journal, _ in journals for name in self.names_in(journal)})

    def curve(self, name: str, end: Position | None = None) -> Points:
        return CurveReader(self).curve(name, end)


class CurveReader:
    """Reads many curves of a run, and looks only once at what they share: its attempts and its journals.

    So it need not show what the run logs later. It keeps no points.
    """

    def __init__(self, source: RunSource) -> None:
        self.source = source
        self._attempts = source.outlines()
        self._journals: dict[int, list[JournalId]] = {}
        for journal in source.journals():
            self._journals.setdefault(journal.attempt, []).append(journal)
        self._opened: dict[JournalId, Callable[[str], Points]] = {}

    @cached_property
    def _main(self) -> list[lineage.Segment]:
        return lineage.branch(self._attempts)

    def branch(self, end: Position | None = None) -> list[lineage.Segment]:
        if end is None:
            return self._main
        return lineage.branch(self._attempts, end)

    def journals_of(self, attempt: int) -> list[JournalId]:
        return self._journals.get(attempt, [])

    def points_in(self, journal: JournalId, name: str) -> Points:
        if journal not in self._opened:
            self._opened[journal] = self.source.points_by_name(journal)
        return self._opened[journal](name)

    def curve(self, name: str, end: Position | None = None) -> Points:
        segments = self.branch(end)
        for hole in lineage.branch_holes(segments, self._attempts):
            warnings.warn(f"run {self.source.name!r} lacks points: {hole}", DamageWarning, stacklevel=2)
        return self.along(segments, partial(self.points_in, name=name))

    def tails(self, name: str) -> dict[int, Points]:
        """By attempt, what it logged beyond where the branch left it."""
        kept = {segment.attempt: segment.last for segment in self.branch()}
        tails = {}
        for attempt in self._attempts[:-1]:
            beyond = lineage.Segment(attempt.number, kept.get(attempt.number, -1) + 1, lineage.OPEN_END)
            points = self.along([beyond], partial(self.points_in, name=name))
            if len(points.steps):
                tails[attempt.number] = points
        return tails

    def along(self, segments: list[lineage.Segment], points_in: Callable[[JournalId], Points]) -> Points:
        """A curve, from its points in each journal."""
        journals = [journal for segment in segments for journal in self.journals_of(segment.attempt)]
        feeding = lineage.branch_journals(segments, journals)
        return lineage.join((points_in(journal), segment) for journal, segment in feeding)
