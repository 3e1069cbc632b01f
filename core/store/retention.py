"""Which checkpoints to keep."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from milepost.core.errors import DamageError
from milepost.core.store import lineage
from milepost.core.store.blocks import Points
from milepost.core.store.checkpoint_file import read_meta
from milepost.core.store.files import remove_path
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Checkpoint, Position, Retention
from milepost.core.store.source import RunSource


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
) -> list[Checkpoint]:
    """The checkpoints of a branch, given oldest first, that no rule of the policy protects."""
    if policy.keep_last is None:
        return []
    kept = {*checkpoints[-policy.keep_last :], *ranked(checkpoints, scores, policy.best_mode)[: policy.keep_best]}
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
    if policy.keep_last is None:
        return []
    checkpoints = folder.checkpoints()
    scores = scores_of(folder, policy.best_metric, checkpoints)
    spared = folder.pinned() | unjudged(folder, policy, checkpoints, scores)
    return expendable(checkpoints, policy, scores, spared, is_finite)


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
            remove_path(checkpoint.path)


def is_finite(checkpoint: Checkpoint) -> bool:
    try:
        return bool(read_meta(checkpoint.path).get("finite"))
    except DamageError:
        return False
