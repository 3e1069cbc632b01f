"""Which points, checkpoints and artifacts make up a run's one true branch. Pure functions of its records."""

import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from milepost.core.errors import DamageError
from milepost.core.store.journal.blocks import Points, concatenate
from milepost.core.store.records import Artifact, AttemptRecord, Checkpoint, JournalId, Position

OPEN_END = sys.maxsize


class Segment(NamedTuple):
    """An attempt's share of a branch: steps `first` to `last`, both included.

    Neighbours share the step of the checkpoint between them, since a resumed attempt may still log at that step
    (a final evaluation, say). Where both have something for it, the later one counts.
    """

    attempt: int
    first: int
    last: int

    def holds(self, attempt: int, step: int) -> bool:
        return attempt == self.attempt and self.first <= step <= self.last


def first_step(base: Position | None) -> int:
    """Where the share of an attempt with this base begins."""
    return 0 if base is None else base.step


def segment_of(attempt: AttemptRecord, last: int) -> Segment:
    return Segment(attempt.number, first_step(attempt.base), last)


def branch(attempts: Sequence[AttemptRecord], end: Position | None = None) -> list[Segment]:
    """The segments that lead to `end`, oldest first; by default to wherever the newest attempt has got."""
    if not attempts:
        return []
    by_number = {attempt.number: attempt for attempt in attempts}
    position: Position | None = end or Position(attempts[-1].number, OPEN_END)
    segments: list[Segment] = []
    while position is not None:
        attempt = by_number.get(position.attempt)
        if attempt is None or (segments and attempt.number >= segments[-1].attempt):
            raise DamageError(f"the record of attempt {position.attempt}, which the run builds on, is missing")
        segments.append(segment_of(attempt, position.step))
        position = attempt.base
    return segments[::-1]


def on_branch(segments: Sequence[Segment], attempt: int, step: int) -> bool:
    return any(segment.holds(attempt, step) for segment in segments)


def position_of(segments: Sequence[Segment], step: int) -> Position:
    """The attempt that executed `step` on this branch."""
    return Position(next(segment.attempt for segment in segments if step <= segment.last), step)


def position_before(segments: Sequence[Segment], step: int) -> Position | None:
    """The base of an attempt that goes on after `step`. A negative one stands for the very beginning."""
    if step < 0:
        return None
    # Of two attempts that share the step, the later one may have added to it.
    return Position(next(one.attempt for one in reversed(segments) if one.first <= step), step)


def has_saved(attempts: Sequence[AttemptRecord]) -> bool:
    """Whether the branch has had a checkpoint. A run without a loop may also go on from a mere step."""
    on_branch = {segment.attempt for segment in branch(attempts)}
    loopless = {attempt.number for attempt in attempts if attempt.loopless and attempt.inherited_from is None}

    def has_restored(attempt: AttemptRecord) -> bool:
        if attempt.base is None or attempt.base.attempt in loopless:
            return False
        return attempt.base.step > 0 or not attempt.loopless  # What never left step 0 need not be marked.

    return any(attempt.saved or has_restored(attempt) for attempt in attempts if attempt.number in on_branch)


def branch_checkpoints(segments: Sequence[Segment], checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """The branch's checkpoints, oldest first, one per step."""
    spans = {segment.attempt: segment for segment in segments}
    ordered = sorted(checkpoints, key=lambda checkpoint: (checkpoint.step, checkpoint.attempt))
    kept = (one for one in ordered if one.attempt in spans and spans[one.attempt].holds(one.attempt, one.step))
    return list({checkpoint.step: checkpoint for checkpoint in kept}.values())


def artifacts_on(segments: Sequence[Segment], artifacts: Iterable[Artifact]) -> list[Artifact]:
    """Without those of abandoned tails."""
    spans = {segment.attempt: range(segment.first, segment.last + 1) for segment in segments}
    return [one for one in artifacts if one.step in spans.get(one.attempt, ())]


def branch_artifacts(segments: Sequence[Segment], artifacts: Iterable[Artifact]) -> list[Artifact]:
    """The branch's artifacts in the order they were added; of several with one name, the last. Media are left out."""
    kept = (one for one in artifacts_on(segments, artifacts) if not one.is_medium)
    return list({(artifact.kind, artifact.name): artifact for artifact in kept}.values())


def branch_holes(segments: Sequence[Segment], attempts: Iterable[AttemptRecord]) -> list[str]:
    """What the branch had lost before it was forked or exported."""
    numbers = {segment.attempt for segment in segments}
    return [hole for attempt in attempts if attempt.number in numbers for hole in attempt.holes]


def branch_journals(segments: Sequence[Segment], journals: Iterable[JournalId]) -> list[tuple[JournalId, Segment]]:
    """The journals that feed a branch, in the order in which they overrule each other."""
    spans = {segment.attempt: segment for segment in segments}
    ordered = sorted(journals, key=lambda journal: (journal.side, journal.attempt))
    return [(journal, spans[journal.attempt]) for journal in ordered if journal.attempt in spans]


def cut(points: Points, first: int, last: int) -> Points:
    """The points of steps `first` to `last`, without a copy."""
    steps = points.steps
    if not len(steps) or (first <= steps.item(0) and steps.item(-1) <= last):
        return points
    return points.take(slice(steps.searchsorted(first), steps.searchsorted(last, "right")))


def join(pieces: Iterable[tuple[Points, Segment]]) -> Points:
    """One metric's curve, from its points in each of `branch_journals`, sorted by where they are drawn."""
    parts: list[Points] = []
    reached: list[int] = []  # The highest step up to each part, so that a new one need not look at all before it.
    in_order = True
    for points, segment in pieces:
        new = cut(points, segment.first, segment.last)
        if not len(new.steps):
            continue
        first = new.steps.item(0)
        for index in range(bisect_left(reached, first), len(parts)):
            parts[index] = _overrule(parts[index], new)
            if len(parts[index].steps) and parts[index].steps.item(-1) > first:
                in_order = False
        parts.append(new)
        reached.append(max([new.steps.item(-1), *reached[-1:]]))
    joined = concatenate(parts)
    if not in_order or (joined.at is not None and (np.diff(joined.at) < 0).any()):
        joined = joined.take(np.argsort(joined.drawn_at, kind="stable"))
    return joined


def _overrule(old: Points, new: Points) -> Points:
    if not len(old.steps) or old.steps.item(-1) < new.steps.item(0) or old.steps.item(0) > new.steps.item(-1):
        return old
    start = old.steps.searchsorted(new.steps[0])
    end = old.steps.searchsorted(new.steps[-1], "right")
    shared = old.take(slice(start, end))
    replaced = np.isin(shared.steps, new.steps) & np.isin(shared.drawn_at, new.drawn_at)
    if not replaced.any():
        return old
    return concatenate([old.take(slice(start)), shared.take(~replaced), old.take(slice(end, None))])
