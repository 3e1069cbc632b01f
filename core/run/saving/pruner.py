"""Applying retention after each save, without reading again what earlier saves have read.

Other processes pin, attach scores and fetch checkpoints at any moment. So every save lists the checkpoints anew, which
is cheap, and only what has changed is parsed or opened.
"""

import os
import time
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

from milepost.core.errors import DamageError
from milepost.core.notices import logger
from milepost.core.run.saving.scoreboard import Scoreboard
from milepost.core.store import lineage
from milepost.core.store.files import Stamp, names_in, stamp_of
from milepost.core.store.folder import RunFolder, positions_named
from milepost.core.store.records import AttemptRecord, Checkpoint, Position, Retention
from milepost.core.store.retention import (
    autosaves_of,
    is_finite,
    late_saves_of,
    needed_by_guard,
    remove_checkpoints,
    unprotected,
)
from milepost.core.store.upkeep.known_mirrors import known_mirrors, note_removals

# Seconds. Some file systems store times in whole seconds, or in twos.
_FINE_TICK = 0.02
_COARSE_TICK = 2.0


class _Listing:
    """The positions that the names in a folder stand for, as of the last `refresh`."""

    def __init__(self, path: Path, ending: str) -> None:
        self.positions: set[Position] = set()
        self._path = path
        self._ending = ending
        self._names: set[str] = set()

    def refresh(self) -> set[Position]:
        """Returns those that have come or gone."""
        names = set(names_in(self._path))
        come = positions_named(names - self._names, self._ending)
        gone = positions_named(self._names - names, self._ending)
        self._names = names
        changed = (come - self.positions) | (gone & self.positions)
        self.positions ^= changed
        return changed


class _Pins:
    """Listed anew only if their folder may have changed. To miss a pin is harmless, since a removal looks for it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._listing = _Listing(path, "")
        self._stamp: Stamp | None = None
        self._settles_at = 0.0
        self._is_settled = True

    def now(self) -> set[Position]:
        stamp = stamp_of(self._path)
        if stamp != self._stamp:
            # A further change within the same tick of the file system's clock would leave the stamp as it is.
            has_fine_clock = stamp is not None and stamp.modified % 10**9
            tick = _FINE_TICK if has_fine_clock else _COARSE_TICK
            self._settles_at = time.monotonic() + tick
            self._stamp = stamp
            self._is_settled = False
        if not self._is_settled:
            self._is_settled = time.monotonic() > self._settles_at
            self._listing.refresh()
        return self._listing.positions


class _Branch:
    """What retention knows about the branch that the last of `attempts` is adding to."""

    def __init__(self, folder: RunFolder, attempts: Sequence[AttemptRecord], policy: Retention) -> None:
        self.base = attempts[-1].base
        self.automatic = autosaves_of(attempts)
        self.late = late_saves_of(attempts)
        self.scoreboard = Scoreboard(folder, attempts, policy.best_metric)
        self._segments = {segment.attempt: segment for segment in lineage.branch(attempts)}
        self.checkpoints: list[Position] = []  # Oldest first, one for each step.
        self._by_step: dict[int, set[Position]] = {}

    def follow(self, changed: set[Position]) -> None:
        """Take in the checkpoints that have come or gone. One that is known already has gone."""
        for position in sorted(filter(self._holds, changed)):
            step = position.step
            start = bisect_left(self.checkpoints, step, key=lambda one: one.step)
            before = self._by_step.pop(step, set())
            after = before ^ {position}
            # Of two attempts that have saved the step between them, the later one counts.
            self.checkpoints[start : start + bool(before)] = sorted(after)[-1:]
            if after:
                self._by_step[step] = after
            if not before:
                self.scoreboard.expect(step)

    def _holds(self, position: Position) -> bool:
        segment = self._segments.get(position.attempt)
        return segment is not None and segment.holds(*position)


class Pruner:
    """Serves one attempt, on the saver's thread. `earlier` are the records before its own."""

    def __init__(self, path: Path, policy: Retention, earlier: Sequence[AttemptRecord], attempt: AttemptRecord) -> None:
        self.is_behind = False  # Whether the last call has had to leave a checkpoint to its reader.
        self.count = 0  # How many checkpoints that call has left, if it had to look.
        self._folder = RunFolder(path)
        self._policy = policy
        self._files = _Listing(self._folder.checkpoints_path, ".h5")
        self._pins = _Pins(self._folder.pins_path)
        self._tensors = self._folder.tensor_files
        self._records = [os.fspath(self._folder.record_path(one.number)) for one in earlier]
        self._stamps = self._stamp_records()
        self._branch = _Branch(self._folder, [*earlier, attempt], policy)
        self._not_finite: set[Position] = set()
        self._may_free_tensors = True
        self._has_pruned = False
        self._has_met_damage = False
        # The history is read as part of the launch, so that no save waits for it.
        self._list_checkpoints()
        if policy.keep_last is not None:
            self._pins.now()
            self._branch.scoreboard.read_history(self._branch.checkpoints)

    def expect(self, position: Position, attempt: AttemptRecord) -> None:
        """A save is about to be committed, and `attempt` says of which kind. Its step may have been saved before."""
        self._branch.automatic.discard(position)
        if position.step in attempt.autosaves[-1:]:
            self._branch.automatic.add(position)
        if position.step in attempt.late_saves[-1:]:
            self._branch.late.add(position)
        if position in self._files.positions:
            self._forget(position)

    def prune(self, attempt: AttemptRecord) -> None:
        """Remove the checkpoints that no rule retains, and the tensor files that none needs."""
        has_rules = self._policy.keep_last is not None or bool(attempt.autosaves)
        has_tensors = self._tensors.path.is_dir()
        if has_rules or has_tensors:
            self._list_checkpoints()
        if has_rules and self._knows_branch(attempt):
            self._remove(self._unprotected(attempt), attempt)
        if has_tensors and self._may_free_tensors:
            self._tensors.remove_unneeded()
            self._may_free_tensors = False

    def _list_checkpoints(self) -> None:
        changed = self._files.refresh()
        self.count = len(self._files.positions)
        self._branch.follow(changed)
        for position in changed - self._files.positions:
            self._forget(position)

    def _forget(self, position: Position) -> None:
        """Its file is gone, or about to be replaced."""
        self._not_finite.discard(position)
        self._tensors.forget(self._folder.checkpoint_path(position))
        self._may_free_tensors = True

    def _stamp_records(self) -> list[Stamp | None]:
        return list(map(stamp_of, self._records))

    def _knows_branch(self, attempt: AttemptRecord) -> bool:
        """Reads the records again if one has changed. False if one is damaged."""
        stamps = self._stamp_records()
        if stamps == self._stamps and attempt.base == self._branch.base:
            return True
        try:
            self._branch = _Branch(self._folder, self._folder.attempts(), self._policy)
        except DamageError as error:  # Training can go on without an old record, but nobody can tell the branch.
            if not self._has_met_damage:
                logger.warning(f"no checkpoint is pruned, since {error}")
            self._has_met_damage = True
            return False
        self._branch.follow(self._files.positions)
        self._stamps = stamps
        return True

    def _unprotected(self, attempt: AttemptRecord) -> list[Position]:
        branch = self._branch
        checkpoints = branch.checkpoints
        branch.scoreboard.update(checkpoints)
        spared = needed_by_guard(attempt, checkpoints).union(self._pins.now(), branch.late)
        if self._policy.keep_best:
            spared |= branch.scoreboard.unjudged(checkpoints)
        scores = branch.scoreboard.scores
        return unprotected(checkpoints, self._policy, scores, spared, self._is_finite, branch.automatic)

    def _is_finite(self, position: Position) -> bool:
        """Only False is cached. The newest finite checkpoint is read again before older ones are removed."""
        if position in self._not_finite:
            return False
        if is_finite(self._checkpoint(position)):
            return True
        self._not_finite.add(position)
        return False

    def _checkpoint(self, position: Position) -> Checkpoint:
        return Checkpoint(*position, self._folder.checkpoint_path(position))

    def _remove(self, positions: Sequence[Position], attempt: AttemptRecord) -> None:
        self.is_behind = False
        if not positions:
            return
        metric = self._policy.best_metric
        if metric and not (self._has_pruned or self._branch.scoreboard.scores):
            logger.warning(f"{metric!r} has no point at a checkpoint's step so far, so none is kept as the best")
        self._has_pruned = True
        checkpoints = [self._checkpoint(position) for position in positions]
        remove_checkpoints(self._folder, checkpoints)
        gone = [one.position for one in checkpoints if not one.path.exists()]
        self.is_behind = len(gone) < len(checkpoints)
        self.count -= len(gone)
        for position in gone:
            self._forget(position)
        # An earlier attempt may have sent these to a bucket, which need never hear of this attempt's policy.
        earlier = [position for position in gone if position.attempt < attempt.number]
        if earlier and known_mirrors(self._folder.path):
            note_removals(self._folder.path, earlier)
