"""Which of very many runs a report looks into, and the one line that each of the others gets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from milepost.analysis.reading.run import Run
from milepost.analysis.reading.runs import run_in
from milepost.analysis.reading.summary import UNREADABLE, summarize
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import CLOSE, DEAD, DIVERGED, FAILED

MAX_REVIEWED = 200
_INEXACT = "inexact resume"


class Line(NamedTuple):
    """What a run's records say, without its curves. `trouble` is empty unless they show any."""

    name: str
    status: str
    step: int | None
    created: float | None
    trouble: str
    error: str | None


def divide(runs: Mapping[str, Run]) -> tuple[dict[str, Run], list[Line]]:
    """The runs to look into, and a line for each other one. If there are others, both have the newest first."""
    if len(runs) <= MAX_REVIEWED:
        return dict(runs), []
    lines = sorted((_line_of(name, run) for name, run in runs.items()), key=lambda line: -(line.created or 0))
    chosen = _chosen(lines)
    reviewed = {line.name: runs[line.name] for line in lines if line.name in chosen}
    return reviewed, [line for line in lines if line.name not in chosen]


def _chosen(newest_first: Sequence[Line]) -> set[str]:
    """Half are the newest. Then come those in trouble, the gravest first, and any room that is left goes by age."""
    half = MAX_REVIEWED // 2
    older = sorted(newest_first[half:], key=_urgency)
    return {line.name for line in [*newest_first[:half], *older[: MAX_REVIEWED - half]]}


def _urgency(line: Line) -> int:
    """The lower, the sooner a run is looked into."""
    if line.error:
        return 0
    if DIVERGED in line.trouble:
        return 1
    if line.trouble == _INEXACT:
        return 3
    return 2 if line.trouble else 4


def _line_of(name: str, run: Run) -> Line:
    if isinstance(run._source, RunFolder):  # The caller's own would hold on to what it has read.
        run = run_in(run._source.path)
    summary = summarize(name, run)
    trouble = []
    if summary.status in (FAILED, DEAD, UNREADABLE):
        trouble.append(summary.status.lower())
    if summary.verdict == DIVERGED:
        trouble.append(DIVERGED)
    elif summary.verdict == CLOSE:
        trouble.append(_INEXACT)
    if summary.incidents:
        trouble.append("incidents")
    elif summary.newest is not None and summary.newest.alerts:
        trouble.append("alerts")
    return Line(name, summary.status, summary.step, summary.created, ", ".join(trouble), summary.error)
