"""The runs of one place, kept up to date at a bounded cost however many there are."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from milepost.analysis.pages.gallery import read_media
from milepost.analysis.pages.history import History, read_history
from milepost.analysis.pages.review import Review, review
from milepost.analysis.reading.media import MediaItem
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.runs import FolderRuns, Runs
from milepost.analysis.reading.summary import DAMAGE, FIELDS, Summary, damage_reason, summarize
from milepost.core.errors import NotFoundError
from milepost.core.store.files import Stamp, stamp_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import RUNNING
from milepost.core.store.sweeps import Sweep, SweepFolder, sweep_names

# The seconds that one refresh may spend on runs that it has never read, and on looking again at stopped ones.
_READING_SECONDS = 0.5
_SHOWN_SECONDS = 0.04
_OTHERS_SECONDS = 0.01
_REVIEW_SECONDS = 30
_LISTING_SHARE = 0.15  # Of the time that passes.
_OWN_FIELDS = [name for name in FIELDS if name not in ("verdict", "result")]  # These follow from the attempt.


@dataclass(frozen=True, eq=False)
class Entry:
    """A run as it was last seen. One that changes gets a new entry, so whatever follows from this one can be kept."""

    summary: Summary
    revision: int
    signature: object  # It changes when the run does.

    @cached_property
    def history(self) -> History | None:
        with suppress(*DAMAGE):
            return read_history(self.summary.name, self.summary.run)
        return None

    @cached_property
    def media(self) -> dict[str, list[MediaItem]]:
        with suppress(*DAMAGE):
            return read_media(self.summary.run)
        return {}


class Catalogue:
    """Live runs are read at every refresh. Stopped ones take turns, and those on the screen get more of them."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs
        self.entries: OrderedDict[str, Entry] = OrderedDict()  # The one that has waited longest comes first.
        self.unread: list[str] = []
        self.sweeps: dict[str, Sweep | str] = {}  # Or why one cannot be read. Only a folder has any.
        self.revision = 0
        self._settled_sweeps: dict[str, Stamp | None] = {}  # They stay as they are until their record changes.
        self._listing_due = 0.0
        self._reviewed: tuple[object, Review] | None = None

    def review_of(self, entry: Entry) -> Review:
        """It reads every curve, so that of a live run is renewed only now and then."""
        run = entry.summary
        age = entry.revision
        if run.status == RUNNING:
            age = int(time.monotonic() / _REVIEW_SECONDS)
        key = (run.name, run.status, run.attempts, run.newest and run.newest.incidents, age)
        if self._reviewed is None or self._reviewed[0] != key:
            self._reviewed = key, review(run)
        return self._reviewed[1]

    def refresh(self, shown: Iterable[str] = ()) -> None:
        if time.monotonic() >= self._listing_due:
            self._list()
        if isinstance(self.runs, FolderRuns):
            self._read_sweeps(self.runs.path)
        shown = set(shown)
        for name in [name for name, entry in self.entries.items() if entry.summary.status == RUNNING]:
            self._read(name, self.entries[name].summary.run)  # Its readers take up where they left off.
        stopped = [name for name, entry in self.entries.items() if entry.summary.status != RUNNING]
        self._read_for(_SHOWN_SECONDS, [name for name in stopped if name in shown])
        self._read_for(_OTHERS_SECONDS, [name for name in stopped if name not in shown])
        del self.unread[: self._read_for(_READING_SECONDS, self.unread)]

    def forget_all(self) -> None:
        self.entries.clear()
        self.revision += 1
        self._reviewed = None
        self._listing_due = 0.0

    def _list(self) -> None:
        began = time.monotonic()
        listed = list(self.runs)
        self._listing_due = began + (time.monotonic() - began) / _LISTING_SHARE
        known = {*self.entries, *self.unread}
        # The newest first, as far as that can be told, since the table begins with them.
        new = sorted((name for name in reversed(listed) if name not in known), key=self._last_touched, reverse=True)
        self.unread = [*new, *self.unread]
        for name in self.entries.keys() - listed:
            self._forget(name)

    def _read_sweeps(self, root: Path) -> None:
        sweeps: dict[str, Sweep | str] = {}
        settled = {}
        for name in sweep_names(root):
            try:
                folder = SweepFolder(root, name)
                stamp = stamp_of(folder.record_path)
                is_known = name in self._settled_sweeps and self._settled_sweeps[name] == stamp
                sweep = self.sweeps[name] if is_known else folder.read()
            except DAMAGE as error:
                sweep = damage_reason(error)
            sweeps[name] = sweep
            if isinstance(sweep, Sweep) and all(trial.state != "running" for trial in sweep.trials):
                settled[name] = stamp
            if sweep is not self.sweeps.get(name) and repr(sweep) != repr(self.sweeps.get(name)):  # A score may be NaN.
                self.revision += 1
        self.revision += len(self.sweeps.keys() - sweeps.keys())
        self.sweeps = sweeps
        self._settled_sweeps = settled

    def _last_touched(self, name: str) -> int:
        if not isinstance(self.runs, FolderRuns):
            return 0
        stamp = stamp_of(self.runs.path / name)
        return stamp.modified if stamp else 0

    def _read_for(self, seconds: float, names: list[str]) -> int:
        """Returns how many of the names there was time for."""
        deadline = time.monotonic() + seconds
        for count, name in enumerate(names):
            if time.monotonic() > deadline:
                return count
            try:
                # A new reader, since the files may have been repaired, fetched, or made by another run of this name.
                self._read(name, self.runs[name])
            except NotFoundError:
                self._forget(name)
        return len(names)

    def _read(self, name: str, run: Run) -> None:
        summary = summarize(name, run)
        known = self.entries.get(name)
        if known is not None and run is known.summary.run and summary.created != known.summary.created:
            self._forget(name)  # It is another run now, or none.
            return
        signature = _signature(summary)
        if known is None or known.signature != signature:
            self.revision += 1
            summary.leaves  # noqa: B018  # Every filter needs them, and here the time that they take is counted.
            self.entries[name] = Entry(summary, self.revision, signature)
        self.entries.move_to_end(name)

    def _forget(self, name: str) -> None:
        self.entries.pop(name, None)
        self.revision += 1


def _signature(summary: Summary) -> object:
    marks: list[object] = [getattr(summary, name) for name in _OWN_FIELDS]
    source = summary.run._source
    newest = summary.newest
    if newest is None:
        return marks
    marks += [newest.stopped, newest.verdict, len(newest.alerts), newest.incidents]
    with suppress(*DAMAGE):
        # A replay or an evaluation adds a journal to a run that has stopped, and `gc` takes checkpoints from it.
        marks += [source.journals(), len(source.all_checkpoints())]
        if newest.status == RUNNING or isinstance(source, RunFolder):  # A copy may bring the journal last.
            marks.append(source.progress(newest))  # type: ignore[arg-type]  # Only its number counts.
    return marks
