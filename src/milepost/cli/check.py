"""`milepost check`: whether a script resumes exactly, in seconds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli.options import Command
from milepost.cli.output import quoting_failed_launch, say
from milepost.core.store.records import CLOSE, DIVERGED, VERIFIED
from milepost.core.store.scratch import Scratch

if TYPE_CHECKING:
    from milepost.analysis.driving.proving import Launched


def check(
    command: Command,
    steps: Annotated[int, typer.Option(min=2, metavar="N", help="Run at least so many steps.")] = 10,
) -> None:
    """Prove that a training command resumes exactly.

    It runs a few steps in a scratch root, kills the command, resumes it and compares. It exits with 0 if the resume is
    exact. Otherwise it names the first step, curve and part of the state that differ, and exits with 1.
    """
    from milepost.analysis.driving.proving import launches

    done = []
    with Scratch() as scratch, quoting_failed_launch():
        for launched in launches(command, steps, scratch):
            done.append(launched)
            say(_describe(launched))
    _, twin, *resumes = done
    is_exact = all(one.verdict == VERIFIED for one in (twin, *resumes))
    say(_conclusion(twin, resumes))
    if not is_exact:
        raise typer.Exit(1)


def _describe(launched: "Launched") -> str:
    order = launched.order
    outcome = launched.outcome
    if order.number == 1:
        across = ", across the end of an epoch" if outcome.epochs_ended else ""
        later = " at the end of its first loop. Any later one is not checked" if outcome.loop_ended else ""
        return f"ran steps {outcome.first + 1} to {outcome.last}{across}, and killed the script{later}"
    if order.is_twin:  # The causes that a resume guesses at do not hold for it.
        return f"launched it again from the start: {launched.evidence.partition('. Likely cause')[0]}"
    return f"resumed it from step {order.resume}: {launched.evidence}"


def _conclusion(twin: "Launched", resumes: Sequence["Launched"]) -> str:
    verdicts = {one.verdict for one in resumes}
    if twin.verdict == DIVERGED:
        return (
            "not exact: the script differs between any two launches. Seed every generator that it uses, keep the clock "
            "out of its steps, and name curves that read the clock in `volatile`"
        )
    if DIVERGED in verdicts:
        return "not exact: some state is not saved. Add it to `state`; plain variables go into a milepost.Values"
    if CLOSE in {twin.verdict, *verdicts}:
        return "not exact: the script differs between any two launches, by rounding. Try `deterministic=True`"
    if {twin.verdict, *verdicts} != {VERIFIED}:
        return "not checked: the steps left nothing to compare"
    return "exact: a resume gives the bits of an unbroken run"
