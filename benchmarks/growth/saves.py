"""What saving, launching, forking and upkeep cost as a run's launches and checkpoints pile up.

Every figure is CPU time, of all threads, and the median of rounds in which the two sizes take turns. The state is one
small layer, so that little hides the costs that grow. A save is a step with its save, averaged over a launch from its
first step on. A launch is all from `start` to `close`, with one step and its save.

All launches and checkpoints are really made, and each round works on a copy of the run.
"""

import dataclasses
import gc
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

import milepost
from benchmarks.growth import flat, linear
from benchmarks.measure import Row, side_by_side
from milepost.analysis.sweeping.pools import Exit, Work
from milepost.analysis.sweeping.sweeper import Launching, Sweeper
from milepost.core.store.folder import RunFolder
from milepost.core.store.sweeps import Sweep, SweepFolder
from milepost.core.store.upkeep.garbage import find_garbage
from milepost.core.store.upkeep.verification import find_damage
from tests.support import toys

SAVES = 20
ROUNDS = 5
CHECKPOINTS = (100, 2_000)
BEST = {"best_metric": "loss", "keep_best": 3}


def _cpu(action: Callable[[], object]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started


def _compare(unit: str, cost: Callable[[int], float], sizes: tuple[int, ...], rounds: int = ROUNDS) -> dict[str, float]:
    return side_by_side({f"{size:,} {unit}": partial(cost, size) for size in sizes}, rounds)


def _state() -> dict[str, Any]:
    """The frozen layer is large enough for `store_once` to keep it apart."""
    torch.manual_seed(0)
    return {"model": torch.nn.Linear(1, 1), "frozen": torch.nn.Linear(32, 32).requires_grad_(False)}


def _train(path: Path, steps: int, state: Mapping[str, Any] | None = None, **options: Any) -> float:
    """Returns the cost of a step with its save."""
    with milepost.start(path.name, state=state or _state(), root=path.parent, save_every=1, **options) as run:
        started = time.process_time()
        for step in run.steps(run.step + steps):
            run.log({"loss": 2 + math.sin(step)})
        run.wait()
        return (time.process_time() - started) / steps


def _on_copy(run: Path, cost: Callable[[Path], float]) -> float:
    """So that every round starts from the same run. A checkpoint never changes, so a link will do for its copy."""

    def copy(source: str, target: str) -> None:
        if source.endswith(".h5"):
            os.link(source, target)
        else:
            shutil.copy(source, target)

    with tempfile.TemporaryDirectory(dir=run.parent.parent) as root:
        return cost(shutil.copytree(run, Path(root, run.name), copy_function=copy))


def _save(run: Path, **options: Any) -> float:
    return _on_copy(run, lambda copy: _train(copy, SAVES, **options))


def _launch(run: Path, **options: Any) -> float:
    return _on_copy(run, lambda copy: _cpu(lambda: _train(copy, 1, **options)))


def _fork(run: Path) -> float:
    return _on_copy(run, lambda copy: _cpu(lambda: _train(copy.with_name("fork"), 1, fork=copy.name)))


def _upkeep(run: Path) -> float:
    return _cpu(lambda: (find_damage(RunFolder(run)), find_garbage(RunFolder(run), keep_last=2)))


def _launch_rows(root: Path) -> Iterator[Row]:
    for launches in range(1, 301):
        _train(root / "growing", 1, keep_last=2)
        if launches in (1, 30, 300):
            shutil.copytree(root / "growing", root / str(launches))

    def after(sizes: tuple[int, int], cost: Callable[..., float], **options: Any) -> dict[str, float]:
        return _compare("launches", lambda size: cost(root / str(size), **options), sizes, rounds=3)

    yield flat("a save with `keep_last`, after 1 and 300 launches", after((1, 300), _save, keep_last=2))
    yield flat("the same with `best_metric`", after((1, 300), _save, keep_last=2, **BEST))
    yield linear("a launch, after 30 and 300 launches", after((30, 300), _launch, keep_last=2))
    yield linear(
        "a fork, after 30 and 300 launches",
        _compare("launches", lambda size: _fork(root / str(size)), (30, 300), rounds=1),
    )
    yield linear("`verify` and `gc`, after 30 and 300 launches", after((30, 300), _upkeep))


def _checkpoint_rows(root: Path) -> Iterator[Row]:
    saved = 0
    for size in sorted({*CHECKPOINTS, 200}):
        _train(root / "growing", size - saved, store_once=True)
        shutil.copytree(root / "growing", root / str(size))
        saved = size

    def saves(options: Callable[[int], dict[str, Any]]) -> dict[str, float]:
        return _compare("checkpoints", lambda size: _save(root / str(size), **options(size)), CHECKPOINTS)

    def pinned(size: int) -> float:
        def cost(copy: Path) -> float:
            folder = RunFolder(copy)
            folder.pins_path.mkdir()
            for checkpoint in folder.all_checkpoints():
                folder.pin_path(checkpoint).touch()
            return _train(copy, SAVES, keep_last=2)

        return _on_copy(root / str(size), cost)

    at = "at 100 and 2,000 checkpoints"
    yield flat(f"a save with `keep_every`, {at}", saves(lambda size: {"keep_last": 2, "keep_every": 1, **BEST}))
    yield flat(f"a save with `keep_last` that large, {at}", saves(lambda size: {"keep_last": size}))
    most_best = {"keep_last": 2, "best_metric": "loss"}
    yield flat(f"a save with `keep_best` that large, {at}", saves(lambda size: {**most_best, "keep_best": size}))
    yield flat(f"a save with all of them pinned, {at}", _compare("checkpoints", pinned, CHECKPOINTS))
    once = saves(lambda size: {"keep_last": size, "store_once": True})
    yield flat(f"a save with `keep_last` and `store_once`, {at}", once)
    launches = _compare("checkpoints", lambda size: _launch(root / str(size), keep_last=size), (200, 2_000))
    yield linear("a launch, at 200 and 2,000 checkpoints", launches)
    upkeep = _compare("checkpoints", lambda size: _upkeep(root / str(size)), (200, 2_000), rounds=1)
    yield linear("`verify` and `gc`, at 200 and 2,000 checkpoints", upkeep)


def _trainer_rows(root: Path) -> Iterator[Row]:
    """Its steps are timed by a callback, from the second on."""

    class Clock(milepost.Callback):
        def __init__(self) -> None:
            self.readings: list[float] = []

        def on_training_step_begin(self, model: Any, iteration: int = 0) -> None:
            self.readings.append(time.process_time())

    def train(run: Path, last: int, keep_last: int) -> float:
        clock = Clock()
        settings = {"max_iter": last, "save_ckpt_iter": 1, "ema_snapshot_iter": 1, "keep_last": keep_last}
        toys.train(run.parent, run.name, callbacks=[milepost.EMACallback(type="power"), clock], **settings)
        return (clock.readings[-1] - clock.readings[1]) / (len(clock.readings) - 2)

    sizes = (100, 1_000)
    for size in sizes:
        train(root / "growing", size, max(sizes))
        shutil.copytree(root / "growing", root / str(size) / "growing")

    def save(size: int) -> float:
        return _on_copy(root / str(size) / "growing", lambda copy: train(copy, size + SAVES, size))

    work = "a `Trainer`'s save with `keep_last` and an EMA snapshot, at 100 and 1,000 of each"
    yield flat(work, _compare("checkpoints", save, sizes))


def _root_rows(root: Path) -> Iterator[Row]:
    """The other runs are folders with a run.json, which is all that a launch could look at."""
    sizes = (1_000, 10_000)
    for size in sizes:
        first = RunFolder(root / str(size) / "first")
        _train(first.path, 1)
        for number in range(size):
            other = first.path.with_name(f"other-{number}")
            other.mkdir()
            os.link(first.path / "run.json", other / "run.json")

    def fork(size: int) -> float:
        path = root / str(size) / f"fork-{time.time_ns()}"
        return _cpu(lambda: _train(path, 1, fork="first", keep_last=2))

    yield flat("a fork's launch and save, beside 1,000 and 10,000 runs", _compare("runs", fork, sizes))


def _tensor_rows(root: Path) -> Iterator[Row]:
    def save_and_resume(size: int) -> float:
        state = {"model": torch.nn.ParameterList(torch.zeros(4) for _ in range(size))}
        return _cpu(lambda: [_train(root / str(size), 1, state, keep_last=1) for _ in range(2)])

    costs = _compare("tensors", save_and_resume, (1_000, 10_000), rounds=1)
    yield linear("two launches with their saves, of 1,000 and 10,000 tensors", costs)


def _chain_rows(root: Path) -> Iterator[Row]:
    _train(root / "0", 1)
    for depth in range(1, 31):
        _train(root / str(depth), 1, fork=str(depth - 1))
    costs = _compare("forks", lambda depth: _fork(root / str(depth)), (3, 30))
    yield linear("a fork, at the end of a chain of 3 and 30", costs)


def _guard_rows(root: Path) -> Iterator[Row]:
    def train(incidents: int) -> float:
        """Every tenth step is not finite, but only when it is first tried."""
        failed = set()
        guard = milepost.Guard("loss")
        with milepost.start(str(incidents), state=_state(), root=root, save_every=5, keep_last=2, guard=guard) as run:
            started = time.process_time()
            for step in run.steps(10 * incidents):
                is_bad = step % 10 == 9 and step not in failed
                failed.add(step)
                run.log({"loss": math.nan if is_bad else 1.0})
            return time.process_time() - started

    yield linear("a guarded run with 10 and 100 incidents", _compare("incidents", train, (10, 100), rounds=1))


@dataclasses.dataclass
class _CopyingPool:
    """Each trial ends at once, as a copy of one run. What is left is the sweep's own work."""

    run: Path
    ended: list[Exit] = dataclasses.field(default_factory=list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None: ...

    def has_room(self, work: Work) -> bool:
        return not self.ended

    def start(self, work: Work) -> None:
        shutil.copytree(self.run, Path(work.order.root, work.order.trial))
        self.ended.append(Exit(work.order.trial, 0, []))

    def adopt(self, trial: str, job: str) -> bool:
        return False

    def wait(self) -> Exit:
        return self.ended.pop()


def _sweep_rows(root: Path) -> Iterator[Row]:
    _train(root / "trial", 1)

    def sweep(count: int) -> float:
        values = [str(number) for number in range(count)]
        head = Sweep("s", time.time(), ["train", "{x}"], {"x": ",".join(values)}, "loss", "min", count=count)
        with tempfile.TemporaryDirectory(dir=root) as place, ExitStack() as held:
            folder = SweepFolder(Path(place), head.name)
            folder.lock.acquire(0)
            held.callback(folder.lock.release)
            sweeper = Sweeper(folder, head, Launching(head.command, _CopyingPool(root / "trial"), lambda _: None), held)
            return _cpu(lambda: sweeper.search({"x": values}, 0, retry=False))

    yield linear("a sweep's own work, for 20 and 200 trials", _compare("trials", sweep, (20, 200), rounds=3))


def rows() -> Iterator[Row]:
    gc.freeze()  # Or whichever size sets off a full collection pays for a walk over all of torch.
    of_saves = (_launch_rows, _checkpoint_rows, _trainer_rows)
    for part in (*of_saves, _root_rows, _tensor_rows, _chain_rows, _guard_rows, _sweep_rows):
        with tempfile.TemporaryDirectory() as name:
            root = Path(name, "runs")
            root.mkdir()
            yield from part(root)
