"""A run folder as of one moment, read again only where its files have changed."""

from pathlib import Path

import xxhash

from milepost.core.store import lineage
from milepost.core.store.artifacts import INDEX_NAME, ArtifactIndex
from milepost.core.store.files import Stamp, names_in, stamp_of
from milepost.core.store.folder import ATTEMPT_NAME
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.records import RUNNING, Artifact, AttemptRecord, Checkpoint, JournalId, Position
from milepost.observers.outlets.followed import FollowedFolder

# Raise it when the `runs` document gains a field, and runs that were mirrored before are described once more.
_DESCRIPTION = 4


class FolderView(FollowedFolder):
    """Answers as of the last `refresh`. A list that has not changed stays the same object."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.readers: dict[JournalId, JournalReader] = {}
        self.refreshed: list[JournalId] = []  # The journals that the last `refresh` looked at.
        self.logs: list[tuple[Path, Stamp | None]] = []  # The output of each attempt of the branch.
        self.index_damage: list[str] = []
        self._attempts: list[AttemptRecord] = []
        self._branch: list[lineage.Segment] = []
        self._is_whole = False  # Whether the last `refresh` got to its end, and left nothing out.
        self._stamped_indexes: dict[int, tuple[object, ArtifactIndex]] = {}
        self._artifacts: list[Artifact] = []
        self._checkpoints: list[Checkpoint] = []

    def fingerprint(self) -> str:
        """Changes whenever the folder does, or its trainer dies. No file is read."""
        journals = [self.journal_path(one) / name for one in self.journals() for name in (OPEN_NAME, SEALED_NAME)]
        places = list(map(self.attempt_path, self.attempt_numbers()))
        files = [[stamp_of(place / name) for place in places] for name in (ATTEMPT_NAME, INDEX_NAME, "output.log")]
        saved = sorted(names_in(self.checkpoints_path))
        state = (self.path, self.lock.is_held(), files, list(map(stamp_of, journals)), saved, sorted(self.pinned()))
        return xxhash.xxh3_64_hexdigest(ascii((_DESCRIPTION, state)).encode())

    def refresh(self) -> bool:
        """Returns whether the run has only trained since the last call."""
        # Attempts come first, so that one that is seen to have ended is seen with all its points and files.
        has_only_trained = self.has_only_trained() and self._is_whole
        self._is_whole = False
        self._attempts = self._surveyed
        if has_only_trained:
            newest = self._attempts[-1]
            self.logs = [*self.logs[:-1], self._log_of(newest.number)]
            self._read_indexes([newest])
            journals = [JournalId(newest.number)]
        else:
            segments = lineage.branch(self._attempts)
            if segments != self._branch:
                self._branch = segments
            self.logs = [self._log_of(segment.attempt) for segment in segments]
            self._read_indexes(self._attempts)
            journals = self.journals()
        self._checkpoints = super().all_checkpoints()
        self._read_journals(journals)
        self._is_whole = self.refreshed == journals
        return has_only_trained

    def _log_of(self, number: int) -> tuple[Path, Stamp | None]:
        path = self.output_path(number)
        return path, stamp_of(path)

    def _read_journals(self, journals: list[JournalId]) -> None:
        if not all(journal in self.readers for journal in journals):
            statuses = {attempt.number: attempt.status for attempt in self._attempts}
            journals = [
                one for one in journals if one in self.readers or self._is_ready(one, statuses.get(one.attempt))
            ]
        for journal in journals:
            self.readers[journal] = super().reader(journal)
        self.refreshed = journals

    def _is_ready(self, journal: JournalId, status: str | None) -> bool:
        """Not if its attempt is newer than those that were read, or if its files are still being created."""
        if status is None:
            return False
        may_be_new = journal.side or status == RUNNING
        return not may_be_new or stamp_of(self.journal_path(journal) / OPEN_NAME) is not None

    def _read_indexes(self, attempts: list[AttemptRecord]) -> None:
        has_changed = False
        for attempt in attempts:
            stamp = stamp_of(self.index_path(attempt.number))
            if attempt.number not in self._stamped_indexes or self._stamped_indexes[attempt.number][0] != stamp:
                self._stamped_indexes[attempt.number] = stamp, self.artifact_index(attempt)
                has_changed = True
        if has_changed or len(attempts) > 1:  # With several, the last call may have been cut short.
            self._artifacts = []
            self.index_damage = []
            for attempt in self._attempts:
                _, index = self._stamped_indexes[attempt.number]
                self._artifacts += index.artifacts
                self.index_damage += index.damage

    def attempts(self) -> list[AttemptRecord]:
        return self._attempts

    def branch(self, end: Position | None = None) -> list[lineage.Segment]:
        if end is None:
            return self._branch
        return super().branch(end)

    def step(self) -> int:
        return self.step_of(self._attempts[-1])

    def all_artifacts(self) -> list[Artifact]:
        return self._artifacts

    def all_checkpoints(self) -> list[Checkpoint]:
        return self._checkpoints

    def reader(self, journal: JournalId) -> JournalReader:
        return self.readers.get(journal) or JournalReader(self.journal_path(journal), warn=False)

    def last_sign_of_life(self) -> float:
        newest = self._attempts[-1]
        stamp = stamp_of(self.attempt_path(newest.number) / OPEN_NAME)
        written = stamp.modified / 1e9 if stamp else 0
        return newest.stopped or max(newest.started, written)
