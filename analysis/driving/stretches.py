"""Dividing the steps of a replay among launches. Each starts from a checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from milepost.core.errors import UsageError
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import CLOSE, DIVERGED, JournalId, Position
from milepost.core.store.references import no_checkpoint_before
from milepost.core.store.volatile import is_compared, volatile_patterns


class Stretch(NamedTuple):
    """What is new joins the run from step `first` to `last`.

    The launch goes on to `end`, where the record has its next point, since only that vouches for the steps before it.
    """

    first: int
    last: int
    end: Position


def divide(folder: RunFolder, saved: Sequence[int], first: int, last: int, jobs: int) -> list[Stretch]:
    """`saved` are the steps of the branch's checkpoints, in order."""
    segments = folder.branch()
    attempts = {attempt.number: attempt for attempt in folder.attempts()}
    if attempts[lineage.position_of(segments, last).attempt].loopless:
        raise UsageError(f"run {folder.name!r} was logged without a loop over run.steps, so it cannot be replayed")
    if not saved or saved[0] >= first:
        raise no_checkpoint_before(folder, first, saved)
    # A resume that went another way than the attempt before it can be followed only from its own checkpoint.
    parted = {number for number, one in attempts.items() if one.inexact or one.verdict in (CLOSE, DIVERGED)}
    breaks = [one.first for one in segments if one.first in saved and one.attempt in parted]
    base = max(step for step in saved if step < first)
    within = [step for step in saved if first <= step < last]
    cuts = sorted({*even_cuts(base, last, within, jobs), *set(breaks).intersection(within)})
    stretches = []
    for before, own_last in zip([first - 1, *cuts], [*cuts, last], strict=True):
        limit = min((step for step in breaks if step >= own_last), default=lineage.OPEN_END)
        end = _next_compared_step(folder, own_last, limit)
        stretches.append(Stretch(before + 1, own_last, lineage.position_of(segments, end)))
    return stretches


def even_cuts(base: int, last: int, within: Sequence[int], jobs: int) -> list[int]:
    """Those of the steps `within` that cut the way from `base` to `last` into `jobs` parts of about one length.

    There are no more parts than jobs, since each costs a launch, and maybe a download.
    """
    left = list(within)
    cuts: list[int] = []
    for parts in range(jobs, 1, -1):
        if len(left) < parts:
            return cuts + left
        distances = np.abs(np.array(left) - (base + (last - base) / parts))
        place = min(int(distances.argmin()), len(left) - parts + 1)  # Each later cut needs a checkpoint too.
        base = left[place]
        cuts.append(base)
        del left[: place + 1]
    return cuts


def _next_compared_step(folder: RunFolder, step: int, limit: int) -> int:
    """The first from `step` to `limit` that has a point to compare with, or else `step`."""
    volatile = volatile_patterns(folder.attempts())
    found = []
    for segment in folder.branch():
        journal = JournalId(segment.attempt)
        if segment.last >= step:
            for name in folder.names_in(journal):
                if is_compared(name, volatile):
                    points = lineage.cut(folder.points_in(journal, name), step, min(segment.last, limit))
                    found += points.steps[:1].tolist()
                if step in found[-1:]:
                    return step
    return min(found, default=step)
