"""Writing the history that event files tell as a run folder."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from milepost.analysis.importing.event_file import SCALAR, Spool
from milepost.analysis.importing.restarts import Entries, History
from milepost.core.store import lineage
from milepost.core.store.artifacts import ArtifactWriter, EncodedMedium
from milepost.core.store.files import sync_folder
from milepost.core.store.folder import MANIFEST_NAME, RunFolder
from milepost.core.store.journal.blocks import Block, Integers, Points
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
        points = _points_of(history, branch, number)
        write_journal(path, _blocks(points))
        writer = ArtifactWriter(path, number)
        writer.add_media(_media_of(history, branch, number, spool))
        sessions = [history.sessions[index] for index in np.flatnonzero(history.attempt_of == number)]
        record = AttemptRecord(
            number=number,
            started=float(min((min(one.opened, one.first_time) for one in sessions), default=time.time())),
            stopped=float(max((one.last_time for one in sessions), default=time.time())),
            base=_base(branch, number),
            config=config,
            host=sessions[0].part.file.host if sessions else {},
            status=COMPLETED if number == count else INTERRUPTED,
            step=_last_step(history, branch, number),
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
            last = int(pace.steps[pace.kept & _is_of(history, pace, number)].max(initial=first))
        branch[number] = lineage.Segment(number, first, last)
        first = last
    return branch


def _base(branch: dict[int, lineage.Segment], number: int) -> Position | None:
    earlier = [segment for segment in branch.values() if segment.attempt < number]
    return Position(earlier[-1].attempt, earlier[-1].last) if earlier else None


def _is_of(history: History, entries: Entries, number: int) -> np.ndarray:
    return history.attempt_of[entries.sessions] == number


def _last_step(history: History, branch: dict[int, lineage.Segment], number: int) -> int:
    """By the pace, and by the tags that are about on its scale."""
    lasts = {tag: int(one.steps[_is_of(history, one, number)].max(initial=0)) for tag, one in history.entries.items()}
    base = _base(branch, number)
    paced = max(lasts[history.pace] if history.pace else 0, base.step if base else 0)
    return max([paced, *(last for last in lasts.values() if last < 1.5 * paced)])


def _stored_steps(steps: Integers, kept: np.ndarray, segment: lineage.Segment | None) -> Integers:
    """The nearest steps that lie in the attempt's segment, or for what was abandoned, beyond it."""
    if segment is None:
        return steps.clip(0)
    beyond = min(segment.last + 1, lineage.OPEN_END)
    return np.where(kept, steps.clip(segment.first, segment.last), steps.clip(beyond))


def _points_of(history: History, branch: dict[int, lineage.Segment], number: int) -> dict[str, Points]:
    """A tag on another scale than the pace has its own steps as `at`, just as one from Sacred's `log_scalar`."""
    points = {}
    for (name, kind), entries in history.entries.items():
        own = np.flatnonzero(_is_of(history, entries, number))
        if kind == SCALAR and len(own):
            at = entries.steps[own]
            steps = _stored_steps(at, entries.kept[own], branch.get(number))
            column = Points(steps, entries.values[own], entries.times[own], None if (steps == at).all() else at)
            points[name] = column.take(np.lexsort((at, steps)))
    return points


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


def _media_of(
    history: History, branch: dict[int, lineage.Segment], number: int, spool: Spool
) -> Iterator[EncodedMedium]:
    counts: Counter[tuple[int, str]] = Counter()
    for (name, kind), entries in history.entries.items():
        if kind == SCALAR:
            continue
        own = _is_of(history, entries, number)
        steps = _stored_steps(entries.steps[own], entries.kept[own], branch.get(number))
        columns = steps, entries.steps[own], entries.times[own], entries.values[own]
        for step, at, when, spooled in zip(*(column.tolist() for column in columns), strict=True):
            metadata = medium_metadata(counts[step, name], when, None, None if at == step else at)
            counts[step, name] += 1
            yield EncodedMedium(step, name, kind, metadata, spool.read(int(spooled)))
