"""Applying retention after each save, at a cost that does not grow with the run's length."""

from collections.abc import Sequence
from pathlib import Path

from milepost.core.errors import DamageError
from milepost.core.notices import logger
from milepost.core.run.guard import Guarding
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import AttemptRecord, Checkpoint, JournalId, Position, Retention
from milepost.core.store.retention import (
    autosaves_of,
    expendable,
    is_finite,
    late_saves_of,
    remove_checkpoints,
    scores_in,
    scores_of,
    unjudged,
)
from milepost.core.store.upkeep.known_mirrors import known_mirrors, note_removals


class Pruner:
    """Serves one attempt, on the saver's thread."""

    def __init__(self, path: Path, policy: Retention, guarding: Guarding | None = None) -> None:
        self._guarding = guarding
        self._folder = RunFolder(path)
        self._policy = policy
        self._scores: dict[int, float] = {}
        self._unjudged: set[Position] = set()
        self._journals: list[JournalId] = []
        self._since = 0  # The newest checkpoint's step, which may still get points.
        self._has_pruned = False
        self._has_met_damage = False
        self.is_behind = False  # Whether the last call has had to leave a checkpoint to its reader.
        self._known: set[Position] = set()  # The checkpoints that there were after the last save.

    def prune(self, attempt: AttemptRecord) -> None:
        folder = self._folder
        policy = self._policy
        if policy.keep_last is None and not attempt.autosaves:
            return
        try:
            attempts = folder.attempts()
        except DamageError as error:  # Training can go on without an old record, but nobody can tell the branch.
            if not self._has_met_damage:
                logger.warning(f"no checkpoint is pruned, since {error}")
            self._has_met_damage = True
            return
        checkpoints = lineage.branch_checkpoints(lineage.branch(attempts), folder.all_checkpoints())
        if policy.best_metric is not None:
            self._update_scores(policy.best_metric, attempt.number, checkpoints)
        spared = folder.pinned() | self._unjudged | late_saves_of(attempts) | self._needed_by_guard(checkpoints)
        unprotected = expendable(checkpoints, policy, self._scores, spared, is_finite, autosaves_of(attempts))
        self.is_behind = False
        if unprotected:
            if policy.best_metric and not (self._has_pruned or self._scores):
                logger.warning(
                    f"{policy.best_metric!r} has no point at a checkpoint's step so far, so none is kept as the best"
                )
            self._has_pruned = True
            remove_checkpoints(folder, unprotected)
            self.is_behind = any(one.path.exists() for one in unprotected)
            # An earlier attempt may have sent these to a bucket, which need never hear of this attempt's policy.
            earlier = [one.position for one in unprotected if one.attempt < attempt.number and not one.path.exists()]
            if earlier and known_mirrors(folder.path):
                note_removals(folder.path, earlier)

    def _needed_by_guard(self, checkpoints: Sequence[Checkpoint]) -> set[Position]:
        """The newest that is beyond doubt. And the next, or no other would ever take its place."""
        if self._guarding is None:
            return set()
        sound = [one for one in checkpoints if one.step <= self._guarding.sound_step]
        return {one.position for one in checkpoints[max(len(sound) - 1, 0) : len(sound) + 1]}

    def free_tensors(self, saved: Position) -> None:
        """Asking the checkpoints what they need takes time, so only at first, and when one is gone or replaced."""
        files = self._folder.tensor_files
        if not files.path.is_dir():
            return
        present = {checkpoint.position for checkpoint in self._folder.all_checkpoints()}
        if not self._known or saved in self._known or not self._known <= present:
            files.remove_unneeded()
        self._known = present

    def _update_scores(self, metric: str, attempt: int, checkpoints: Sequence[Checkpoint]) -> None:
        """The whole curve is read only at first, when `eval` has attached scores, or if points choose their steps."""
        journals = self._folder.journals()
        recent = self._folder.reader(JournalId(attempt)).points(metric, since=self._since)
        if journals == self._journals and recent.at is None:
            self._scores.update(scores_in(recent, [one for one in checkpoints if one.step >= self._since]))
        else:
            self._scores = scores_of(self._folder, metric, checkpoints)
            self._unjudged = unjudged(self._folder, self._policy, checkpoints, self._scores)
        self._journals = journals
        self._since = checkpoints[-1].step
