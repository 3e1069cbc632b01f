"""A run folder that an outlet looks at again and again, and of which it parses only what has changed."""

import os
from pathlib import Path

from milepost.core.store.artifacts import INDEX_NAME
from milepost.core.store.files import Stamp, names_in, stamp_of
from milepost.core.store.folder import RunFolder, checkpoints_named
from milepost.core.store.records import RUNNING, AttemptRecord, Checkpoint


class CheckpointList:
    """The checkpoints or the snapshots in a folder."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._names: list[str] = []
        self._by_name: dict[str, Checkpoint] = {}
        self._checkpoints: list[Checkpoint] = []

    def read(self) -> list[Checkpoint]:
        """As they are now. While they stay the same, so does the list, which the caller must not change."""
        names = names_in(self._path)
        if names != self._names:
            new = checkpoints_named(self._path, set(names).difference(self._by_name))
            known = self._by_name | {one.path.name: one for one in new}
            self._by_name = {name: known[name] for name in sorted(names) if name in known}
            self._names = names
            if new or len(self._by_name) != len(known):  # Else only a temporary file has come or gone.
                self._checkpoints = list(self._by_name.values())
        return self._checkpoints


class FollowedFolder(RunFolder):
    """A record that has not changed stays the same object, and so does a list of them.

    Only the holder of the lock changes an attempt's own files. So while one attempt trains, the earlier ones can gain
    side journals and artifacts, and nothing else of them is looked at.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, warn=False)
        self._known_records: dict[int, tuple[Stamp, AttemptRecord | None]] = {}
        self._surveyed: list[AttemptRecord] = []
        self._surveys = 0  # How often all records have been looked at.
        self._attempt_names: list[str] = []  # At the last survey.
        self._state: object = None
        self._checkpoint_list = CheckpointList(self.checkpoints_path)
        self._snapshot_list = CheckpointList(self.ema_snapshots_path)

    def is_still_training(self) -> bool:
        """Whether the newest attempt was running at the last look, and has not said otherwise since."""
        return self._training_attempt() is not None

    def has_only_trained(self) -> bool:
        """Whether the same attempt has trained since the last call, and no other file than its own has changed."""
        FollowedFolder.attempts(self)
        before = self._state
        self._state = self._surveys, self._attached()
        return self._state == before

    def attempts(self) -> list[AttemptRecord]:
        newest = self._training_attempt()
        # Without a loop, an attempt's first point may move its base back.
        if newest is None or newest.base != self._surveyed[-1].base:
            self._surveys += 1
            names = names_in(self.path / "attempts")
            self._surveyed = super().attempts()
            # Else a launch is about to write the record of the next.
            is_last = self._surveyed[-1].number == max(self.attempt_numbers())
            self._attempt_names = names if is_last else []
        elif newest is not self._surveyed[-1]:
            self._surveyed = [*self._surveyed[:-1], newest]
        return self._surveyed

    def outlines(self) -> list[AttemptRecord]:
        return self.attempts()

    def _training_attempt(self) -> AttemptRecord | None:
        if not self._attempt_names or self._surveyed[-1].status != RUNNING:
            return None
        if names_in(self.path / "attempts") != self._attempt_names:
            return None
        newest = self.read_attempt(self._surveyed[-1].number)
        if newest is None or newest.status != RUNNING or not self.lock.is_held():
            return None
        return newest

    def _attached(self) -> list[object]:
        """Changes with what other processes attach to a live run, as a replay or an evaluation does."""
        found: list[object] = []
        newest = self.attempt_path(self._surveyed[-1].number).name
        start = f"{self.path}/attempts"
        # Most attempts have neither. `access` is the quickest to say so, and the more so from their folder.
        folder = os.open(start, os.O_RDONLY)
        try:
            for name in self._attempt_names:
                if os.access(f"{name}/side", os.F_OK, dir_fd=folder):
                    found.append(names_in(f"{start}/{name}/side"))
                if name != newest and os.access(f"{name}/{INDEX_NAME}", os.F_OK, dir_fd=folder):
                    found.append(stamp_of(f"{start}/{name}/{INDEX_NAME}"))
        finally:
            os.close(folder)
        return found

    def read_attempt(self, number: int) -> AttemptRecord | None:
        stamp = stamp_of(self.record_path(number))
        if stamp is None:
            return super().read_attempt(number)
        if number not in self._known_records or self._known_records[number][0] != stamp:
            self._known_records[number] = stamp, super().read_attempt(number)
        return self._known_records[number][1]

    def all_checkpoints(self) -> list[Checkpoint]:
        return self._checkpoint_list.read()

    def all_ema_snapshots(self) -> list[Checkpoint]:
        return self._snapshot_list.read()

    def _saved_by(self, number: int) -> list[Checkpoint]:
        return [one for one in self.all_checkpoints() if one.attempt == number]
