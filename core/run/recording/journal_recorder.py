"""The recorder that writes to an attempt's own journal."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from milepost.core.media.media_writer import Logged
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.recording.seam import Seam
from milepost.core.run.recording.values import Scalar
from milepost.core.store.folder import RunFolder
from milepost.core.transfer import Transfer


class JournalRecorder:
    def __init__(self, files: AttemptFiles, seam: Seam | None = None) -> None:
        self._seam = seam
        self._files = files
        self._journal = files.journal
        self._last_at: dict[str, int] = {}

    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        journal = self._journal
        if journal.error is not None:
            raise journal.error
        is_late = step == self._files.saved_step
        if is_late and self._seam is not None and step == self._seam.step:
            names, values = self._seam.join(journal, step, names, values)
            if not names:
                return
            on_host = _are_on_host(values)
        if when is not None:
            journal.append_dated(step, when, dict(zip(names, map(float, values), strict=True)))
        elif on_host:
            journal.append(step, names, values)  # type: ignore[arg-type]
        else:
            journal.append_later(step, tuple(names), Transfer(values).wait)
        if step == self._files.saved_step:  # Asked again, since a commit may have begun meanwhile.
            self._files.create()
            self._files.sync()

    def record_drawn(
        self, step: int, at: int, names: Sequence[str], values: Sequence[Scalar], when: float | None = None
    ) -> None:
        if self._journal.error is not None:
            raise self._journal.error
        if self._seam is not None and step == self._seam.step == self._files.saved_step:
            names, values = self._seam.join(self._journal, at, names, values)
            if not names:
                return
        fetch: Callable[[], Sequence[Scalar]]
        if _are_on_host(values):
            fetch = [*values].copy
        else:
            fetch = Transfer(values).wait
        self._journal.append_drawn(step, at, tuple(names), fetch, when)  # type: ignore[arg-type]
        if step == self._files.saved_step:
            self._files.create()
            self._files.sync()

    def record_at(self, step: int, name: str, value: float, at: int | None) -> int:
        if self._journal.error is not None:
            raise self._journal.error
        if step == self._files.saved_step:
            self._files.create()
        if at is None:
            at = self._last_place(step, name) + 1
        self._journal.append_at(step, name, value, at)
        self._last_at[name] = at
        return at

    def add_artifact(self, step: int, name: str, content: bytes | Path, **details: Any) -> None:
        files = self._files
        files.create()
        files.lock.confirm()
        if isinstance(content, bytes):
            files.artifacts.add(step, name, content, **details)
        else:
            with open(content, "rb") as file:
                files.artifacts.add(step, name, file, **details)

    def add_medium(self, logged: Logged) -> None:
        files = self._files
        first_number: int | None = 0
        if self._seam is not None and logged.step == self._seam.step:
            first_number = self._seam.first_number(logged.name)
        if first_number is None:  # The run has this medium already.
            return
        files.create()
        files.media.add(logged, first_number)
        if logged.step == files.saved_step:
            files.sync()

    def _last_place(self, step: int, name: str) -> int:
        if name in self._last_at:
            return self._last_at[name]
        if self._files.record.base is None:
            return -1
        earlier = self._folder.curve(name)
        return int(earlier.drawn_at[earlier.steps < step].max(initial=-1))

    @cached_property
    def _folder(self) -> RunFolder:
        """One for all names, or each would parse every record and journal again."""
        return RunFolder(self._files.folder.path)


def _are_on_host(values: Sequence[Scalar]) -> bool:
    return all(isinstance(value, float | int) for value in values)
