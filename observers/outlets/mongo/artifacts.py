"""Sending a run's artifacts and media, and choosing those that its `runs` document lists."""

from collections.abc import Sequence

from bson import ObjectId

from milepost.core.store import lineage
from milepost.core.store.artifacts import absent_from, joined
from milepost.core.store.media import branch_media, newest_as_files
from milepost.core.store.records import Artifact
from milepost.observers.outlets.mongo.connection import Document
from milepost.observers.outlets.mongo.display import MAX_LISTED, describe_artifacts
from milepost.observers.outlets.mongo.files import FileWriter
from milepost.observers.outlets.mongo.folder_view import FolderView
from milepost.observers.outlets.mongo.records import RecordWriter


class ArtifactSender:
    """A run may have tens of thousands. As long as they are only added to, only the new ones are looked at."""

    def __init__(self, folder: FolderView, files: FileWriter, records: RecordWriter) -> None:
        self.lost: list[str] = []
        self._folder = folder
        self._files = files
        self._records = records
        self._listed: list[Artifact] | None = None  # The folder's, at the last call.
        self._all = records.artifacts  # With those that only the database still knows of.
        self._slots: set[object] = set()
        self._file_ids: dict[str, ObjectId] = {}
        self._branch: list[lineage.Segment] = []
        self._media: dict[str, Artifact] = {}  # Of the branch, the newest of each name.
        self._plain: dict[tuple[str, str], Artifact] = {}
        self._fields: Document = {}

    def send(self) -> Document:
        """Returns their fields of the `runs` document."""
        listed = self._folder.all_artifacts()
        branch = self._folder.branch()
        if branch is self._branch and (listed is self._listed or listed == self._listed):
            return self._fields
        new = None
        if branch is self._branch:
            new = self._added_in(listed)
        if new is None:
            lost = absent_from(listed, self._all)
            numbers = {one.attempt for one in lost}
            self.lost = [f"{self._folder.index_path(number)} has lost artifacts" for number in numbers]
            new = joined(self._all, listed)
            self._all = []
            self._slots = set()
            self._file_ids = {}
            self._media = {}
            self._plain = {}
        self._file_ids.update(self._files.send_artifacts(new))
        self._records.send_artifacts(new, self._file_ids, from_start=not self._all)
        self._all += new
        self._slots.update(one.slot for one in new)
        self._listed = listed
        self._branch = branch
        self._describe(new)
        return self._fields

    def _added_in(self, listed: list[Artifact]) -> list[Artifact] | None:
        """None if anything else has happened: one was replaced, put in between, lost, or must be tried again."""
        if self._files.damage or listed[: len(self._all)] != self._all:
            return None
        new = listed[len(self._all) :]
        if self.lost or any(one.slot in self._slots for one in new):
            return None
        return new

    def _describe(self, new: Sequence[Artifact]) -> None:
        for medium in branch_media(self._branch, new):
            if medium.step >= self._media.get(medium.name, medium).step:
                self._media[medium.name] = medium
        self._plain.update({(one.kind, one.name): one for one in lineage.branch_artifacts(self._branch, new)})
        media = newest_as_files(list(self._media.values())[-MAX_LISTED:])
        self._fields = describe_artifacts([*media, *self._plain.values()], self._file_ids)
