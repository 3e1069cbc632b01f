"""One attempt's files in the run folder: its record, journal, artifacts and output. Only the first rank has them."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from milepost.core.errors import DamageError
from milepost.core.media.media_writer import MediaWriter
from milepost.core.store.artifacts import ArtifactWriter
from milepost.core.store.code.code_archive import zip_code
from milepost.core.store.files import sync_folder, writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.journal_writer import JournalWriter
from milepost.core.store.lock import RunLock
from milepost.core.store.records import CLOSE, DIVERGED, Alert, AttemptRecord

MAX_ALERTS = 1000  # The record is written whole at every save.


class AttemptView(Protocol):
    """What an outlet may know of an attempt. All else it reads from the folder."""

    folder: RunFolder

    @property
    def number(self) -> int:
        """That of the newest attempt in the folder."""

    def flush(self) -> None:
        """Make every point so far visible to readers."""

    def sync(self) -> None:
        """As `flush`, and wait for the media too."""


class AttemptFiles:
    """Nothing is on disk before `create`, so that relaunching a finished run need not leave an attempt.

    `on_created` is called once they are there. Any thread may call any method.
    """

    def __init__(
        self,
        folder: RunFolder,
        lock: RunLock,
        record: AttemptRecord,
        sources: Mapping[str, bytes],
        on_created: Callable[[], None],
    ) -> None:
        self.folder = folder
        self.lock = lock
        self.record = record
        self.exist = False
        self.journal = JournalWriter(guard=lock.confirm)
        self.artifacts = ArtifactWriter(folder.attempt_path(record.number), record.number)
        self.media = MediaWriter(self.artifacts, lock.confirm)
        # No resume executes this step again, so a point that still comes for it must be made durable at once.
        self.saved_step = None if record.base is None else record.base.step
        self._sources = sources
        self._on_created = on_created
        self._updating = threading.RLock()

    @property
    def number(self) -> int:
        if self.exist:
            return self.record.number
        return self.record.number - 1

    def create(self) -> None:
        """Only the first call does anything."""
        with self._updating:
            if self.exist:
                return
            path = self.folder.attempt_path(self.record.number)
            with writing(self.folder.path):
                self.lock.confirm()
                path.mkdir(parents=True)
                self._store_sources()
                self.journal.start(path)
                self.folder.write_attempt(self.record)  # Last, since it is what makes the folder an attempt.
                sync_folder(path.parent)
            self.exist = True
            self._on_created()

    def update(self, **changes: Any) -> None:
        """Change fields of the record."""
        with self._updating:
            fields = vars(self.record)
            if all(fields[key] == value for key, value in changes.items()):
                return
            self.record = dataclasses.replace(self.record, **changes)
            if self.exist:
                with writing(self.folder.path):
                    self.lock.confirm()
                    self.folder.write_attempt(self.record)

    def add_inexact(self, reason: str) -> None:
        with self._updating:
            self.update(inexact=[*self.record.inexact, reason])

    def add_alert(self, alert: Alert) -> None:
        with self._updating:
            self.update(alerts=[*self.record.alerts, alert][-MAX_ALERTS:])

    def add_alert_later(self, alert: Alert) -> None:
        """It reaches the disk with the record's next change, so that a flood does not slow training."""
        with self._updating:
            self.record = dataclasses.replace(self.record, alerts=[*self.record.alerts, alert])

    def set_verdict(self, verdict: str, evidence: str) -> None:
        """A difference is also a reason not to be exact. It replaces that of an earlier verdict."""
        with self._updating:
            reasons = [reason for reason in self.record.inexact if reason != _as_reason(self.record.evidence)]
            if verdict in (CLOSE, DIVERGED):
                reasons.append(_as_reason(evidence))
            self.update(verdict=verdict, evidence=evidence, inexact=reasons)

    def update_with_counts(self, **changes: Any) -> None:
        """Also note how much is durable. A file that is cut short later cannot tell that by itself."""
        self.update(journal_rows=self.journal.durable_rows, artifact_count=self.artifacts.count, **changes)

    def flush(self) -> None:
        if self.exist:
            self.journal.flush()

    def sync(self) -> None:
        """Make every point and medium so far durable."""
        if self.exist:
            self.journal.flush(durable=True)
            self.media.sync()

    def close(self) -> None:
        try:
            self.journal.close()
        finally:
            self.media.close()

    def append_output(self, lines: str) -> None:
        # The journal reports a folder that cannot be written; a print must not be where that surfaces.
        with suppress(OSError):
            self.lock.confirm()
            with open(self.folder.output_path(self.record.number), "a", encoding="utf-8", errors="replace") as file:
                file.write(lines)

    def _store_sources(self) -> None:
        archive = zip_code(self._sources)
        self._sources = {}
        with suppress(FileNotFoundError):
            if self.folder.sources_path(self.record.code["digest"]).read_bytes() == archive:
                return
        try:
            self.folder.sources_archive(self.record)  # Another zlib may have packed the same files.
        except DamageError:  # No earlier attempt ran this code, or its copy is spoilt.
            self.folder.write_sources(self.record, archive)


def _as_reason(evidence: str) -> str:
    return f"beside the record, {evidence}"
