"""A run folder as of one moment, read again only where its files have changed."""

import os
from pathlib import Path

import xxhash

from milepost.core.store.files import Stamp, stamp_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.journal_reader import OPEN_NAME, SEALED_NAME, JournalReader
from milepost.core.store.records import RUNNING, Artifact, AttemptRecord, Checkpoint, JournalId

# Raise it when the `runs` document gains a field, and runs that were mirrored before are described once more.
_DESCRIPTION = 4


class FolderView(RunFolder):
    """Answers as of the last `refresh`. A list that has not changed stays the same object."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, warn=False)
        self.readers: dict[JournalId, JournalReader] = {}
        self._stamps: dict[str, object] = {}
        self._attempts: list[AttemptRecord] = []
        self._artifacts: list[Artifact] = []
        self.index_damage: list[str] = []
        self._checkpoints: list[Checkpoint] = []

    def fingerprint(self) -> str:
        """Changes whenever the folder does, or its trainer dies. No file is read."""
        journals = [self.journal_path(one) / name for one in self.journals() for name in (OPEN_NAME, SEALED_NAME)]
        files = [self._each(name) for name in ("attempt.json", "artifacts.jsonl", "output.log")]
        saved = sorted(os.listdir(self.path / "checkpoints")) if (self.path / "checkpoints").is_dir() else []
        state = (self.path, self.lock.is_held(), files, list(map(stamp_of, journals)), saved, sorted(self.pinned()))
        return xxhash.xxh3_64_hexdigest(ascii((_DESCRIPTION, state)).encode())

    def refresh(self) -> None:
        # Attempts come first, so that one that is seen to have ended is seen with all its points and files.
        if (stamp := (self.lock.is_held(), self._each("attempt.json"))) != self._stamps.get("attempts"):
            self._attempts, self._stamps["attempts"] = super().attempts(), stamp
        stamps = (len(self._attempts), self._each("artifacts.jsonl"))
        if stamps != self._stamps.get("artifacts"):
            indexes = [self.artifact_index(attempt) for attempt in self._attempts]
            self._artifacts = [artifact for index in indexes for artifact in index.artifacts]
            self.index_damage = [message for index in indexes for message in index.damage]
            self._stamps["artifacts"] = stamps
        self._checkpoints = super().all_checkpoints()
        statuses = {attempt.number: attempt.status for attempt in self._attempts}
        for journal in self.journals():
            path = self.journal_path(journal)
            may_be_new = journal.side or statuses.get(journal.attempt) == RUNNING
            being_created = may_be_new and not stamp_of(path / OPEN_NAME)
            if journal in self.readers or (journal.attempt in statuses and not being_created):
                self.readers[journal] = super().reader(journal)

    def is_still_training(self) -> bool:
        """Whether the newest attempt was running at the last `refresh`, and has not said otherwise since."""
        unchanged = (True, self._each("attempt.json")) == self._stamps.get("attempts")
        return unchanged and self._attempts[-1].status == RUNNING and self.lock.is_held()

    def attempts(self) -> list[AttemptRecord]:
        return self._attempts

    def outlines(self) -> list[AttemptRecord]:
        return self._attempts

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
        return newest.stopped or max(newest.started, stamp.modified / 1e9 if stamp else 0)

    def _each(self, name: str) -> list[Stamp | None]:
        return [stamp_of(self.attempt_path(number) / name) for number in self.attempt_numbers()]
