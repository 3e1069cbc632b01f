"""Writing the history that event files tell as a run folder."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from milepost.analysis.importing.event_file import SCALAR, Spool, Tag
from milepost.analysis.importing.restarts import Entries, History
from milepost.core.store import lineage
from milepost.core.store.artifacts import ArtifactWriter, EncodedMedium
from milepost.core.store.files import sync_folder
from milepost.core.store.folder import MANIFEST_NAME, RunFolder
from milepost.core.store.journal.blocks import Block, Points
from milepost.core.store.journal.journal_writer import write_journal
from milepost.core.store.journal.mending import block_of
from milepost.core.store.record_files import write_record
from milepost.core.store.records import COMPLETED, INTERRUPTED, AttemptRecord, Manifest, Position, medium_metadata

EXPERIMENT = "tensorboard"  # It is the run's method too, so that no script takes the run for its own and goes on.
_BLOCK_POINTS = 2**16


def write_run(
    folder: RunFolder, name: str, history: History, spool: Spool, config: dict[str, Any], meta: dict[str, Any]
) -> None:
    """Fill an empty folder."""
    count = int(history.attempt_of.max(initial=1))
    branch = _branch(history, count)
    records = []
    for number in range(1, count + 1):
        path = folder.attempt_path(number)
        path.mkdir(parents=True)
        placed = _place(history, number, branch.get(number))
        write_journal(path, _blocks({tag.name: points for tag, points in placed.items() if tag.kind == SCALAR}))
        writer = ArtifactWriter(path, number)
        writer.add_media(_media(placed, spool))
        sessions = [history.sessions[index] for index in np.flatnonzero(history.attempt_of == number)]
        base = _base(branch, number)
        reached = [int(np.minimum(points.steps, points.drawn_at).max()) for points in placed.values()]
        record = AttemptRecord(
            number=number,
            started=float(min((min(one.opened, one.first_time) for one in sessions), default=time.time())),
            stopped=float(max((one.last_time for one in sessions), default=time.time())),
            base=base,
            config=config,
            host=sessions[0].part.file.host if sessions else {},
            status=COMPLETED if number == count else INTERRUPTED,
            step=max([base.step if base else 0, *reached]),
            meta=meta,
            loopless=True,
            artifact_count=writer.count,
        )
        folder.write_attempt(record)
        records.append(record)
    folder.checkpoints_path.mkdir()
    sync_folder(folder.attempt_path(1).parent)
    manifest = Manifest(uuid.uuid4().hex, name, records[0].started, EXPERIMENT, EXPERIMENT)
    write_record(folder.path / MANIFEST_NAME, manifest.to_record())


def _branch(history: History, count: int) -> dict[int, lineage.Segment]:
    """Of the attempts that have kept anything. Each ends at the last step of the pace that it has kept."""
    keeping = {count}
    for entries in history.entries.values():
        keeping.update(np.unique(history.attempt_of[entries.sessions[entries.kept]]).tolist())
    branch = {}
    first = 0
    for number in sorted(keeping):
        last = lineage.OPEN_END
        if number < count and history.pace is not None:
            pace = history.entries[history.pace]
            own = _entries_of(history, pace, number)
            last = int(pace.steps[own][pace.kept[own]].max(initial=first))
        branch[number] = lineage.Segment(number, first, last)
        first = last
    return branch


def _base(branch: dict[int, lineage.Segment], number: int) -> Position | None:
    earlier = [segment for segment in branch.values() if segment.attempt < number]
    return Position(earlier[-1].attempt, earlier[-1].last) if earlier else None


def _entries_of(history: History, entries: Entries, number: int) -> np.ndarray:
    """Their indices. An attempt's sessions follow each other, and so do a session's entries."""
    sessions = history.attempt_of.searchsorted([number, number + 1])
    return np.arange(*entries.sessions.searchsorted(sessions))


def _place(history: History, number: int, segment: lineage.Segment | None) -> dict[Tag, Points]:
    """An attempt's entries by tag. Each belongs to a step of the pace, and is drawn at its own if that differs.

    So a tag that counts epochs or tokens follows the branch, just as one from Sacred's `log_scalar` does.
    """
    if history.pace is None:
        return {}
    own = {tag: _entries_of(history, entries, number) for tag, entries in history.entries.items()}
    pace = history.entries[history.pace]
    in_time = own[history.pace][np.argsort(pace.times[own[history.pace]], kind="stable")]
    clock = pace.times[in_time]
    reached = np.maximum.accumulate(np.r_[0, pace.steps[in_time]])
    reached = np.r_[reached, min(int(reached[-1]) + int(np.diff(reached[-3:]).max(initial=0)), lineage.OPEN_END)]

    placed = {}
    for tag, which in own.items():
        entries = history.entries[tag]
        at = entries.steps[which]
        times = entries.times[which]
        steps = at.clip(0)
        if tag != history.pace and len(clock):  # Its own step holds if it lies between those of the pace.
            before = reached[np.searchsorted(clock, times, "left")]
            after = reached[np.searchsorted(clock, times, "right") + 1]
            steps = np.where((before <= steps) & (steps <= after), steps, before)
        if segment is not None:  # Within the attempt's share of the branch, or beyond it.
            beyond = min(segment.last + 1, lineage.OPEN_END)
            steps = np.where(entries.kept[which], steps.clip(segment.first, segment.last), steps.clip(beyond))
        if len(steps):
            points = Points(steps, entries.values[which], times, None if (steps == at).all() else at)
            placed[tag] = points.take(np.lexsort((at, steps)))
    return placed


def _blocks(points: dict[str, Points]) -> Iterator[Block]:
    """Of a bounded size and in the order of their steps, as a journal has them."""
    if not points:
        return
    names = list(points)
    owners = np.repeat(np.arange(len(names)), [len(one.steps) for one in points.values()])
    owners = owners[np.argsort(np.concatenate([one.steps for one in points.values()]), kind="stable")]
    taken = np.zeros(len(names), np.int64)
    for number, start in enumerate(range(0, len(owners), _BLOCK_POINTS)):
        counts = np.bincount(owners[start : start + _BLOCK_POINTS], minlength=len(names))
        columns = {
            names[index]: points[names[index]].take(slice(taken[index], taken[index] + counts[index]))
            for index in np.flatnonzero(counts).tolist()
        }
        taken += counts
        yield block_of(number, columns, sealed=True)


def _media(placed: dict[Tag, Points], spool: Spool) -> Iterator[EncodedMedium]:
    counts: Counter[tuple[int, str]] = Counter()
    for (name, kind), one in placed.items():
        if kind == SCALAR:
            continue
        columns = one.steps, one.drawn_at, one.times, one.values
        for step, at, when, spooled in zip(*(column.tolist() for column in columns), strict=True):
            metadata = medium_metadata(counts[step, name], when, None, None if at == step else at)
            counts[step, name] += 1
            yield EncodedMedium(step, name, kind, metadata, spool.read(int(spooled)))
