"""A trial's state and scores, as its run shows them. The run is the truth, so no kill can come between the two."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from milepost.analysis.sweeping.pools import Exit
from milepost.core.errors import suggest
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.records import COMPLETED, FAILED, AttemptRecord
from milepost.core.store.sweeps import Score, State, Sweep, SweepFolder, Trial, rung_step

# What a rank raises when another has been killed. gloo gives it no type of its own.
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|\[.*gloo/transport|has lost another rank|no sign of life")
# torchrun's exit code is 1 also when it, or one of its ranks, has got a signal.
_SIGNALLED = re.compile(r"Signal (9|15) \(SIG|got signal: \d+|exitcode *: -(9|15)\b")


@dataclass(frozen=True)
class Judge:
    folder: SweepFolder
    sweep: Sweep
    shares: Sequence[float]

    @property
    def first(self) -> int:
        return 0 if self.sweep.origin is None else self.sweep.origin.step

    def run_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.folder.root / trial.name)

    def found(self, trial: Trial) -> Trial:
        """For a trial that nothing is running. One whose run has been removed keeps its scores."""
        run = self.run_of(trial)
        if not run.exists():
            if trial.state in ("completed", "paused") or (trial.state == "failed" and trial.step is not None):
                return trial
            return Trial(trial.name, trial.values)
        attempt = run.newest_attempt()[0]
        points = self._own_points(run)
        step = run.step_of(attempt)
        if attempt.status == COMPLETED:
            rungs = self._rungs(trial, points, step, is_complete=True)
            judged = Trial(trial.name, trial.values, "completed", step, _last(points), rungs)
            if judged.score is not None:
                return judged
            # Its script may still have been about to attach the score.
            state: State = "completed" if trial.state == "completed" else "stopped"
            return replace(judged, state=state, reason=self._lack_of_score(run))
        if attempt.status == FAILED and not _has_lost_rank(attempt):
            message = "".join(attempt.fail_trace[-1:]).strip()
            reason = re.sub(r":\n\s*", ": ", message).partition("\n")[0]  # A line may only announce the next.
            return Trial(trial.name, trial.values, "failed", step, _last(points), [], reason, trial.output)
        saved = max((checkpoint.step for checkpoint in run.checkpoints()), default=0)
        points = points.take(points.steps <= saved)
        rungs = self._rungs(trial, points, saved, is_complete=False)
        state = "paused" if rungs else "stopped"
        return Trial(trial.name, trial.values, state, saved, _last(points), rungs)

    def ended(self, trial: Trial, how: Exit, rung: int | None, attempts_before: int) -> Trial:
        """After a launch that was to reach `rung`, or else the end."""
        run = self.run_of(trial)
        if not run.exists():
            trial = Trial(trial.name, trial.values)
        state: State = "completed" if how.code == 0 and run.exists() else "stopped"
        judged = self.found(replace(trial, state=state))
        has_begun = len(run.attempt_numbers()) > attempts_before and run.exists()
        if judged.state == "completed" and (has_begun or how.code == 0):
            if how.code:
                return replace(judged, reason=f"its run is complete, but {_ending(how)}", output=how.lines)
            return judged
        if rung is not None and len(judged.rungs) > rung:
            return judged
        if judged.state == "failed" and has_begun:
            return replace(judged, output=how.lines)
        if how.code == 0 and not has_begun:
            reason = "the command has ended without opening a run that could be the trial"
            if self.sweep.origin is not None or self.shares:
                reason += ". For --from and --halving, that needs a `state`"
            return replace(judged, state="failed", reason=reason, output=how.lines)
        if has_begun or how.code is None or how.code > 128 or any(map(_SIGNALLED.search, how.lines)):
            return replace(judged, state="stopped", reason=_ending(how), output=how.lines)
        return replace(judged, state="failed", reason=f"{_ending(how)} before its first step", output=how.lines)

    def _own_points(self, run: RunFolder) -> Points:
        points = run.curve(self.sweep.metric)
        if self.sweep.origin is None:
            return points
        return points.take(points.steps > self.first)

    def _rungs(self, trial: Trial, points: Points, step: int, *, is_complete: bool) -> list[Score]:
        length = self.sweep.length or self.folder.note(trial.name).length
        if length is None and is_complete:
            length = step
        if length is None or not len(points.steps):
            return []
        scores = []
        for share in self.shares:
            later = points.steps[points.steps >= rung_step(self.first, length, share)]
            if not len(later) and not is_complete:
                break
            if len(later):
                score = _last(points.take(points.steps <= later[0]))
            else:
                score = _last(points)  # A trial that has stopped early keeps its last score.
            assert score is not None
            scores.append(score)
        return scores

    def _lack_of_score(self, run: RunFolder) -> str:
        metric = self.sweep.metric
        names = run.metric_names()
        if metric in names:
            return f"it has not logged {metric!r} after step {self.first}"
        return f"it has not logged {metric!r}.{suggest(metric, names)}"


def _last(points: Points) -> Score | None:
    if not len(points.steps):
        return None
    return Score(int(points.steps[-1]), float(points.values[-1]))


def _has_lost_rank(attempt: AttemptRecord) -> bool:
    return _LOST_RANK.search("".join(attempt.fail_trace[-1:])) is not None


def _ending(how: Exit) -> str:
    if how.code is None:
        return "its job was ended"
    return f"the command has ended with exit code {how.code}"
