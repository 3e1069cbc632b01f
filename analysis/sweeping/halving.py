"""Which trials are to run next, and how far. It follows from their scores alone, never from which came first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from milepost.core.store.sweeps import Sweep, Trial

MAX_HALVINGS = 6


class Stage(NamedTuple):
    trials: list[Trial]
    rung: int | None  # None to run to the end.


def rung_shares(count: int) -> list[float]:
    """The share of a trial's steps at which each rung lies. Half of the trials go on from each, for twice as long.

    So 16 trials cost 16/16 + 8/16 + 4/8 + 2/4 + 1/2 = 3 full runs.
    """
    halvings = min(math.ceil(math.log2(count)), MAX_HALVINGS)
    return [0.5**power for power in range(halvings, 0, -1)]


def is_out(trial: Trial) -> bool:
    """Such a trial takes no place at any rung, so the next best moves up."""
    if trial.state == "failed" or (trial.state == "completed" and not trial.has_finite_score):
        return True
    return not all(math.isfinite(score.value) for score in trial.rungs)


def next_stage(sweep: Sweep, trials: Sequence[Trial], count: int, rungs: int) -> Stage:
    """The trials that the lowest open rung waits for, out of a sweep of `count`. There are none once it is done."""
    going = [trial for trial in trials if not is_out(trial)]
    for rung in range(rungs):
        behind = [trial for trial in going if len(trial.rungs) <= rung]
        if behind:
            return Stage(behind, rung)
        losses = {trial.name: sweep.loss(trial.rungs[rung]) for trial in going}
        better = set(sorted(losses, key=losses.__getitem__)[: math.ceil(count / 2 ** (rung + 1))])
        going = [trial for trial in going if trial.name in better]
    return Stage([trial for trial in going if trial.state != "completed"], None)
