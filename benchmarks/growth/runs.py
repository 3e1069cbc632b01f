"""Listing, reporting, drawing and tidying 10,000 runs, beside 0.1.0 and beside a tenth of them.

A command is measured whole, from the start of Python, by its processor time and its peak of resident memory. Each
Milepost reads runs that it wrote itself (benchmarks/many_runs.py), and they are in the page cache. Nothing is kept from
one command to the next, so every call is a first one. This needs Linux, and 3 GB in the temporary folder.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks import first_release
from benchmarks.growth import flat, linear
from benchmarks.many_runs import KINDS, environment, multiply, train_originals
from benchmarks.measure import Row, listed, side_by_side
from milepost.core.store.folder import RunFolder
from milepost.core.store.record_files import small_file
from milepost.core.store.records import VERIFIED, Position

USUAL, MANY = 1_000, 10_000
SOME = 100


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def _cost(root: Path, *words: str, package: Path | None = None) -> Cost:
    command = [sys.executable, "-m", "milepost", "--root", str(root), *words]
    process = subprocess.Popen(command, cwd=root.parent, env=environment(package), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def _seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    action(*arguments)
    return time.process_time() - start


def _fetch_records(root: Path) -> None:
    """The least that any lister has to do, without parsing or checking anything."""
    for run in os.scandir(root):
        newest = max(os.listdir(f"{run.path}/attempts"))
        for name in ("run.json", "labels.json", f"attempts/{newest}/attempt.json"):
            with suppress(FileNotFoundError):
                small_file(f"{run.path}/{name}")


def _ls_beside_release(kind: str, ours: Path, theirs: Path, package: Path) -> Row:
    times = side_by_side(
        {
            "Milepost": lambda: _cost(ours, "ls").seconds,
            "0.1.0": lambda: _cost(theirs, "ls", package=package).seconds,
            "Milepost on the runs of 0.1.0": lambda: _cost(theirs, "ls").seconds,
            "its start alone": lambda: _cost(ours.with_name("none"), "ls").seconds,
            "fetching the records alone": lambda: _seconds(_fetch_records, ours),
        },
        rounds=3,
    )
    ratio = times["0.1.0"] / times["Milepost"]
    work = f"`ls` of {MANY:,} runs with {KINDS[kind]}"
    return Row(work, f"{ratio:.1f}× faster than 0.1.0", "5× faster", ratio >= 5, listed(times, "s"))


def _report_beside_release(ours: Path, theirs: Path, package: Path) -> Row:
    costs = {
        "Milepost": _cost(ours, "report"),
        "0.1.0": _cost(theirs, "report", package=package),
        "Milepost on the runs of 0.1.0": _cost(theirs, "report"),
    }
    ratio = costs["0.1.0"].seconds / costs["Milepost"].seconds
    times = listed({name: cost.seconds for name, cost in costs.items()}, "s")
    memory = listed({name: cost.megabytes for name, cost in costs.items()}, "MB")
    work = f"the report of {MANY:,} runs with {KINDS['small']}"
    return Row(work, f"{ratio:.1f}× faster than 0.1.0", "10× faster", ratio >= 10, f"{times}; {memory}")


def _report_memory(kind: str, roots: dict[str, Path]) -> Row:
    costs = {size: _cost(root, "report") for size, root in roots.items()}
    peaks = {size: cost.megabytes for size, cost in costs.items()}
    row = flat(f"the report's memory, of runs with {KINDS[kind]}", peaks, "MB", 1)
    times = listed({size: cost.seconds for size, cost in costs.items()}, "s")
    return row._replace(figures=f"{row.figures}; {times}")


def _commands(roots: dict[str, Path]) -> Iterator[Row]:
    def times(*words: str) -> dict[str, float]:
        return {size: _cost(root, *words).seconds for size, root in roots.items()}

    chosen = ["--where", "seed=0", "--sort", "-lr", "--columns", "status,lr,loss/total_loss:min", "--json"]
    yield linear(
        "`ls --where --sort --columns --json`, with a metric's minimum", times("ls", *chosen), unit="s", scale=1
    )
    yield linear("`show` of one run, which looks for its forks", times("show", "run-00001"), unit="s", scale=1)
    each = [times("tag", "run-00001", "best"), times("mv", "run-00001", "best"), times("rm", "best", "--yes")]
    together = {size: sum(one[size] for one in each) for size in roots}
    yield flat("`tag`, `mv` and `rm` of one run among many", together, "s", 1)


def _many_attempts(originals: Path, scratch: Path) -> Row:
    costs = {}
    for count in (30, 300):
        root = multiply(originals, scratch / f"attempts-{count}", range(1, 2))
        folder = RunFolder(root / "run-00001")
        first = folder.attempts()[0]
        for number in range(2, count + 1):
            folder.attempt_path(number).mkdir()
            folder.write_attempt(replace(first, number=number, base=Position(number - 1, 100), verdict=VERIFIED))
        for copy in range(1, SOME):
            shutil.copytree(folder.path, root / f"copy-{copy}", copy_function=os.link)
        costs[f"{count} attempts"] = _cost(root, "ls").seconds
    return linear(f"`ls` of {SOME} runs that were resumed often", costs, unit="s", scale=1)


def _many_at_once(originals: Path, scratch: Path) -> Iterator[Row]:
    """Each run is named by its path, as a shell does for `runs/*`."""
    costs: dict[str, dict[str, float]] = {"plot": {}, "plot --band": {}, "rm --yes": {}}
    for count in (SOME, USUAL):
        root = multiply(originals, scratch / f"named-{count}", range(count))
        paths = [str(path) for path in root.iterdir()]
        for command, times in costs.items():
            times[f"{count:,} runs"] = _cost(root, *command.split(), *paths).seconds
    for command, times in costs.items():
        yield linear(f"`{command} runs/*`", times, unit="s", scale=1)


def _in_python(roots: dict[str, Path]) -> Iterator[Row]:
    import pandas as pd  # noqa: F401  # Or the first table would pay for it.

    import milepost
    from milepost.analysis.pages.live.catalogue import Catalogue

    def look_up(root: Path) -> None:
        runs = milepost.open(root)
        assert "no such run" not in runs
        assert runs["run-00002"].status == "COMPLETED"

    def read_all(catalogue: Catalogue) -> None:
        catalogue.refresh()
        while catalogue.unread:
            catalogue.refresh()

    def refresh(catalogue: Catalogue) -> float:
        time.sleep(0.2)
        return _seconds(catalogue.refresh, list(catalogue.entries)[:50])

    tables = {size: _seconds(milepost.open(root).table) for size, root in roots.items()}
    yield linear("`milepost.open(root).table()`", tables, unit="s", scale=1)
    looks = {size: statistics.median(_seconds(look_up, root) for _ in range(50)) for size, root in roots.items()}
    yield flat("opening a root and looking a name up", looks)
    catalogues = {size: Catalogue(milepost.open(root)) for size, root in roots.items()}
    reads = {size: _seconds(read_all, one) for size, one in catalogues.items()}
    yield linear("the page's first read of all runs", reads, unit="s", scale=1)
    refreshes = {size: statistics.mean(refresh(one) for _ in range(15)) for size, one in catalogues.items()}
    yield linear("the page's periodic refresh, which looks for new runs", refreshes)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, first_release.checked_out() as package:
        scratch = Path(name)
        for kind in KINDS:
            originals = train_originals(scratch / f"{kind}-originals", kind)
            roots = {f"{n:,} runs": multiply(originals, scratch / f"{kind}-{n}", range(n)) for n in (USUAL, MANY)}
            ours = roots[f"{MANY:,} runs"]
            released = train_originals(scratch / f"{kind}-released-originals", kind, package)
            theirs = multiply(released, scratch / f"{kind}-released", range(MANY))
            yield _ls_beside_release(kind, ours, theirs, package)
            yield _report_memory(kind, roots)
            if kind == "small":
                yield _report_beside_release(ours, theirs, package)
                yield _many_attempts(originals, scratch)
                yield from _many_at_once(originals, scratch)
                shutil.rmtree(ours)
            else:
                yield from _commands(roots)
                yield from _in_python(roots)  # Last, since a child's peak of memory starts from its parent's.
            shutil.rmtree(theirs)
