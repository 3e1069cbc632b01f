"""`milepost sweep`: a training command with many settings, from one shared beginning."""

import dataclasses
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from milepost.cli.options import Json, Root, folder_root
from milepost.cli.output import brief, print_json, print_table, printable, say, shortened, warn
from milepost.core.errors import MilepostError, UsageError
from milepost.core.store.plain_data.redaction import HIDDEN, remember_secrets

if TYPE_CHECKING:
    from milepost.analysis.sweeping.pools import Pool
    from milepost.core.store.sweeps import Sweep, SweepFolder, Trial


def sweep(
    context: typer.Context,
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="The sweep's name. Its trials are the runs NAME-0, NAME-1, …")
    ],
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="The training command, such as: python train.py --lr {lr}"),
    ] = None,
    origin: Annotated[
        str | None, typer.Option("--from", metavar="REF", help="The checkpoint that every trial forks from.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUES",
            help="A setting to vary, as a list (lr=0.01,0.003) or a range (lr=1e-5..1e-2:log). May be repeated.",
        ),
    ] = None,
    minimize: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Rank the trials by this curve's last point, lowest first.")
    ] = None,
    maximize: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Rank them by this curve's last point, highest first.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many trials to run, out of the ranges or the grid.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the choice of values.")] = 0,
    halving: Annotated[
        bool, typer.Option("--halving", help="Pause the poorer half of the trials, again and again.")
    ] = False,
    length: Annotated[
        int | None, typer.Option(min=1, metavar="STEP", help="A trial's last step, if its loop does not tell.")
    ] = None,
    run: Annotated[
        str | None,
        typer.Option("--run", metavar="RUN", help="If the script opens several runs, the one that is the trial."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many trials run at a time. Default: 1, or with --slurm all."),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit each launch as a SLURM job.")] = False,
    sbatch: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION=VALUE", help="An option of those jobs, such as partition=gpu. May be repeated."),
    ] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Launch the failed trials again.")] = False,
    continued: Annotated[
        list[str] | None, typer.Option("--continue", metavar="TRIAL", help="Only run this trial on, to its end.")
    ] = None,
    json: Json = False,
    root: Root = None,
) -> None:
    """Run a training command with many settings, and rank the trials.

    The same command again continues the sweep. With only a name, it prints the ranking.
    """
    from milepost.analysis.sweeping import opening
    from milepost.analysis.sweeping.sweeper import Launching, Sweeper
    from milepost.core.store.sweeps import SweepFolder

    remember_secrets(command)
    folder = SweepFolder(folder_root(context, root), name)
    defines = any((origin, settings, minimize, maximize, trials, seed, halving, length, run, retry))
    if continued and defines:
        raise UsageError("--continue takes the sweep as it is stored. Give only the trial and the command")
    if not (defines or continued or command):
        opening.require_sweep(folder)
        return _report(folder, folder.read(), json=json)
    pool = _pool(folder, jobs, sbatch or [], slurm=slurm)
    with _telling_how_to_go_on(name), ExitStack() as held:
        if continued:
            opening.require_sweep(folder)
            held.enter_context(opening.driving(folder))
            stored = folder.stored()
            words = opening.command_to_continue(stored, continued, command)
            sweeper = Sweeper(folder, stored, Launching(words, pool, _tell), held)
            ended = sweeper.finish(continued)
        else:
            if (minimize is None) == (maximize is None):
                raise UsageError("say what is best, with either --minimize METRIC or --maximize METRIC")
            request = opening.Request(
                command=command or [],
                texts=settings or [],
                metric=maximize if minimize is None else minimize,  # type: ignore[arg-type]
                mode="max" if minimize is None else "min",
                origin=origin,
                trials=trials,
                halving=halving,
                length=length,
                run=run,
            )
            parsed = request.checked_settings()
            held.enter_context(opening.driving(folder))
            settled = opening.settle(folder, request, parsed)
            sweeper = Sweeper(folder, settled, Launching(request.command, pool, _tell), held)
            sweeper.search(parsed, seed, retry=retry)
            ended = []
    _report(folder, sweeper.sweep, json=json)
    _require_success(sweeper.sweep, ended)


@contextmanager
def _telling_how_to_go_on(name: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        warn(f"sweep {name!r} is stopped. The same command continues it")
        raise


def _pool(folder: "SweepFolder", jobs: int | None, options: Sequence[str], *, slurm: bool) -> "Pool":
    if slurm:
        from milepost.analysis.sweeping.slurm import SlurmPool

        return SlurmPool(folder.path / "slurm", jobs, options)
    from milepost.analysis.sweeping.pools import LocalPool

    if options:
        raise UsageError("--sbatch is for the jobs of --slurm")
    return LocalPool(jobs or 1)


def _tell(trial: "Trial") -> None:
    if trial.state == "running":
        lines = [f"{trial.name} runs with {_values(trial)}" + (f", as job {trial.job}" if trial.job else "")]
    else:
        line = (
            f"{trial.name} is {trial.state}"
            if trial.state in ("paused", "stopped")
            else f"{trial.name} has {trial.state}"
        )
        if trial.step is not None:
            line += f" at step {trial.step}"
        if trial.score is not None and trial.state in ("paused", "completed"):
            line += f", with {brief(trial.score.value)}"
        lines = [f"{line}: {trial.reason}" if trial.reason else line, *(f"  | {one}" for one in trial.output)]
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def _values(trial: "Trial") -> str:
    return " ".join(f"{key}={shlex.quote(value)}" for key, value in trial.values.items())


def _report(folder: "SweepFolder", sweep: "Sweep", *, json: bool) -> None:
    from milepost.analysis.sweeping.settings import command_of, continuing

    ranked = sweep.ranked()
    best = sweep.best()
    command = None if best is None else continuing(folder.root, sweep.name, best.name, command_of(best, sweep.command))
    if json:
        described = {**dataclasses.asdict(sweep), "trials": [dataclasses.asdict(trial) for trial in ranked]}
        return print_json({**described, "best": best and best.name, "continue": command})
    rows = []
    for trial in ranked:
        values = [shortened(brief(trial.values[key])) for key in sweep.settings]
        rows.append([trial.name, *values, trial.score and trial.score.value, trial.step, trial.state])
    print_table(["trial", *sweep.settings, sweep.metric, "step", "state"], rows, whole=["trial"])
    notes = [f"{trial.name}: {trial.reason}" for trial in ranked if trial.reason]
    notes += [
        f"Every trial with another {key} has the very same score. Does the script use it, before it opens its run?"
        for key in sweep.idle_settings()
    ]
    if notes:
        say()
    for note in notes:
        say(note)
    if best is None or command is None:
        return
    say()
    if best.state == "completed":
        say(f"The best is {best.name}, with {_values(best)}. To continue it, raise its length in:")
    else:
        say(f"The best so far is {best.name}, with {_values(best)}. To continue it:")
    for line in f"  {command}".split("\n"):
        say(line)
    if HIDDEN in command:
        say(f"Put the secret back in place of {HIDDEN}.")


def _require_success(sweep: "Sweep", continued: Sequence["Trial"]) -> None:
    for trial in continued:
        if trial.state != "completed":
            raise MilepostError(f"{trial.name!r} has not got to its end: {trial.reason}")
    if sweep.best() is None:
        raise MilepostError(f"no trial has a finite {sweep.metric!r}")
