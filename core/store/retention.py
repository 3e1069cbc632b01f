"""Which checkpoints to keep."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from milepost.core.errors import DamageError
from milepost.core.store import lineage
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.checkpoints.holding import remove_unless_held
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.records import COMPLETED, AttemptRecord, Checkpoint, Position, Retention
from milepost.core.store.source import RunSource

KEPT_AUTOSAVES = 2


def ranked(checkpoints: Sequence[Checkpoint], scores: Mapping[int, float], mode: str) -> list[Checkpoint]:
    """The checkpoints that have a finite score, best first. Of equals the earlier wins."""
    scored = [checkpoint for checkpoint in checkpoints if math.isfinite(scores.get(checkpoint.step, math.nan))]
    return sorted(scored, key=lambda checkpoint: scores[checkpoint.step] * (1 if mode == "min" else -1))


def expendable(
    checkpoints: Sequence[Checkpoint],
    policy: Retention,
    scores: Mapping[int, float],
    pinned: Collection[Position],
    is_finite: Callable[[Checkpoint], bool],
    automatic: Collection[Position],
) -> list[Checkpoint]:
    """The checkpoints of a branch, given oldest first, that no rule of the policy protects."""
    asked_for = [checkpoint for checkpoint in checkpoints if checkpoint.position not in automatic]
    if policy.keep_last is None:
        autosaves = [checkpoint for checkpoint in checkpoints if checkpoint.position in automatic]
        kept = {*asked_for, *autosaves[-KEPT_AUTOSAVES:]}
    else:
        # An autosave never takes the place of a checkpoint that was asked for.
        kept = {*asked_for[-policy.keep_last :], *checkpoints[-policy.keep_last :]}
    for candidates in (asked_for, checkpoints):
        kept.update(ranked(candidates, scores, policy.best_mode)[: policy.keep_best])
    kept.update(checkpoints[:1] if policy.keep_first else [])
    newest_finite = next(filter(is_finite, reversed(checkpoints)), None)
    return [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint not in kept
        and checkpoint != newest_finite
        and checkpoint.position not in pinned
        and not (policy.keep_every and checkpoint.step and checkpoint.step % policy.keep_every == 0)
    ]


def autosaves_of(attempts: Iterable[AttemptRecord]) -> set[Position]:
    return {Position(attempt.number, step) for attempt in attempts for step in attempt.autosaves}


def late_saves_of(attempts: Iterable[AttemptRecord]) -> set[Position]:
    """The checkpoints that `keep_every` protects although they came after their step, having waited for an update."""
    return {Position(attempt.number, step) for attempt in attempts for step in attempt.late_saves}


def needed_by_guard(attempt: AttemptRecord, checkpoints: Sequence[Checkpoint]) -> set[Position]:
    """Of a branch's checkpoints, the newest that is beyond doubt. And the next, or none would ever take its place."""
    if attempt.sound_step is None or attempt.status == COMPLETED:
        return set()
    sound = sum(one.step <= attempt.sound_step for one in checkpoints)
    return {one.position for one in checkpoints[max(sound - 1, 0) : sound + 1]}


def checkpoints_to_come(policy: Retention, saves: float, steps: int, held: int) -> float:
    """By how many the `held` checkpoints grow, over so many more saves and steps."""
    if policy.keep_last is None:
        return saves
    milestones = steps // policy.keep_every if policy.keep_every else 0
    # One more, since a checkpoint is written before an older one goes.
    return min(saves, max(policy.keep_last + policy.keep_first - held, 0) + milestones + 1)


def scores_of(run: RunSource, metric: str | None, checkpoints: Sequence[Checkpoint]) -> dict[int, float]:
    """The metric's value at each checkpoint's own step, where it was logged there."""
    return {} if metric is None else scores_in(run.curve(metric), checkpoints)


def scores_in(curve: Points, checkpoints: Sequence[Checkpoint]) -> dict[int, float]:
    found = curve.drawn_at.searchsorted([checkpoint.step for checkpoint in checkpoints], "right") - 1
    return {
        checkpoint.step: float(curve.values[index])
        for checkpoint, index in zip(checkpoints, found, strict=True)
        if index >= 0 and curve.drawn_at[index] == checkpoint.step
    }


def expendable_in(folder: RunFolder, policy: Retention) -> list[Checkpoint]:
    attempts = folder.attempts()
    automatic = autosaves_of(attempts)
    if policy.keep_last is None and not automatic:
        return []
    checkpoints = folder.checkpoints()
    scores = scores_of(folder, policy.best_metric, checkpoints)
    spared = folder.pinned() | unjudged(folder, policy, checkpoints, scores)
    spared |= needed_by_guard(attempts[-1], checkpoints)
    if policy.keep_every:
        spared |= late_saves_of(attempts)
    return expendable(checkpoints, policy, scores, spared, is_finite, automatic)


def unjudged(
    folder: RunFolder, policy: Retention, checkpoints: Sequence[Checkpoint], scores: Mapping[int, float]
) -> set[Position]:
    """The checkpoints whose score a damaged journal may have lost. Any of them could be the best.

    Damage shows as points are read, so `scores` must come from this `folder`.
    """
    if policy.best_metric is None or not policy.keep_best:
        return set()
    journals = lineage.branch_journals(folder.branch(), folder.journals())
    damaged = [segment for journal, segment in journals if folder.reader(journal).damage]
    return {
        one.position
        for one in checkpoints
        if one.step not in scores and any(segment.first <= one.step <= segment.last for segment in damaged)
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
