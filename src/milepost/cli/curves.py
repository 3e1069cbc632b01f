"""The command that hands out the points of curves: `curves`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from milepost.cli.destination import destination
from milepost.cli.options import Root, RunNames, Tags, Where, root_of
from milepost.cli.output import say
from milepost.core.errors import UsageError


def curves(
    context: typer.Context,
    runs: RunNames = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            "-m",
            metavar="PATTERN",
            help="A name, a group (loss) or a glob ('*_beta'); may be repeated. Default: every metric.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="A .csv, .json or .h5 file. Default: print CSV.")
    ] = None,
    x: Annotated[
        str, typer.Option("--x", metavar="AXIS", help="Add a column: images, time, or any curve such as tokens.")
    ] = "step",
    tails: Annotated[bool, typer.Option("--tails", help="Add the points that a resume or rewind abandoned.")] = False,
    smooth: Annotated[
        float, typer.Option(metavar="WEIGHT", help="Smooth exponentially: from 0 (not at all) to just under 1.")
    ] = 0,
    max_points: Annotated[
        int | None, typer.Option(min=5, metavar="N", help="Thin each curve, keeping its spikes. Default: every point.")
    ] = None,
    tags: Tags = None,
    where: Where = None,
    root: Root = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of CSV.")] = False,
) -> None:
    """Write every point of curves as CSV, JSON or HDF5."""
    from milepost.analysis.reading.curve_files import check_suffix, write_csv, write_curves, write_json
    from milepost.analysis.reading.lookup import runs_chosen
    from milepost.analysis.reading.tables import curves_of

    if out is not None:
        check_suffix(out)
        out = destination(out)
        if as_json and out.suffix.lower() != ".json":
            raise UsageError(f"--json contradicts {out}, whose suffix chooses the format. Leave one of them out")
    named = runs_chosen(root_of(context, root), runs, tags, where)
    found = curves_of(named, metrics or (), x=x, smooth=smooth, max_points=max_points, tails=tails, strict=True)
    if out is not None:
        write_curves(out, found, x, tails=tails)
        say(f"Wrote {sum(len(curve) for _, curve in found):,} points to {out}")
    elif as_json:
        write_json(sys.stdout, found)
    else:
        write_csv(sys.stdout, found, x, tails=tails)
