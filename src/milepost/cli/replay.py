"""`milepost replay`: go through recorded steps again with a script that now logs more."""

from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli.options import Command, Root, folder_root
from milepost.cli.output import quoting_failed_launch, say
from milepost.core.errors import listed

if TYPE_CHECKING:
    from milepost.core.store.orders import Reached, ReplayOrder


def replay(
    context: typer.Context,
    steps: Annotated[
        str,
        typer.Argument(
            metavar="RUN@FIRST..LAST", help="The run and its steps. Both ends are included, and either may be left out."
        ),
    ],
    command: Command,
    jobs: Annotated[int, typer.Option(min=1, metavar="N", help="Re-execute so many stretches side by side.")] = 1,
    root: Root = None,
) -> None:
    """Log more about steps that are over.

    It executes the steps again from a checkpoint, verifies the recorded points, and attaches the curves and media that
    the script now adds.
    """
    from milepost.analysis.driving import replaying

    with quoting_failed_launch():
        done = replaying.replay(folder_root(context, root), steps, command, jobs, _tell_of_match)
    curves, media = done.attached
    where = f"steps {done.first} to {done.last} of run {done.run!r}"
    if curves or media:
        say(f"attached to {where}: {listed([*curves, *media])}")
    else:
        say(f"nothing to attach: {where} have every point and medium that the script logs there")


def _tell_of_match(order: "ReplayOrder", reached: "Reached") -> None:
    steps = f"steps {order.start.step + 1} to {reached.step}"
    if not reached.matched:
        line = f"re-executed {steps}, without an old point to compare"
    elif reached.matched == 1:
        line = f"verified {steps}: the one old point has come again"
    else:
        line = f"verified {steps}: all {reached.matched} old points have come again"
    if 0 < reached.last_matched < order.last:
        line += f", but there is none after step {reached.last_matched}"
    if reached.failure:
        line += f". Step {reached.step} has raised {reached.failure}, as it did in the run"
    say(line)
