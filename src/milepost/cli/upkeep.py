"""The commands that look after run folders: `verify`, `pin` and `gc`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from milepost.cli.options import Json, Reference, Root, folder_root
from milepost.cli.output import print_json, print_table, say, warn
from milepost.core.errors import MilepostError, NotFoundError, UsageError
from milepost.core.store.checkpoints.checkpoint_file import is_checkpoint_path
from milepost.core.store.files import write_file
from milepost.core.store.folder import MANIFEST_NAME, RunFolder
from milepost.core.store.references import find_checkpoint, find_position, home_of, parse_reference
from milepost.core.store.root import find_run, headless_run_names, own_run_names
from milepost.core.store.upkeep.garbage import Garbage
from milepost.core.store.upkeep.verification import find_checkpoint_damage, find_damage

Runs = Annotated[list[str] | None, typer.Argument(metavar="RUN", help="Names or globs. Default: every run.")]


def verify(
    context: typer.Context,
    runs: Runs = None,
    repair: Annotated[
        bool,
        typer.Option(
            "--repair", help="First restore what is damaged from the run's mirrors, or from URLs given beside the runs."
        ),
    ] = False,
    root: Root = None,
    json: Json = False,
) -> None:
    """Check every byte of runs, or of single checkpoints. Names each damaged file, and then exits with 1."""
    urls = [word for word in runs or () if "://" in word]
    runs = [word for word in runs or () if word not in urls]
    if urls and not repair:
        raise UsageError("`milepost verify` checks run folders. To restore them from a mirror, add --repair")
    folder, only = _place(folder_root(context, root, must_exist=not runs))
    headless = headless_run_names(folder)
    names = _chosen(runs, only or sorted([*own_run_names(folder), *headless]), folder)
    if not names:
        raise NotFoundError(f"there are no runs to verify in {folder}. Name their folder with --root")
    restore = _restorer(urls) if repair else lambda run: []
    report: list[dict[str, Any]] = []
    for name in names:
        if name not in headless and runs and (is_checkpoint_path(name) or parse_reference(name).run != name):
            path = find_checkpoint(folder, name)
            home = home_of(path)
            restored = restore(home[0]) if home else []
            damage = find_checkpoint_damage(path)
        else:
            run = RunFolder(folder / name) if name in headless else find_run(folder, name)
            restored = restore(run)
            damage = _run_damage(run)
        report.append({"name": name, "damage": damage, **({"restored": restored} if repair else {})})
    if json:
        print_json(report)
    else:
        for entry in report:
            say(f"{entry['name']}: {'DAMAGED' if entry['damage'] else 'intact'}")
            for restored_file in entry.get("restored", ()):
                say(f"  restored {restored_file['file']} from {restored_file['mirror']}")
            for message in entry["damage"]:
                say(f"  {message}")
    raise typer.Exit(int(any(entry["damage"] for entry in report)))


def _restorer(urls: list[str]) -> Callable[[RunFolder], list[dict[str, str]]]:
    from milepost.analysis.repairing import Repairer

    return Repairer(urls).restore


def _place(root: Path) -> tuple[Path, list[str]]:
    """The folder in which names are looked up; and if `root` is one run's own folder, that run's name."""
    run = RunFolder(root)
    return (run.path.parent, [run.name]) if run.exists() else (root, [])


def _chosen(texts: list[str] | None, names: list[str], folder: Path) -> list[str]:
    """What was typed, with its globs matched against `names`; or else all of those."""
    from milepost.analysis.reading.lookup import expand

    return expand(texts, names, folder) if texts else names


def _run_damage(run: RunFolder) -> list[str]:
    if not run.exists():
        return [f"{run.path / MANIFEST_NAME} is missing"]
    try:
        return find_damage(run)
    except (MilepostError, OSError) as error:  # It must not keep the other runs from being checked.
        return [str(error)]


def pin(
    context: typer.Context,
    reference: Reference,
    remove: Annotated[bool, typer.Option("--remove", help="Take the pin away.")] = False,
    root: Root = None,
) -> None:
    """Keep a checkpoint from retention and from gc, also while its run is live. 'a-*@best' pins one of each run."""
    folder, only = _place(folder_root(context, root))
    # All are found first, so that a run without such a checkpoint leaves nothing half done.
    paths = [find_checkpoint(folder, text) for text in _chosen([reference], only or own_run_names(folder), folder)]
    for path in paths:
        _pin(folder, path, remove=remove)


def _pin(folder: Path, path: Path, *, remove: bool) -> None:
    run, position = find_position(folder, str(path))
    checkpoint = next((one for one in run.all_checkpoints() if one.position == position), None)
    if checkpoint is not None:
        new = run.pin_path(checkpoint)
        old = run.unpinned_path(checkpoint)
        if remove:
            new, old = old, new
        new.parent.mkdir(exist_ok=True)
        write_file(new, b"")
        old.unlink(missing_ok=True)
    if not path.exists():
        raise NotFoundError(f"{path} was pruned just now")
    say(f"{'Unpinned' if remove else 'Pinned'} {run.name}@{position.step}")


def gc(
    context: typer.Context,
    runs: Runs = None,
    keep_last: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="In place of each run's own keep_last.")
    ] = None,
    abandoned: Annotated[bool, typer.Option("--abandoned", help="Also the checkpoints of abandoned tails.")] = False,
    apply: Annotated[bool, typer.Option("--apply", "--yes", "-y", help="Remove them. Default: only show.")] = False,
    root: Root = None,
    json: Json = False,
    bucket: Annotated[
        str | None,
        typer.Option(metavar="URL", help="'' for none. Default: MILEPOST_BUCKET_URL, and where each run was mirrored."),
    ] = None,
) -> None:
    """Show, or remove, the checkpoints that no rule retains, here and in the bucket. Live runs and pins stay."""
    from milepost.analysis.collecting import Collector

    folder, only = _place(folder_root(context, root, must_exist=not runs))
    collector = Collector(keep_last, abandoned=abandoned, apply=apply, bucket=bucket)
    rows: list[dict[str, Any]] = []
    bucket_rows: list[dict[str, Any]] = []
    failed = False
    for run in [find_run(folder, name) for name in _chosen(runs, only or own_run_names(folder), folder)]:
        collected = collector.collect(run)
        rows += [_row(run, one) for one in collected.here]
        bucket_rows += [{**_row(run, one), "bucket": url} for url, found in collected.buckets.items() for one in found]
        for error in collected.errors:
            warn(f"error: {error}")
            failed = True
    if json:
        print_json({"removed": apply, "files": rows, "bucket_files": bucket_rows})
    elif rows or bucket_rows:
        _show_garbage(rows, "", apply)
        for url in dict.fromkeys(row["bucket"] for row in bucket_rows):
            _show_garbage([row for row in bucket_rows if row["bucket"] == url], f" from {url}", apply)
    else:
        say("Nothing to remove. --keep-last N and --abandoned look for more.")
    raise typer.Exit(int(failed))


def _row(run: RunFolder, garbage: Garbage) -> dict[str, Any]:
    return {"run": run.name, "file": garbage.path.name, "bytes": garbage.size, "reason": garbage.reason}


def _show_garbage(rows: list[dict[str, Any]], place: str, apply: bool) -> None:
    if not rows:
        return
    print_table(("run", "file", "reason"), [(row["run"], row["file"], row["reason"]) for row in rows])
    amount = f"{len(rows)} files, {sum(row['bytes'] for row in rows) / 2**20:,.1f} MiB{place}"
    say(f"Removed {amount}." if apply else f"Would remove {amount}. Add --apply to do so.")
