"""The commands that draw runs: `plot`, `report` and `view`."""

from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.destination import destination
from milepost.cli.options import Root, RunNames, Tags, Where, over_many_runs, root_of
from milepost.cli.output import say, warn
from milepost.core.errors import NotFoundError

Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        "-m",
        metavar="PATTERN",
        help="A name, a group (loss) or a glob ('*_beta'); may be repeated. "
        "Default: losses, scores, grad norms, schedules and your own metrics.",
    ),
]


def plot(
    context: typer.Context,
    runs: RunNames = None,
    metrics: Metrics = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="A .png, .pdf or .svg file.")] = Path(
        "curves.png"
    ),
    x: Annotated[str, typer.Option("--x", metavar="AXIS", help="step, images, time, or any logged curve.")] = "step",
    smooth: Annotated[
        float | None,
        typer.Option(
            metavar="WEIGHT",
            help="An exponential mean, such as 0.9; 0 draws only the points. Default: local means if noisy.",
        ),
    ] = None,
    tails: Annotated[bool, typer.Option("--tails", help="Draw abandoned tails too, dark and dashed.")] = False,
    band: Annotated[
        bool, typer.Option("--band", help="Draw runs that differ only in their seed as a mean and a range.")
    ] = False,
    log: Annotated[bool | None, typer.Option("--log/--linear", help="The y scale. Default: by the values.")] = None,
    marks: Annotated[bool, typer.Option(help="Mark resumes, forks, checkpoints and CT stage changes.")] = True,
    tags: Tags = None,
    where: Where = None,
    root: Root = None,
) -> None:
    """Draw curves: a panel per metric, a colour per run."""
    from milepost.analysis.reading.lookup import runs_chosen

    over_many_runs(context)
    found = runs_chosen(root_of(context, root), runs, tags, where)

    from milepost.analysis.figures import plots

    plots.figure_format(out)
    target = destination(out)
    figure = plots.plot(found, metrics or (), x=x, smooth=smooth, tails=tails, band=band, log=log, marks=marks)
    plots.save_figure(figure, target)
    say(f"Wrote {out}")


def report(
    context: typer.Context,
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="RUN", help="Names, globs ('lr-*') or folders. Default: every run.")
    ] = None,
    metrics: Metrics = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="An .html file.")] = Path("report.html"),
    tags: Tags = None,
    where: Where = None,
    root: Root = None,
) -> None:
    """Write one HTML file with curves, samples, config differences, lineage and findings."""
    from milepost.analysis.reading.lookup import runs_chosen
    from milepost.analysis.reading.runs import open as open_runs

    over_many_runs(context)
    place = root_of(context, root)
    found = runs_chosen(place, runs, tags, where) if runs or tags or where else dict(open_runs(place).items())
    if not found:
        raise NotFoundError(f"there are no runs in {open_runs(place).location}. Name another place with --root")

    from milepost.analysis.pages.report import write_report

    reviews, others = write_report(found, destination(out), metrics or ())
    errors = {one.summary.name: one.summary.error for one in reviews} | {one.name: one.error for one in others}
    for name, error in errors.items():
        if error is not None:
            warn(f"warning: cannot read run {name!r}: {error}")
    count = sum(len(one.findings) for one in reviews)
    say(f"Wrote {out}, with {count} finding{'' if count == 1 else 's'}")
    if others:
        say(
            f"It looks into {len(reviews)} of {len(found):,} runs, and lists the others. "
            "To choose, give names, a glob, --tag or --where"
        )


def view(
    context: typer.Context,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="The port; 0 is any free one. Default: 8765 if it is free."),
    ] = None,
    root: Root = None,
) -> None:
    """Show the runs in a live page, on this machine only, until Ctrl-C."""
    from milepost.analysis.pages.live.server import serve
    from milepost.analysis.reading.runs import runs_at

    def announce(address: str) -> None:
        # The token is meant to be printed, and `say` would hide it. A pipe must not hold it back.
        print(f"The page is at {address} (Ctrl-C ends it)", flush=True)

    serve(runs_at(root_of(context, root)), port, announce)
