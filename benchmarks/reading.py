"""Reading one curve of a run with 20 metrics. Everything is opened afresh each time, from the page cache."""

import gc
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import h5py
import numpy as np

import milepost
from benchmarks.measure import Row, listed, rounded, seconds, side_by_side
from benchmarks.scratch import Scratch, scratch
from benchmarks.trackers import METRICS, Milepost, Mlflow, Sacred, Trackio, random_rows, require_points
from milepost.core.store.journal.journal_writer import BLOCK_ROWS
from milepost.observers.outlets.mongo.address import parse_address
from milepost.observers.outlets.mongo.sync import sync_root

SHORT, LONG = 100_000, 1_000_000
COLUMN, COLUMNS = "h5py column", "h5py steps, values and times"
QUICK, SLOW, KILLED = "logged flat out", "one step a second", "one step a second, killed"
_ROWS = random_rows(SHORT)


def _write_run(root: Path, steps: int, killed: Path | None = None) -> int:
    """With `killed`, the run is a slow one, and is copied there when it has the most rows that are not yet columns.

    Returns the step of that copy.
    """
    worst = steps - steps % BLOCK_ROWS - 1
    with milepost.start("run", root=root) as run:
        for step, values in zip(run.steps(steps), cycle(_ROWS)):
            run.log(values)
            # At one step a second, every flush finds one row. Earlier blocks would be the same bytes either way.
            if killed and step > worst - 2 * BLOCK_ROWS:
                run._attempt.view.flush()
                if step == worst:
                    shutil.copytree(root, killed, dirs_exist_ok=True)
    return worst


def _read_columns(path: Path, *names: str) -> int:
    with h5py.File(path) as file:
        return min(len(file[name][:]) for name in names)


def _timer(name: str, count: Callable[[], int], points: int) -> Callable[[], float]:
    require_points(name, count(), points)
    gc.freeze()  # Or each turn's collection would walk all of torch, for far longer than the read takes.
    return partial(seconds, count)


def _from_folders(place: Scratch, points: int, quick: Milepost) -> Iterator[Row]:
    slow, killed = place.tracker(Milepost), place.tracker(Milepost)
    killed_at = _write_run(slow.folder, points, killed.folder)
    path = place.folder / f"{points}.h5"
    with h5py.File(path, "w") as file:
        file.update(steps=np.arange(points), values=np.random.default_rng(0).random(points), times=np.ones(points))
    readers = {
        COLUMN: (partial(_read_columns, path, "values"), points),
        COLUMNS: (partial(_read_columns, path, "steps", "values", "times"), points),
        QUICK: (quick.count, points),
        SLOW: (slow.count, points),
        KILLED: (killed.count, killed_at),
    }
    times = side_by_side({name: _timer(name, *reader) for name, reader in readers.items()}, 25)
    for work, names in (("a finished run", (QUICK, SLOW)), ("a slow run, live or killed at the worst step", (KILLED,))):
        ours = max(times[name] for name in names)
        yield Row(
            f"read one curve of {points:,} points from {work}",
            f"{ours / times[COLUMN]:.1f}× an h5py column; {ours / times[COLUMNS]:.1f}× the same three arrays",
            "within 3× of an h5py column",
            ours <= 3 * times[COLUMN],
            listed({name: times[name] for name in (*names, COLUMN, COLUMNS)}, "ms", 1e3),
        )
    if points == SHORT:  # Filling and reading the peers ten times over would take minutes.
        yield _beside_peers(place, slow)
    for tracker in (slow, killed):
        shutil.rmtree(tracker.folder)


def _beside_peers(place: Scratch, ours: Milepost) -> Row:
    peers = {"Trackio": place.tracker(Trackio), "MLflow": place.tracker(Mlflow)}
    for peer in peers.values():
        peer.fill(_ROWS)
    times = side_by_side({name: _timer(name, one.count, SHORT) for name, one in {"Milepost": ours, **peers}.items()}, 3)
    fastest = min(peers, key=times.__getitem__)
    ratio = times[fastest] / times["Milepost"]
    return Row(
        f"read one curve of {SHORT:,} points, beside trackers",
        f"{rounded(ratio)}× faster than {fastest}, the faster peer",
        "100× faster",
        ratio >= 100,
        listed(times, "ms", 1e3),
    )


def _from_mongo(place: Scratch, runs: dict[int, Milepost]) -> Row:
    sacred = place.tracker(Sacred, mongo=True)
    # Only the metric that is read: Sacred keeps each in a document of its own.
    sacred.record(SHORT, lambda steps, log: [log({METRICS[-1]: _ROWS[n - 1][METRICS[-1]]}, n) for n in steps])
    timers = {"Sacred": _timer("Sacred", sacred.count, SHORT)}
    for points, run in runs.items():
        mirrored = place.tracker(Milepost, mongo=True)
        sync_root(run.folder, parse_address(mirrored.url))
        name = "Milepost" if points == SHORT else f"Milepost with {points:,} points, which Sacred cannot hold"
        timers[name] = _timer(name, mirrored.count, points)
    times = side_by_side(timers, 15)
    ratio = times["Sacred"] / times["Milepost"]
    return Row(
        f"read one curve of {SHORT:,} points from MongoDB, connecting included",
        f"{rounded(ratio)}× faster than Sacred's document",
        "faster",
        ratio > 1,
        listed(times, "ms", 1e3),
    )


def rows() -> Iterator[Row]:
    with scratch() as place:
        runs = {points: place.tracker(Milepost) for points in (SHORT, LONG)}
        for points, run in runs.items():
            _write_run(run.folder, points)
            yield from _from_folders(place, points, run)
        yield _from_mongo(place, runs)
