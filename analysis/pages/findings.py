"""What in a run is worth a look. Pure functions of its curves and attempts, each with a few results at most."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from milepost.analysis.reading.curves import Curve
from milepost.analysis.reading.summary import first_step
from milepost.core.errors import counted
from milepost.core.store.records import DEAD, DIVERGED, FAILED, INTERRUPTED, AttemptRecord, Incident
from milepost.core.store.verdicts import grounds

MAX_OF_A_KIND = 3
_WINDOW = 50  # The points before a step that say what is usual there.
_SHORTEST_WINDOW = 8
_LEAST_SPIKE = 4
_DEVIATIONS = 6
_MAD_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class Finding:
    """`step` is the one to look at, if there is one."""

    kind: str
    text: str
    step: int | None = None
    grave: bool = False


def non_finite(curves: Iterable[Curve]) -> list[Finding]:
    """One finding for the metrics that first fail in the same step, since one NaN spreads to many. Earliest first."""
    by_step: dict[int, list[str]] = {}
    for curve in curves:
        bad = np.flatnonzero(~np.isfinite(curve.values))
        if len(bad):
            described = f"{curve.name} is {curve.values[bad[0]]} ({len(bad):,} of {len(curve):,} points not finite)"
            by_step.setdefault(int(curve.steps[bad[0]]), []).append(described)
    found = [Finding("not finite", f"{_some(by_step[step])}.", step, grave=True) for step in sorted(by_step)]
    return _capped(found, "Other metrics first fail at {} later steps.")


def spikes(curve: Curve) -> list[Finding]:
    """Points far above the median of those before them, and beyond the curve's own noise. Highest first."""
    import pandas as pd

    usable = np.isfinite(curve.values) & (curve.values > 0)
    steps = curve.steps[usable]
    values = curve.values[usable]
    if len(values) <= _SHORTEST_WINDOW:
        return []
    logs = np.log(values)
    usual = pd.Series(logs).rolling(_WINDOW, min_periods=_SHORTEST_WINDOW).median().shift().to_numpy()
    rise = logs - usual
    noise = _MAD_TO_DEVIATION * np.nanmedian(np.abs(rise - np.nanmedian(rise)))
    high = np.flatnonzero(rise > max(math.log(_LEAST_SPIKE), _DEVIATIONS * noise))
    if not len(high):
        return []
    bursts = np.split(high, np.flatnonzero(np.diff(high) > _SHORTEST_WINDOW) + 1)
    peaks = sorted((burst[np.argmax(rise[burst])] for burst in bursts), key=lambda peak: -rise[peak])
    found = [
        Finding("spike", f"{curve.name} is {values[at]:.3g}, after about {np.exp(usual[at]):.3g}.", int(steps[at]))
        for at in peaks
    ]
    return _capped(found, "It has {} smaller spikes.")


def skipped_steps(curves: Mapping[str, Curve]) -> list[Finding]:
    """Updates that gradient clipping left out, which it counts, or that loss scaling left out, which it flags."""
    overflowed = np.empty(0, np.int64)
    dropped = np.empty(0, np.int64)
    if "amp/skipped" in curves:
        flags = curves["amp/skipped"]
        overflowed = flags.steps[flags.values > 0]
    if "grad_clip/skipped_steps" in curves:
        count = curves["grad_clip/skipped_steps"]
        dropped = np.setdiff1d(count.steps[np.diff(count.values, prepend=0) > 0], overflowed)
    return [
        Finding("skipped", f"{counted(len(steps), 'update')} skipped {why}: at {_some(steps.tolist())}.", int(steps[0]))
        for steps, why in ((dropped, "for non-finite gradients"), (overflowed, "by loss scaling"))
        if len(steps)
    ]


def incidents(met: Sequence[Incident]) -> list[Finding]:
    """What made the guard go back. One that stopped the run is never among those that are left out."""
    found = []
    for kind in ("reproducible", "transient", "open"):
        of_kind = sorted((one for one in met if one.kind == kind), key=lambda one: one.decision != "stop")
        told = [Finding(kind, f"{one}.", one.step, grave=one.decision == "stop") for one in of_kind]
        found += _capped(told, f"There are {{}} more {kind} incidents.")
    return found


def lost_work(attempts: Sequence[AttemptRecord], reached: Mapping[int, int]) -> list[Finding]:
    """Steps that a restart had to execute again; `reached` is each attempt's last.

    A rewind is meant, and so is the guard's going back, so they are no loss.
    """
    losses = []
    rewinds: set[str | None] = {None}
    for before, after in itertools.pairwise(attempts):
        rewinds.add(before.rewind)
        start = first_step(after)
        if after.rewind in rewinds and before.goes_back_to is None and reached[before.number] > start:
            losses.append((reached[before.number] - start, start, before.number))
    if not losses:
        return []
    most, start, number = max(losses)
    total = counted(sum(steps for steps, _, _ in losses), "step")
    which = "The worst: attempt" if len(losses) > 1 else "Attempt"
    text = (
        f"{counted(len(losses), 'restart')} cost at least {total}. {which} {number} had reached step {start + most:,}, "
        f"and the next began from checkpoint {start:,}."
    )
    return [Finding("lost work", text, start + 1)]


def diverged_attempts(attempts: Iterable[AttemptRecord]) -> list[Finding]:
    """Resumes that executed recorded steps again, and got something else."""
    found = []
    for attempt in attempts:
        if attempt.verdict == DIVERGED and attempt.base:
            words = grounds(attempt.evidence, attempt.inexact).removesuffix(".")
            text = f"Attempt {attempt.number} diverged from the record: {words}."
            found.append(Finding("diverged", text, attempt.base.step + 1, grave=True))
    return _capped(found, "{} later attempts diverged too.")


def inexact_attempts(attempts: Iterable[AttemptRecord]) -> list[Finding]:
    """Other resumes after which the run may differ from an unbroken one."""
    found = [
        Finding(
            "inexact",
            f"Attempt {one.number} may not match an unbroken run: {'; '.join(one.inexact)}.",
            one.base.step + 1,
        )
        for one in attempts
        if one.inexact and one.base and one.verdict != DIVERGED
    ]
    return _capped(found, "{} later attempts are inexact too.")


def bad_end(newest: AttemptRecord, step: int) -> list[Finding]:
    if newest.status == FAILED:
        if newest.goes_back_to is not None and any(one.decision == "stop" for one in newest.incidents):
            return []  # The incident is the finding.
        cause = "".join(newest.fail_trace).strip().rpartition("\n")[2][:500]
        return [Finding("failed", f"Attempt {newest.number} failed. {cause}".strip(), step, grave=True)]
    if newest.status == DEAD:
        return [Finding("killed", f"Attempt {newest.number} was killed, and nothing has resumed it.", step, grave=True)]
    if newest.went_back:  # The launch ended between two attempts.
        return [Finding("stopped", f"Attempt {newest.number} went back, and nothing has tried again yet.", step)]
    if newest.status == INTERRUPTED:
        return [Finding("stopped", f"Attempt {newest.number} was stopped, and nothing has resumed it.", step)]
    return []


def _capped(found: list[Finding], rest: str) -> list[Finding]:
    if len(found) <= MAX_OF_A_KIND:
        return found
    *head, last = found[:MAX_OF_A_KIND]
    more = rest.format(f"{len(found) - MAX_OF_A_KIND:,}")
    return [*head, Finding(last.kind, f"{last.text} {more}", last.step, last.grave)]


def _some(items: Sequence[object]) -> str:
    text = ", ".join(map(str, items[:4]))
    if len(items) > 4:
        text += f" and {len(items) - 4:,} more"
    return text
