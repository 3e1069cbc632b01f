"""Proving a training command: launching it in a scratch root, and resuming it from what that has saved."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from milepost.analysis.driving.driver import Driver, Job, LaunchError
from milepost.core.store.folder import RunFolder
from milepost.core.store.orders import CheckOrder, Outcome


class Launched(NamedTuple):
    order: CheckOrder
    outcome: Outcome
    verdict: str
    evidence: str


def launches(command: Sequence[str], steps: int, scratch: Path) -> Iterator[Launched]:
    """The first launch, its twin, and a resume from each checkpoint of the first."""
    first = _launch(command, CheckOrder(str(scratch), steps, number=1))
    yield first
    outcome = first.outcome
    saved = [one.step for one in RunFolder(first.order.root / outcome.run).checkpoints()]
    within = [step for step in saved if outcome.first < step < outcome.last]
    yield _launch(command, CheckOrder(str(scratch), steps, number=2))
    # The later one first, since each resume takes the run back.
    for number, step in enumerate(within[::-1][:2] or [outcome.first], 3):
        yield _launch(command, CheckOrder(str(scratch), steps, number, resume=step))


def _launch(command: Sequence[str], order: CheckOrder) -> Launched:
    with Driver(patience=5) as driver:
        [ended] = driver.run([Job(command, order.scratch / f"output-{order.number}.log", order)])
    outcome = order.outcome()
    if outcome is None:
        lines = ended.last_lines()
        if ended.code == 0:
            cause = "Does it reach its loop? Without one of Milepost's, only one process with a `state` can be checked"
            raise LaunchError(f"the command has ended without a step of a run. {cause}", lines)
        message = f"the command has failed with exit code {ended.code}"
        if order.resume is not None:
            message += f" when it was resumed from step {order.resume}"
        raise LaunchError(message, lines)
    attempt = RunFolder(order.root / outcome.run).attempts()[-1]
    return Launched(order, outcome, attempt.verdict, attempt.evidence)
