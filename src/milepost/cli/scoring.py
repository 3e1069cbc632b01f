"""The commands that score weights after the fact: `eval` and `ema`."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli.destination import destination
from milepost.cli.options import Json, OwnMethod, OwnNet, Root, folder_root, root_of
from milepost.cli.output import brief, print_json, print_table, say, warn
from milepost.core.errors import DamageError, NotFoundError, UsageError
from milepost.core.store.checkpoints.checkpoint_file import is_checkpoint_path
from milepost.core.store.checkpoints.holding import holding

if TYPE_CHECKING:
    from milepost.analysis.scoring.evaluation import Evaluation

Count = Annotated[
    int | None, typer.Option("--n", "-n", min=2, metavar="N", help="How many samples. Default: as in validation.")
]
Steps = Annotated[int | None, typer.Option(min=1, metavar="N", help="The sampler's steps. Default: as in validation.")]
Seed = Annotated[int | None, typer.Option(min=0, metavar="N", help="Chooses the noise. Default: as in validation.")]
Features = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="inception or inception:FILE adds FID and KID. dinov2, a hub name or a folder adds the FD in that model.",
    ),
]


def evaluate(
    context: typer.Context,
    references: Annotated[
        list[str], typer.Argument(metavar="REF", help="RUN (its latest checkpoint), RUN@STEP, RUN@best or a path.")
    ],
    every: Annotated[bool, typer.Option("--all", help="Score every checkpoint of each RUN.")] = False,
    weights: Annotated[
        str | None, typer.Option(metavar="NAME", help="net or an EMA's name. Default: as in validation.")
    ] = None,
    n: Count = None,
    steps: Steps = None,
    seed: Seed = None,
    features: Features = None,
    method: OwnMethod = None,
    net: OwnNet = None,
    mongo: Annotated[
        str | None, typer.Option(metavar="URL", help="Send the scores there too. Default: MILEPOST_MONGO_URL.")
    ] = None,
    root: Root = None,
    json: Json = False,
) -> None:
    """Score checkpoints, also while their run trains, and attach each score at its checkpoint's step.

    Settings other than validation's get a metric of their own, such as eval/fd_net or eval/fd_steps4.
    """
    from milepost.observers.outlets.mongo.address import is_mongo_url

    root = root_of(context, root) or os.environ.get("MILEPOST_ROOT")
    paths = _checkpoints(context, root, references, every=every)
    if mongo is None and root and is_mongo_url(root):
        mongo = root

    from milepost.analysis.scoring.evaluation import Evaluator, Settings
    from milepost.core.methods.stored import OwnClasses
    from milepost.core.run.mirroring import catch_up
    from milepost.observers.outlets.mirrors import choose_mirrors

    mirrors = choose_mirrors(mongo, bucket="")  # A mistyped address must not wait for the scores.
    evaluator, asked = Evaluator(features, OwnClasses(method, net)), Settings(weights, steps, n, seed)
    done: list[Evaluation] = []
    damaged = False
    try:
        for path in paths:
            try:
                done.append(evaluator.evaluate(path, asked))
            except (NotFoundError, FileNotFoundError):
                if path.exists():
                    raise
                warn(f"passing over {path}, which has been pruned meanwhile")
            except DamageError as error:
                warn(f"error: {error}")
                damaged = True
            else:
                if not json:
                    _say_scores(done[-1])
    finally:
        for folder in {one.folder.path: one.folder for one in done if one.folder}.values():
            catch_up(mirrors, folder)
    if json:
        print_json([_record(one) for one in done])
    raise typer.Exit(int(damaged or not done))


def ema(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run with EMA snapshots.")],
    sigma_rel: Annotated[
        list[str], typer.Option(metavar="X...", help="The EMA's length, such as 0.075. Several make a sweep.")
    ],
    more: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="X")] = None,
    step: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="A step with a snapshot. Default: the last.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="The .h5 to write. Default: RUN-step-STEP-ema-X.h5."),
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="A sweep's figure. Default: RUN-step-STEP-ema.png.")] = None,
    n: Count = None,
    steps: Steps = None,
    seed: Seed = None,
    features: Features = None,
    method: OwnMethod = None,
    net: OwnNet = None,
    root: Root = None,
    json: Json = False,
) -> None:
    """Reconstruct an EMA of any length from a run's snapshots. A sweep scores each, and writes the best."""
    from milepost.analysis.figures.plots import figure_format, save_figure
    from milepost.analysis.reading.lookup import expand_to_one
    from milepost.analysis.reading.runs import FolderRuns
    from milepost.core.store.folder import RunFolder
    from milepost.core.store.references import LATEST, parse_reference, select_checkpoint
    from milepost.core.store.root import find_run

    lengths = _lengths([*sigma_rel, *(more or ())])
    if out is not None and out.suffix.lower() != ".h5":
        raise UsageError(f"cannot write the EMA to {out}: the name must end in .h5. `milepost export` converts that")
    if plot is not None:
        figure_format(plot)
    if len(lengths) == 1 and (plot, n, steps, seed, features) != (None,) * 5:
        raise UsageError(
            "--plot, --n, --steps, --seed and --features are for a sweep, which needs several values of --sigma-rel"
        )
    place = folder_root(context, root)
    name, selector = parse_reference(expand_to_one(run, FolderRuns(place), place))
    folder = find_run(place.parent if RunFolder(place).exists() else place, name)
    if selector != LATEST:
        if step is not None:
            raise UsageError(f"{run} names a step already, so leave out --step")
        step = int(selector) if selector.isdigit() else select_checkpoint(folder, selector).step
    if out is not None and out.expanduser().resolve().is_relative_to(folder.path.resolve()):
        raise UsageError(f"{out} lies in the run's folder, which holds only what the run made. Choose another place")
    out, plot = out and destination(out), plot and destination(plot)

    from milepost.analysis.scoring.ema_sweep import best_of, plot_sweep, sweep
    from milepost.analysis.scoring.evaluation import Settings
    from milepost.analysis.scoring.posthoc_ema import PosthocEMA
    from milepost.core.methods.stored import OwnClasses

    averages = PosthocEMA(folder, step)
    stem = f"{folder.name}-step-{averages.step}-ema"
    points = []
    if len(lengths) > 1:
        points = sweep(averages, lengths, Settings(None, steps, n, seed), features, OwnClasses(method, net))
    if points and not json:
        rows = [(point.sigma_rel, *point.scores.values(), f"{point.profile_error:.2%}") for point in points]
        print_table(["sigma_rel", *points[0].scores, "profile error"], rows)
    chosen = best_of(points).sigma_rel if points else lengths[0]
    out = out or Path(f"{stem}-{chosen:g}.h5")
    averages.write(chosen, out)
    if points:
        plot = plot or Path(f"{stem}.png")
        save_figure(plot_sweep(averages, points), plot)
    if json:
        written = {"run": folder.name, "step": averages.step, "sigma_rel": chosen, "checkpoint": out, "plot": plot}
        return print_json({**written, "sweep": [point._asdict() for point in points]})
    say(f"Wrote {out}: sigma_rel={chosen:g} at step {averages.step}, from {averages.snapshot_count} snapshots")
    if points:
        say(f"Wrote {plot}")


def _checkpoints(context: typer.Context, root: str | None, references: Sequence[str], *, every: bool) -> list[Path]:
    from milepost.analysis.reading.lookup import checkpoint_named, expand, run_named
    from milepost.analysis.reading.runs import runs_at

    runs = runs_at(root)
    paths = []
    for text in expand(references, runs, runs.location):
        # It explains a run that has no checkpoint, or none here.
        paths.append(context.with_resource(holding(partial(checkpoint_named, root, text))))
        if every:
            if "@" in Path(text).name or is_checkpoint_path(Path(text).expanduser()):
                raise UsageError(f"--all takes runs, but {text} names one checkpoint")
            paths[-1:] = [checkpoint.path for checkpoint in run_named(root, text).checkpoints]
    return list(dict.fromkeys(paths))


def _record(one: "Evaluation") -> dict[str, object]:
    run = one.folder.name if one.folder else None
    return {"run": run, "step": one.step, "checkpoint": one.path, "weights": one.weights, "scores": one.scores}


def _say_scores(one: "Evaluation") -> None:
    scores = "  ".join(f"{name} {brief(value)}" for name, value in one.scores.items())
    say(f"{one.folder.name}@{one.step}  {scores}" if one.folder else f"{one.path}  {scores}  (attached to no run)")


def _lengths(words: Sequence[str]) -> list[float]:
    from milepost.analysis.scoring.ema_profiles import gamma_of

    try:
        lengths = sorted({float(part) for word in words for part in word.split(",")})
    except ValueError:
        raise UsageError(f"--sigma-rel takes numbers such as 0.075, not {' '.join(words)!r}") from None
    for length in lengths:
        gamma_of(length)
    return lengths
