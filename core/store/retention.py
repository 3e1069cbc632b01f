"""Which checkpoints to keep."""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import filterfalse, islice
from typing import TypeVar

import numpy as np

from milepost.core.errors import DamageError
from milepost.core.store import lineage
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.checkpoints.holding import remove_unless_held
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import COMPLETED, AttemptRecord, Checkpoint, Position, Retention
from milepost.core.store.source import RunSource

KEPT_AUTOSAVES = 2

Saved = TypeVar("Saved", Checkpoint, Position)


def ranked(checkpoints: Sequence[Saved], scores: Mapping[int, float], mode: str) -> list[Saved]:
    """The checkpoints that have a finite score, best first. Of equals the earlier wins."""
    values = np.array([scores.get(checkpoint.step, math.nan) for checkpoint in checkpoints])
    if mode != "min":
        values = -values
    order = np.argsort(values, kind="stable")
    return [checkpoints[index] for index in order[np.isfinite(values[order])].tolist()]


def unprotected(
    checkpoints: Sequence[Position],
    policy: Retention,
    scores: Mapping[int, float],
    pinned: Collection[Position],
    is_finite: Callable[[Position], bool],
    automatic: Collection[Position],
) -> list[Position]:
    """The checkpoints of a branch, given oldest first, that no rule of the policy protects.

    Every save asks this about thousands of them, so the cheap rules come first.
    """
    is_automatic = automatic.__contains__
    asked_for = list(filterfalse(is_automatic, checkpoints))
    if policy.keep_last is None:
        older = list(filter(is_automatic, checkpoints))[:-KEPT_AUTOSAVES]
    else:
        older = list(checkpoints[: -policy.keep_last])
    if policy.keep_every:
        older = [one for one in older if one.step % policy.keep_every or not one.step]
    spare = set(filterfalse(pinned.__contains__, older))
    if policy.keep_first:
        spare.difference_update(checkpoints[:1])
    if policy.keep_last is not None and automatic:  # An autosave never takes the place of one that was asked for.
        spare.difference_update(asked_for[-policy.keep_last :])
    if spare and scores:
        best = ranked(checkpoints, scores, policy.best_mode)
        spare.difference_update(best[: policy.keep_best])
        if automatic:
            spare.difference_update(islice(filterfalse(is_automatic, best), policy.keep_best))
    if spare:
        newest_finite = next((one for one in reversed(checkpoints) if is_finite(one)), None)
        spare -= {newest_finite}
    return sorted(spare)


def autosaves_of(attempts: Iterable[AttemptRecord]) -> set[Position]:
    return {Position(attempt.number, step) for attempt in attempts for step in attempt.autosaves}


def late_saves_of(attempts: Iterable[AttemptRecord]) -> set[Position]:
    """The checkpoints that `keep_every` protects although they came after their step, having waited for an update."""
    return {Position(attempt.number, step) for attempt in attempts for step in attempt.late_saves}


def needed_by_guard(attempt: AttemptRecord, checkpoints: Sequence[Saved]) -> set[Position]:
    """The newest checkpoint that the guard trusts, and the next one, which it may come to trust in its place."""
    if attempt.sound_step is None or attempt.status == COMPLETED:
        return set()
    sound = bisect_right(checkpoints, attempt.sound_step, key=lambda one: one.step)
    return {Position(one.attempt, one.step) for one in checkpoints[max(sound - 1, 0) : sound + 1]}


def checkpoints_to_come(policy: Retention, saves: float, steps: int, held: int) -> float:
    """By how many the `held` checkpoints grow, over so many more saves and steps."""
    if policy.keep_last is None:
        return saves
    milestones = steps // policy.keep_every if policy.keep_every else 0
    # One more, since a checkpoint is written before an older one goes.
    return min(saves, max(policy.keep_last + policy.keep_first - held, 0) + milestones + 1)


def scores_of(run: RunSource, metric: str | None, checkpoints: Sequence[Checkpoint]) -> dict[int, float]:
    """The metric's value at each checkpoint's own step, where it was logged there."""
    if metric is None:
        return {}
    curve = run.curve(metric)
    found = curve.drawn_at.searchsorted([checkpoint.step for checkpoint in checkpoints], "right") - 1
    return {
        checkpoint.step: float(curve.values[index])
        for checkpoint, index in zip(checkpoints, found, strict=True)
        if index >= 0 and curve.drawn_at[index] == checkpoint.step
    }


def expendable_in(folder: RunFolder, policy: Retention) -> list[Checkpoint]:
    attempts = folder.attempts()
    spared = folder.pinned()
    if policy.keep_every:
        spared |= late_saves_of(attempts)
    return expendable(folder, attempts, policy, folder.all_checkpoints(), spared, is_finite)


def expendable(
    folder: RunFolder,
    attempts: Sequence[AttemptRecord],
    policy: Retention,
    stored: Iterable[Checkpoint],
    spared: set[Position],
    is_finite: Callable[[Checkpoint], bool],
) -> list[Checkpoint]:
    """As `unprotected`, with all scores read anew. The `stored` checkpoints need not be on this machine."""
    automatic = autosaves_of(attempts)
    if policy.keep_last is None and not automatic:
        return []
    checkpoints = lineage.branch_checkpoints(lineage.branch(attempts), stored)
    scores = scores_of(folder, policy.best_metric, checkpoints)
    spared = spared | _unjudged(folder, policy, checkpoints, scores) | needed_by_guard(attempts[-1], checkpoints)
    files = {checkpoint.position: checkpoint for checkpoint in checkpoints}
    spare = unprotected(list(files), policy, scores, spared, lambda one: is_finite(files[one]), automatic)
    return [files[position] for position in spare]


def _unjudged(
    folder: RunFolder, policy: Retention, checkpoints: Sequence[Checkpoint], scores: Mapping[int, float]
) -> set[Position]:
    """The checkpoints whose score a damaged journal may have lost. Any of them could be the best.

    Damage shows as points are read, so `scores` must come from this `folder`.
    """
    if policy.best_metric is None or not policy.keep_best:
        return set()
    journals = lineage.branch_journals(folder.branch(), folder.journals())
    damaged = [segment for journal, segment in journals if folder.reader(journal).damage]
    return without_score(checkpoints, scores, damaged)


def without_score(
    checkpoints: Sequence[Saved], scores: Mapping[int, float], segments: Iterable[lineage.Segment]
) -> set[Position]:
    """The checkpoints that lie within the steps of these segments and have no score."""
    return {
        Position(one.attempt, one.step)
        for segment in segments
        for one in checkpoints
        if segment.first <= one.step <= segment.last and one.step not in scores
    }


def remove_checkpoints(folder: RunFolder, checkpoints: Sequence[Checkpoint]) -> None:
    for checkpoint in checkpoints:
        if not folder.pin_path(checkpoint).exists():  # It may have been pinned just now.
            remove_unless_held(checkpoint.path)  # If it is held, the next save gets to it.


def is_finite(checkpoint: Checkpoint) -> bool:
    try:
        return bool(read_meta(checkpoint.path).get("finite"))
    except DamageError:
        return False
