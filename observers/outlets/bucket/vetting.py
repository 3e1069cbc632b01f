"""Checking a run's small files by their paths, before they go to a bucket and after they have come from one."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import PurePosixPath

from milepost.core.store.artifacts import INDEX_NAME, ArtifactIndex, newest_versions
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Artifact, AttemptRecord
from milepost.core.store.upkeep.verification import damage_in, verify_artifact
from milepost.observers.outlets.bucket.index import relative
from milepost.observers.outlets.bucket.local_files import LISTED_FOLDERS


class Vetting:
    """Serves one pass over the files, and reads each index of artifacts at most once. Journals are not its job."""

    def __init__(self, folder: RunFolder, artifacts: Sequence[Artifact] = ()) -> None:
        """If there are `artifacts`, no other of their attempts will be asked about."""
        self._folder = folder
        self._artifacts: dict[int, dict[str, Artifact]] = {}
        for artifact in artifacts:
            self._artifacts.setdefault(artifact.attempt, {})[artifact.file] = artifact

    @cached_property
    def _attempts(self) -> dict[int, AttemptRecord]:
        return {attempt.number: attempt for attempt in self._folder.attempts()}

    def _index(self, number: int) -> ArtifactIndex:
        if number not in self._attempts:
            return ArtifactIndex([], [])
        return self._folder.artifact_index(self._attempts[number])

    def damage(self, path: str) -> list[str] | None:
        """None if the record that would have its checksum does not list it, as just after it was written."""
        match PurePosixPath(path).parts:
            case ("sources", _):
                return self._sources_damage(path)
            case ("attempts", number, name) if number.isdecimal() and name == INDEX_NAME:
                return self._index(int(number)).damage
            case ("attempts", number, kind, _) if number.isdecimal() and kind in LISTED_FOLDERS:
                return self._artifact_damage(int(number), path)
        return []

    def _sources_damage(self, path: str) -> list[str] | None:
        folder = self._folder
        for attempt in self._attempts.values():
            if relative(folder, folder.sources_path(attempt.code.get("digest", ""))) == path:
                return damage_in(partial(folder.sources_archive, attempt))
        return None

    def _artifact_damage(self, number: int, path: str) -> list[str] | None:
        if number not in self._artifacts:
            self._artifacts[number] = {one.file: one for one in newest_versions(self._index(number).artifacts)}
        if path not in self._artifacts[number]:
            return None
        return damage_in(partial(verify_artifact, self._folder, self._artifacts[number][path]))
