"""Driving a sweep: launching what is due, judging what has ended, and writing down each change."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from milepost.analysis.sweeping.halving import Stage, is_out, next_stage, rung_shares
from milepost.analysis.sweeping.judging import Judge
from milepost.analysis.sweeping.opening import hold_origin, refuse_stranger
from milepost.analysis.sweeping.pools import Exit, Pool, Work
from milepost.analysis.sweeping.searching import Values, grid, propose, wave_of
from milepost.analysis.sweeping.settings import MAX_TRIALS, Range, Setting, command_of, continuing
from milepost.core.errors import UsageError, suggest
from milepost.core.notices import logger
from milepost.core.store.names import check_run_name
from milepost.core.store.orders import SweepOrder
from milepost.core.store.root import resolve_root
from milepost.core.store.source import RunSource
from milepost.core.store.sweeps import Sweep, SweepFolder, Trial

MAX_KILLS = 3  # Of one trial in a row, with no new checkpoint between them. Then the sweep goes on without it.


@dataclass(frozen=True)
class Launching:
    """How this command launches trials. None of it is stored."""

    command: Sequence[str]  # With its secrets.
    pool: Pool
    tell: Callable[[Trial], None]  # Of each trial that begins or ends.


class _Launched(NamedTuple):
    rung: int | None
    attempts: int | None  # How many its run had before. None if an earlier command has launched it.


class Sweeper:
    """Its caller holds the sweep's lock, and `held` until the sweep is over."""

    def __init__(self, folder: SweepFolder, sweep: Sweep, launching: Launching, held: ExitStack) -> None:
        self._folder = folder
        self._head = sweep
        self._launching = launching
        self._pool = launching.pool
        self._held = held
        self._shares = rung_shares(sweep.count) if sweep.halving else []
        self._judge = Judge(folder, sweep, self._shares)
        self._trials = {trial.name: trial for trial in sweep.trials}
        self._running: dict[str, _Launched] = {}
        self._kills: Counter[str] = Counter()
        self._is_used_up = False  # Whether the ranges have no further values.
        self._has_doubted = False
        self._written: Sweep | None = None
        for trial in sweep.trials:
            refuse_stranger(folder, trial)
            if trial.job is not None and self._pool.adopt(trial.name, trial.job):
                self._running[trial.name] = _Launched(None, None)
            else:
                self._trials[trial.name] = self._judge.found(trial)

    @property
    def sweep(self) -> Sweep:
        return replace(self._head, trials=list(self._trials.values()))

    def search(self, settings: Mapping[str, Setting], seed: int, *, retry: bool) -> None:
        """Run the sweep to its end."""
        lists = {key: one for key, one in settings.items() if not isinstance(one, Range)}
        count = self._head.count
        chosen = self._add(grid(lists, count, seed)) if len(lists) == len(settings) else None
        for trial in list(self._trials.values()):
            if retry and trial.state == "failed":
                self._trials[trial.name] = replace(trial, state="stopped")

        def due() -> Stage:
            if chosen is None:
                return self._due_in_ranges(settings, seed)
            return next_stage(self._head, self._still_tried(chosen), count, len(self._shares))

        self._drive(due)

    def finish(self, names: Sequence[str]) -> list[Trial]:
        """Launch these trials, whatever their state, and let them run to their end. Returns how each launch ended."""
        for name in names:
            if name not in self._running:
                self._trials[name] = replace(self._trials[name], state="stopped")
        over = ("completed", "failed")
        self._drive(lambda: Stage([one for one in self._still_tried(names) if one.state not in over], None))
        ended = [self._trials[name] for name in names]
        for trial in ended:
            # A mistake in this command has not reached the run, and must not cost its rank.
            if trial.state == "failed":
                found = self._judge.found(trial)
                if found.state in ("completed", "paused"):
                    self._trials[trial.name] = found
        self._write()
        return ended

    # What is due.

    def _still_tried(self, names: Sequence[str]) -> list[Trial]:
        return [self._trials[name] for name in names if self._kills[name] < MAX_KILLS]

    def _add(self, wanted: Sequence[Values]) -> list[str]:
        """The names of the trials with these values, in their order. Those that are new get the next numbers."""
        known = {frozenset(trial.values.items()): trial.name for trial in self._trials.values()}
        names = set()
        for values in wanted:
            name = known.get(frozenset(values.items()))
            if name is None:
                if len(self._trials) >= MAX_TRIALS:
                    raise UsageError(f"a sweep has at most {MAX_TRIALS:,} trials. Give the new ones another name")
                trial = Trial(check_run_name(f"{self._head.name}-{len(self._trials)}"), values)
                name = trial.name
                refuse_stranger(self._folder, trial)
                self._trials[name] = self._judge.found(trial)
            names.add(name)
        return [name for name in self._trials if name in names]

    def _due_in_ranges(self, settings: Mapping[str, Setting], seed: int) -> Stage:
        """Optuna learns from the first rung, since that is the one at which all trials can be compared."""
        count = self._head.count
        while True:
            names = list(self._trials)[:count]
            stage = next_stage(self._head, self._still_tried(names), count, len(self._shares))
            is_first_open = bool(stage.trials) and (stage.rung == 0 or not self._shares)
            if len(names) == count or self._is_used_up or is_first_open:
                return stage
            trials = list(self._trials.values())
            losses = [self._first_loss(trial) for trial in trials[: wave_of(len(trials)).start]]
            proposed = propose(settings, [trial.values for trial in trials], losses, seed)
            self._add(proposed[: count - len(names)])
            if not proposed:
                self._is_used_up = True
                logger.warning(f"the settings have no more than {len(names)} different values")

    def _first_loss(self, trial: Trial) -> float:
        score = trial.rungs[0] if trial.rungs else trial.score
        if score is None or is_out(trial) or self._kills[trial.name] >= MAX_KILLS:
            return math.inf
        return self._head.loss(score)

    # Launching.

    def _drive(self, due: Callable[[], Stage]) -> None:
        with ExitStack() as ending:
            ending.callback(self._note_stops)
            ending.enter_context(self._pool)
            while True:
                stage = due()
                for trial in stage.trials:
                    if trial.name in self._running:
                        continue
                    work = self._work(trial, stage.rung)
                    if not self._pool.has_room(work):
                        break
                    self._start(trial, work, stage.rung)
                self._write()
                if not self._running:
                    return
                self._take(self._pool.wait())

    def _note_stops(self) -> None:
        """After an interruption: how far the trials have got. Slurm's may still be saving."""
        for name in self._running:
            if self._trials[name].job is None:
                self._change(self._judge.found(self._trials[name]))

    @cached_property
    def _origin(self) -> tuple[Path, RunSource] | None:
        """Only a trial that has yet to begin needs it."""
        if self._head.origin is None:
            return None
        path, parent = hold_origin(self._folder.root, self._head.origin, self._held)
        metric = self._head.metric
        names = parent.metric_names()
        if names and metric not in names:  # Only a warning, since the trials may log more.
            logger.warning(f"run {parent.name!r} has never logged {metric!r}.{suggest(metric, names)}")
        return path, parent

    def _work(self, trial: Trial, rung: int | None) -> Work:
        root = self._folder.root
        run = self._judge.run_of(trial)
        fork = None
        invocation = {}
        if run.exists():
            parent = run.manifest().parent
            fork = None if parent is None or self._head.origin is None else parent.request
            invocation = run.newest_attempt()[0].invocation
        elif self._origin is not None:
            fork = str(self._origin[0])
            invocation = self._origin[1].newest_attempt()[0].invocation
        command = command_of(trial, self._launching.command)
        order = SweepOrder(
            root=str(root),
            sweep=self._head.name,
            trial=trial.name,
            values=trial.values,
            metric=self._head.metric,
            resume_command=continuing(root, self._head.name, trial.name, command),
            fork=fork,
            first=self._judge.first,
            share=None if rung is None else self._shares[rung],
            length=self._head.length,
            run=self._head.run,
            parent=None if self._head.origin is None else self._head.origin.run,
            runs_before=invocation.get("runs_before", 0),
        )
        variables = {} if root == resolve_root().absolute() else {"MILEPOST_ROOT": str(root)}
        return Work(command, order, variables)

    def _start(self, trial: Trial, work: Work, rung: int | None) -> None:
        run = self._judge.run_of(trial)
        if not run.exists() or self._folder.note(trial.name).refusal:
            self._folder.note_path(trial.name).unlink(missing_ok=True)
        attempts = len(run.attempt_numbers()) if run.exists() else 0
        job = self._pool.start(work)
        self._running[trial.name] = _Launched(rung, attempts)
        self._change(replace(trial, state="running", job=job, reason="", output=[]))

    def _take(self, how: Exit) -> None:
        before = self._trials[how.trial]
        launched = self._running.pop(how.trial)
        run = self._judge.run_of(before)
        is_anothers = run.lock.is_held() and len(run.attempt_numbers()) == launched.attempts
        if is_anothers:
            logger.info(f"waiting for another launch of {before.name!r} to end")
        while run.lock.is_held():  # Also a rank may outlive its torchrun by a moment.
            time.sleep(0.1)
        if launched.attempts is None or is_anothers:  # It is not known what that launch was to do.
            trial = self._judge.found(before)
        else:
            trial = self._judge.ended(before, how, launched.rung, launched.attempts)
        if trial.state != "stopped" or (trial.step or 0) > (before.step or self._judge.first):
            self._kills[trial.name] = 0
        if trial.state == "stopped":
            self._kills[trial.name] += 1
        self._change(trial)
        refusal = self._folder.note(trial.name).refusal
        if refusal:
            raise UsageError(refusal)
        self._doubt_halving(trial)

    def _change(self, trial: Trial) -> None:
        self._trials[trial.name] = trial
        self._write()
        self._launching.tell(trial)

    def _write(self) -> None:
        sweep = self.sweep
        if sweep != self._written:
            self._folder.write(sweep)
            self._written = sweep

    def _doubt_halving(self, trial: Trial) -> None:
        """Say once why it saves less than it should."""
        if self._has_doubted or not trial.rungs or trial.state != "completed" or trial.step is None:
            return
        first = self._judge.first
        length = self._head.length or self._folder.note(trial.name).length
        if length is not None and trial.step - first >= 2 * (length - first):
            cause = f"ran to step {trial.step}, which its loop did not tell beforehand. Add --length {trial.step}"
        elif length in (None, trial.step) and trial.rungs[0].step == trial.step:
            cause = f"logged {self._head.metric!r} only at its end. Log it more often"
        else:
            return
        self._has_doubted = True
        logger.warning(f"--halving cannot pause trials where it should: {trial.name!r} {cause}")
