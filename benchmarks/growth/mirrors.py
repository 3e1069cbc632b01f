"""What mirroring and forwarding cost as a run grows, and what it costs to sync and to read many runs.

A cost is processor time, the server's included: a real mongod and a real SeaweedFS on this machine. A run begins as a
real one, and is then grown with the store's own classes (tests/support/growing.py). Before each update it logs 100
steps of 20 floats, prints a line, and adds one of whatever is piling up. The two sizes take turns. MongoDB's figure is
the mean of 30 updates, so that it includes those that redraw Omniboard's curves. The bucket's is the median of 7.

The first update, which sends the pile, is not measured. In it the bucket gets the index entries of checkpoints,
artifacts and media, but not their bytes, which would take minutes and which no later update reads.
"""

import gc
import os
import re
import shutil
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

import milepost
from benchmarks.growth import flat, linear
from benchmarks.measure import Row
from milepost.core.store.folder import MANIFEST_NAME, RunFolder
from milepost.core.store.record_files import write_record
from milepost.core.store.records import JournalId
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.sync import send_root
from milepost.observers.outlets.bucket.upload import RunUpload
from milepost.observers.outlets.forwarding.feed import Feed
from milepost.observers.outlets.mongo.address import parse_address
from milepost.observers.outlets.mongo.connection import connect
from milepost.observers.outlets.mongo.sync import RunSync, sync_root
from milepost.observers.outlets.sacred.news import News
from tests.support.growing import GrowingRun
from tests.support.mongod import Mongod
from tests.support.seaweed import Seaweed

MONGO, BUCKET = "MongoDB", "the bucket"
FEED, SACRED = "the feed of TensorBoard and W&B", "the feed of Sacred's observers"
UPDATES = {MONGO: 30, BUCKET: 7, FEED: 15, SACRED: 15}
METRICS = tuple(f"loss/part_{number}" for number in range(20))
LINE = "step 1000, loss 0.123456, 50.0 steps a second, and some more words to fill the line\n"


class Pile(NamedTuple):
    """One way in which a run grows."""

    what: str
    sizes: tuple[int, int]
    pile_up: Callable[[GrowingRun, int], object]
    train: Callable[[GrowingRun, int], object] = lambda run, size: run.log(100, METRICS)
    outlets: tuple[str, ...] = (MONGO, BUCKET)
    is_flat: bool = True  # Else an update has ten times as much to send.
    saves: bool = False
    reads: bool = False


def _launch_often(run: GrowingRun, launches: int) -> None:
    for _ in range(launches - 2):
        run.log(3000 // launches, METRICS)
        run.print(LINE)
        run.relaunch()
    run.save()


def _with_medium(run: GrowingRun, size: int) -> None:
    run.add_media(1)
    run.log(100, METRICS)


def _with_file(run: GrowingRun, size: int) -> None:
    run.add_files(1)
    run.log(100, METRICS)


def _log_many(run: GrowingRun, names: int) -> None:
    run.log(5, tuple(f"layer_{number}" for number in range(names)))


def _log_varying(run: GrowingRun, steps: int) -> None:
    run.log(steps, lambda step: ("loss", f"sample_{step}"))


_ALL = (MONGO, BUCKET, FEED, SACRED)
PILES = (
    Pile("launches", (30, 300), _launch_often, outlets=_ALL, saves=True, reads=True),
    Pile("checkpoints", (200, 2000), GrowingRun.save, saves=True),
    Pile("media", (1000, 10_000), GrowingRun.add_media, _with_medium, _ALL),
    Pile("artifacts", (1000, 10_000), GrowingRun.add_files, _with_file),
    Pile("steps", (20_000, 200_000), lambda run, size: run.log(size, METRICS), reads=True),
    Pile("lines of output", (10_000, 100_000), lambda run, size: run.print(LINE * size)),
    Pile("names that vary by step", (500, 5000), _log_varying, lambda run, size: _log_varying(run, 20), _ALL),
    Pile("names", (500, 5000), _log_many, _log_many, is_flat=False, reads=True),
)


class _Skimping(Bucket):
    """While it `skimps`, it leaves out the bytes of what piles up."""

    skimps = True

    def write_many(self, objects: Iterable[tuple[str, bytes]]) -> None:
        piled = re.compile(r"/data/checkpoints/step|/artifacts/|/texts/")
        super().write_many(one for one in objects if not (self.skimps and piled.search(one[0])))


class _Bench:
    def __init__(self, stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (self.folder / "weed").mkdir()
        self._mongod = stack.enter_context(Mongod(self.folder / "mongod"))
        self._weed = stack.enter_context(Seaweed(self.folder / "weed"))
        os.environ.update(self._weed.environment())
        self._database = connect(parse_address(self._mongod.url("live")))
        stack.enter_context(self._database.client)
        self._template = self.real_run("template", {"model": torch.nn.Linear(2, 2)})
        _read_frame(str(self._template.parent), "template")  # It imports pandas.
        gc.freeze()  # Or a chance collection of all that is imported would outweigh an update.

    def real_run(self, name: str, state: dict[str, Any], **options: Any) -> Path:
        with milepost.start(name, root=self.folder / "runs", state=state, mongo="", bucket="", **options) as run:
            for step in run.steps(2):
                run.log(dict.fromkeys(METRICS, step))
        return self.folder / "runs" / name

    def copy(self, path: Path) -> Path:
        """Another run like the template."""
        shutil.copytree(self._template, path)
        manifest = replace(RunFolder(path).manifest(), uid=uuid.uuid4().hex)
        write_record(path / MANIFEST_NAME, manifest.to_record())
        return path

    def url(self, outlet: str, name: str = "live") -> str:
        return self._mongod.url(name) if outlet == MONGO else f"s3://runs/{name}"

    def cost(self, outlet: str, action: Callable[[], object]) -> float:
        servers = {MONGO: self._mongod, BUCKET: self._weed}
        clocks = [time.CLOCK_PROCESS_CPUTIME_ID]
        if outlet in servers:
            clocks.append(~servers[outlet].process.pid << 3 | 2)  # What Linux's clock_getcpuclockid gives.
        before = sum(map(time.clock_gettime, clocks))
        action()
        return sum(map(time.clock_gettime, clocks)) - before

    def follow(self, outlet: str, run: GrowingRun) -> Callable[[], object]:
        """Makes the first update, and returns what makes each further one."""
        path = run.folder.path
        if outlet == BUCKET:
            bucket = _Skimping(self.url(BUCKET))
            upload = RunUpload(path, bucket)
            upload.update()
            bucket.skimps = False
            return upload.update
        update: Callable[[], object]
        if outlet == MONGO:
            update = RunSync(path, self._database).sync
        elif outlet == FEED:
            update = partial(_forward, Feed(RunFolder(path), run.record.number, run.step, None))
        else:
            update = partial(
                _tell, News(run.record.number), SimpleNamespace(folder=run.folder, number=run.record.number)
            )
        update()
        return update


def _forward(feed: Feed) -> None:
    list(feed.news(ended=False))


def _tell(news: News, view: Any) -> None:
    news.artifacts(view)
    news.points(view)


def _row(work: str, costs: dict[int, float], *, is_flat: bool) -> Row:
    named = {f"{size:,}": cost for size, cost in costs.items()}
    work = work.format(sizes=" and ".join(named))
    return flat(work, named) if is_flat else linear(work, named)


def _updates(
    bench: _Bench,
    outlet: str,
    followed: dict[int, tuple[GrowingRun, Callable[[], object]]],
    train: Callable[[GrowingRun, int], object],
    count: int,
) -> dict[int, float]:
    costs: dict[int, list[float]] = {size: [] for size in followed}
    for _ in range(count):
        for size, (run, update) in followed.items():
            train(run, size)
            run.print(LINE)
            costs[size].append(bench.cost(outlet, update))
    average = statistics.mean if outlet == MONGO else statistics.median
    return {size: average(own) for size, own in costs.items()}


def _train_and_save(run: GrowingRun, size: int) -> None:
    run.log(100, METRICS)
    run.save()


def _read_frame(url: str, name: str) -> None:
    milepost.open(url)[name].frame()


def _rows_of(bench: _Bench, pile: Pile) -> Iterator[Row]:
    runs = {size: GrowingRun(bench.copy(bench.folder / "runs" / uuid.uuid4().hex)) for size in pile.sizes}
    for size, run in runs.items():
        pile.pile_up(run, size)
    for outlet in pile.outlets:
        followed = {size: (run, bench.follow(outlet, run)) for size, run in runs.items()}
        count = UPDATES[outlet] if pile.is_flat else 7
        costs = _updates(bench, outlet, followed, pile.train, count)
        yield _row(f"an update of {outlet}, with {{sizes}} {pile.what}", costs, is_flat=pile.is_flat)
        if pile.saves and outlet in (MONGO, BUCKET):
            costs = _updates(bench, outlet, followed, _train_and_save, count)
            yield _row("the same after a save", costs, is_flat=True)
            costs = {size: bench.cost(outlet, partial(bench.follow, outlet, run)) for size, run in runs.items()}
            yield _row("the first update of a relaunch", costs, is_flat=False)
        if pile.reads and outlet in (MONGO, BUCKET):
            reads = {size: partial(_read_frame, bench.url(outlet), run.folder.name) for size, run in runs.items()}
            costs = {size: bench.cost(outlet, read) for size, read in reads.items()}
            yield _row("`frame()` from there", costs, is_flat=False)
    for run in runs.values():
        assert not run.folder.reader(JournalId(run.record.number)).damage
        run.end()
        shutil.rmtree(run.folder.path)


def _stored_once(bench: _Bench) -> Iterator[Row]:
    followed = {}
    for size in (20, 200):
        frozen = torch.nn.ParameterList(torch.randn(2**14) for _ in range(size)).requires_grad_(False)
        run = GrowingRun(bench.real_run(f"frozen-{size}", {"model": frozen}, store_once=True, save_every=1))
        assert len(run.folder.tensor_files.names()) == size
        followed[size] = run, bench.follow(BUCKET, run)
    costs = _updates(bench, BUCKET, followed, _train_and_save, UPDATES[BUCKET])
    yield _row("an update of the bucket after a save, with {sizes} tensors stored once", costs, is_flat=False)
    for run, _ in followed.values():
        run.end()


def _sync(outlet: str, url: str, root: Path) -> None:
    results = sync_root(root, parse_address(url)) if outlet == MONGO else send_root(root, Bucket(url))
    assert not any(result.error for result in results)


def _list(url: str) -> None:
    milepost.open(url).table()


def _many_runs(bench: _Bench, outlet: str, sizes: tuple[int, int]) -> Iterator[Row]:
    costs: dict[str, dict[int, float]] = {"first": {}, "again": {}, "list": {}}
    for size in sizes:
        root = bench.folder / f"root-{size}"
        for number in range(size):
            folder = RunFolder(bench.copy(root / f"run-{number}"))
            # Its code is all of Milepost, whose hundreds of files would make this take minutes.
            folder.write_attempt(replace(folder.attempts()[0], code={}))
        url = bench.url(outlet, root.name)
        costs["first"][size] = bench.cost(outlet, partial(_sync, outlet, url, root))
        costs["again"][size] = bench.cost(outlet, partial(_sync, outlet, url, root))
        costs["list"][size] = bench.cost(outlet, partial(_list, url))
        shutil.rmtree(root)
    yield _row(f"`milepost sync` of {{sizes}} runs to {outlet}", costs["first"], is_flat=False)
    yield _row("the same when nothing is new", costs["again"], is_flat=False)
    yield _row("listing them from there", costs["list"], is_flat=False)


def rows() -> Iterator[Row]:
    with ExitStack() as stack:
        bench = _Bench(stack)
        for pile in PILES:
            yield from _rows_of(bench, pile)
        yield from _stored_once(bench)
        yield from _many_runs(bench, MONGO, (100, 1000))
        yield from _many_runs(bench, BUCKET, (20, 200))  # A run takes twenty requests.
