"""A sweep as a tree: its record, brought up to date by the runs of its trials."""

import math
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from milepost.analysis.figures.traces import LARGEST, is_logarithmic
from milepost.analysis.pages.live.catalogue import Entry
from milepost.analysis.reading.summary import DAMAGE
from milepost.core.store.journal.blocks import Floats
from milepost.core.store.records import Incident
from milepost.core.store.sweeps import Score, Sweep, Trial

_TRUNK_SHARE = (0.1, 0.25)  # Of the width. To scale, a long beginning would leave the trials no room.
_FAR = 8  # A score is off the scale if it is this many times further from the best than three quarters of them are.


class Branch(NamedTuple):
    trial: Trial
    step: int
    score: Score | None
    has_run: bool
    incidents: list[Incident]

    def score_at(self, rung: int | None) -> Score | None:
        """By default its last, unless it has failed."""
        if rung is not None:
            if rung > len(self.trial.rungs):
                return None
            return self.trial.rungs[rung - 1]
        return None if self.trial.state == "failed" else self.score


class SweepTree:
    def __init__(self, sweep: Sweep, entries: Mapping[str, Entry]) -> None:
        self.sweep = sweep
        self.fork = sweep.origin.step if sweep.origin else 0
        self.branches = [self._branch(trial, entries.get(trial.name)) for trial in sweep.ranked()]
        self.best = sweep.best()
        self.reach = max([self.fork, *(branch.step for branch in self.branches)])
        reached = zip_longest(*(trial.rungs for trial in sweep.trials))
        self.rungs = [min(score.step for score in scores if score) for scores in reached]  # Each one's first step.
        self.command = shlex.join(sweep.command)

    @property
    def steps_trained(self) -> int:
        return sum(branch.step - self.fork for branch in self.branches)

    @property
    def is_grid(self) -> bool:
        """Whether any two trials differ in just one of several settings."""
        values = [trial.values.items() for trial in self.sweep.trials]
        keys = self.sweep.settings
        others = ({frozenset(item for item in one if item[0] != key) for one in values} for key in keys)
        return len(keys) > 1 and any(len(distinct) < len(values) for distinct in others)

    def place(self, step: int) -> float:
        """Of the fork or a later step, in percent of the width."""
        least, most = _TRUNK_SHARE
        trunk = 0.0
        if self.fork:
            trunk = min(max(self.fork / self.reach, least), most)
        share = (min(step, self.reach) - self.fork) / (self.reach - self.fork or 1)
        return round(100 * (trunk + (1 - trunk) * max(share, 0)), 3)

    def on_scale(self, scores: Sequence[Score | None], asked_log: bool | None) -> tuple[Floats, bool]:
        """Their heights, and whether the scale is logarithmic. One that has no place on it is NaN.

        Unless a scale is asked for, so is a trial that blew up, beside which all others would look alike.
        """
        values = np.full(len(scores), math.nan)
        for index, score in enumerate(scores):
            if score is not None:
                values[index] = score.value
        values[np.abs(values) > LARGEST] = math.nan
        log = is_logarithmic(self.sweep.metric, [values], asked_log)
        if log:
            values[values < 1 / LARGEST] = math.nan
        if asked_log is not None or np.isnan(values).all():
            return values, log
        losses = np.log(values) if log else values
        if self.sweep.mode != "min":
            losses = -losses
        behind = losses - np.nanmin(losses)
        usual = np.nanpercentile(behind, 75, method="lower")
        values[behind > (_FAR * usual or math.inf)] = math.nan
        return values, is_logarithmic(self.sweep.metric, [values], None)

    def off_scale(self) -> list[str]:
        """The trials whose last scores have no place on the default scale."""
        scored = [branch for branch in self.branches if branch.score is not None]
        heights, _ = self.on_scale([branch.score for branch in scored], None)
        return [branch.trial.name for branch, height in zip(scored, heights, strict=True) if math.isnan(height)]

    def _branch(self, trial: Trial, entry: Entry | None) -> Branch:
        step = trial.step or 0
        score = trial.score
        if entry is None or entry.summary.error:
            return Branch(trial, max(step, self.fork), score, False, [])
        if trial.state in ("running", "stopped"):  # The record is written only when a launch ends.
            step = entry.summary.step or 0
            newest = _last_point(entry, self.sweep.metric)
            if newest is not None and (newest.step > self.fork or self.sweep.origin is None):
                score = newest
        incidents = []
        if entry.summary.incidents and entry.history:
            incidents = entry.history.own_incidents
        return Branch(trial, max(step, self.fork), score, True, incidents)


@lru_cache(maxsize=200)
def _last_point(entry: Entry, metric: str) -> Score | None:
    with suppress(*DAMAGE):  # Also if it has yet to log the metric.
        curve = entry.summary.run.curve(metric)
        return Score(int(curve.steps[-1]), float(curve.values[-1]))
    return None
