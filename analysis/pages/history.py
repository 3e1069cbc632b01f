"""How a run came to be where it is: its attempts with their tails, its checkpoints, and its place among forks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from milepost.analysis.figures.traces import sparse
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.summary import first_step, last_step, maker_of
from milepost.core.store.records import AttemptRecord, Checkpoint, Incident, Parent
from milepost.core.store.verdicts import grounds, resume_verdicts

_MAX_MARKS = 60


class Span(NamedTuple):
    """An attempt ran from `first` to `last`. What it did after `kept` is an abandoned tail."""

    attempt: AttemptRecord
    first: int
    kept: int
    last: int
    verdict: str | None  # None if it resumed nothing.
    grounds: str

    @property
    def status(self) -> str:
        """To its record, an attempt that the guard ended was merely interrupted."""
        return "WENT BACK" if self.attempt.went_back else self.attempt.status


@dataclass(frozen=True)
class History:
    name: str
    uid: str
    parent: Parent | None
    inputs: dict[str, str]
    spans: list[Span]
    checkpoints: list[Checkpoint]  # The branch's, oldest first.
    abandoned: list[Checkpoint]

    @property
    def own_spans(self) -> list[Span]:
        """Without those that a fork has copied from its parent."""
        return [span for span in self.spans if not span.attempt.inherited_from]

    @property
    def own_incidents(self) -> list[Incident]:
        """Without those that a fork's parent met."""
        own = {span.attempt.number for span in self.own_spans}
        return [incident for incident in self.spans[-1].attempt.incidents if incident.attempt in own]

    @property
    def reach(self) -> int:
        return max([*(span.last for span in self.spans), *(incident.step for incident in self.own_incidents)])

    def marks(self, reach: int) -> list[Checkpoint]:
        """Those of the branch's checkpoints that have room on a line up to `reach`, and always the newest."""
        newest_first = self.checkpoints[::-1]
        steps = np.array([one.step for one in newest_first])
        return [newest_first[index] for index in sparse(steps, _MAX_MARKS, reach or 1)][::-1]


def read_history(name: str, run: Run) -> History:
    attempts = run.attempts
    reached = [*(last_step(run, one) for one in attempts[:-1]), run.step]
    verdicts = resume_verdicts(attempts)
    ends = {segment.attempt: segment.last for segment in run._source.branch()}
    spans = []
    for attempt, last in zip(attempts, reached, strict=True):
        first = first_step(attempt)
        kept = min(ends.get(attempt.number, first), last)
        words = grounds(attempt.evidence, attempt.inexact)
        shown = replace(attempt, inherited_from=maker_of(run, attempt))
        spans.append(Span(shown, first, kept, last, verdicts.get(attempt.number), words))
    manifest = run._source.manifest()
    inputs = {role: one["source"] for role, one in manifest.inputs.items()}
    checkpoints = run.checkpoints
    abandoned = sorted(set(run._source.all_checkpoints()) - set(checkpoints), key=lambda one: one.position)
    return History(name, manifest.uid, run.parent, inputs, spans, checkpoints, abandoned)


def family(histories: Sequence[History]) -> list[tuple[int, History]]:
    """Each run with its depth, forks right after their parents."""
    known = {one.uid for one in histories}
    forks: dict[str | None, list[History]] = defaultdict(list)
    for one in histories:
        if one.parent and one.parent.uid in known:
            forks[one.parent.uid].append(one)
        else:
            forks[None].append(one)
    ordered = []
    waiting = [(0, one) for one in reversed(forks.pop(None, []))]
    while waiting:
        depth, one = waiting.pop()
        ordered.append((depth, one))
        waiting += [(depth + 1, fork) for fork in reversed(forks.pop(one.uid, []))]
    return ordered + [(0, one) for rest in forks.values() for one in rest]  # Bad records can make a circle.
