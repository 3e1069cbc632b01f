"""Logging to one run and reading it, as its names, attempts and media grow.

Every figure is the CPU time of all threads, so sealing counts and waiting for the disk does not. A read opens the
run afresh, from the page cache, and a command runs in this process. Each is the median of a few turns.
"""

import gc
import io
import logging
import os
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset
from torch.utils.tensorboard import SummaryWriter

import milepost
import milepost.wandb
from benchmarks import first_release
from benchmarks.growth import linear
from benchmarks.growth.resumed_run import NAMES, PreemptedError, frame_seconds, relaunch
from benchmarks.measure import Row, listed, rounded, side_by_side
from milepost.cli import main
from milepost.core.store.additions import AdditionWriter, NewRow, attach_additions
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Position

CLASSES = [f"accuracy/class_{number}" for number in range(1000)]
CLASSES_A_STEP = 225
Logged = Sequence[dict[str, float]]
Work = Callable[[Path], object]  # It is given a root.


def _cpu(work: Work, root: Path) -> float:
    start = time.process_time()
    work(root)
    return time.process_time() - start


def _cpu_in_new_root(work: Work) -> float:
    with tempfile.TemporaryDirectory() as root:
        return _cpu(work, Path(root))


def _command(*words: str) -> Work:
    def work(root: Path) -> None:
        with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            try:
                main([word.format(root=root, out=out) for word in words])
            except SystemExit as stop:
                if stop.code:
                    raise RuntimeError(f"`milepost {' '.join(words)}` failed") from None

    return work


def _reading(read: Callable[[Any], object]) -> Work:
    return lambda root: read(milepost.open(root)["run"])


def _each_linear(what: str, works: Mapping[str, Work], roots: Mapping[str, Path], turns: int = 3) -> Iterator[Row]:
    for name, work in works.items():
        gc.freeze()
        costs = side_by_side({size: partial(_cpu, work, root) for size, root in roots.items()}, turns)
        yield linear(f"{name} {what}", costs)


_COMMANDS = {
    "`milepost show`": _command("show", "run", "--root", "{root}"),
    "`milepost curves --tails --x time`": _command("curves", "run", "--tails", "--x", "time", "--root", "{root}"),
    "`milepost diff`": _command("diff", "run", "run", "--root", "{root}"),
    "`milepost export`": _command("export", "run", "{out}/run.h5", "--root", "{root}"),
}


# Names that vary by step.


def _log(logged: Sequence[Mapping[str, Any]], root: Path) -> None:
    with milepost.start("run", root=root) as run:
        for step in run.steps(len(logged)):
            run.log(logged[step - 1])


def _log_nested(logged: Logged, root: Path) -> None:
    _log([{"validation": values} for values in logged], root)


def _log_as_wandb(logged: Logged, root: Path) -> None:
    os.environ["MILEPOST_ROOT"] = str(root)
    with milepost.wandb.init(name="run") as run:
        for values in logged:
            run.log(values)


def _log_in_method(logged: Logged, root: Path) -> None:
    class Logging(milepost.Method):
        def __init__(self) -> None:
            super().__init__({"net_optimizer": {"type": "sgd", "lr": 0.1}})
            self.net = torch.nn.Linear(1, 1)

        def training_step(self, data_batch: Any, iteration: int) -> Any:
            self.log_dict(logged[iteration - 1])
            return self.net(data_batch[0]).mean()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.net.parameters(), lr=0.1)

    settings = {"max_iter": len(logged), "save_ckpt_iter": None, "validation_iter": None, "device": "cpu"}
    trainer = milepost.Trainer({"name": "run", "trainer": settings, "dataloader_train": {"batch_size": 1}}, root=root)
    trainer.run(Logging(), milepost.Batches(TensorDataset(torch.zeros(8, 1)), 1))


def _log_twice(logged: Logged, root: Path) -> None:
    """The second launch executes every step again, and compares its points with those of the first."""
    for fails in (True, False):
        state = {"model": torch.nn.Identity()}
        with suppress(PreemptedError), milepost.start("run", state=state, root=root) as run:
            for step in run.steps(len(logged)):
                run.log(logged[step - 1])
                if step == 1:
                    run.save()
                if fails and step == len(logged):
                    raise PreemptedError
    assert milepost.open(root)["run"].attempts[-1].verdict


def _classes(steps: int) -> dict[str, Logged]:
    draw = random.Random(0)
    varying = [{name: draw.random() for name in draw.sample(CLASSES, CLASSES_A_STEP)} for _ in range(steps)]
    return {"fixed": [dict(zip(CLASSES, values.values(), strict=False)) for values in varying], "varying": varying}


def _varying_row(way: str, log: Callable[[Logged, Path], None], steps: int) -> Row:
    kinds = _classes(steps)
    _cpu_in_new_root(partial(log, kinds["fixed"][:2]))
    gc.freeze()  # Or each collection would walk what is to be logged, and all of torch.
    costs = side_by_side({kind: partial(_cpu_in_new_root, partial(log, one)) for kind, one in kinds.items()}, 3)
    ratio = costs["varying"] / costs["fixed"]
    work = f"log {CLASSES_A_STEP} of {len(CLASSES):,} names, other ones in each of {steps:,} steps, {way}"
    return Row(
        work, f"{ratio:.2f}× as many points under fixed names", "within 3×", ratio <= 3, listed(costs, "ms", 1e3)
    )


def _varying(folder: Path) -> Iterator[Row]:
    yield _varying_row("with `run.log`", _log, 600)
    yield _varying_row("with `run.log`", _log, 6000)
    yield _varying_row("in nested dicts", _log_nested, 600)
    yield _varying_row("with `milepost.wandb`", _log_as_wandb, 600)
    yield _varying_row("with `self.log`", _log_in_method, 600)
    yield _varying_row("and again on a resume", _log_twice, 600)
    roots = {}
    for steps in (600, 6000):
        roots[f"{steps:,} steps"] = folder / f"varying-{steps}"
        _log(_classes(steps)["varying"], folder / f"varying-{steps}")
    yield from _each_linear("of such a run", {"`frame()`": _reading(lambda run: run.frame())}, roots)


# Many names.


def _log_one_by_one(names: int, root: Path, live: Path) -> None:
    """`live` gets a copy from before any row is sealed."""
    with milepost.start("run", state={"model": torch.nn.Linear(2, 2)}, root=root) as run:
        for step in run.steps(5):
            for number in range(names):
                run.log({f"layer_{number}/norm": 1 / step})
            if step == 1:
                run.wait()
                shutil.copytree(root, live)


def _attach_curves(root: Path) -> None:
    """What a replay does once it has matched: here it adds a curve for each that the run has."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(shutil.copytree(root / "run", Path(scratch, "run"))))
        names = [f"{name}_max" for name in folder.metric_names()]
        end = Position(folder.attempt_numbers()[-1], folder.step())
        additions = AdditionWriter(Path(scratch, "additions"))
        for step in range(1, end.step + 1, 5):
            additions.add(NewRow(step, step, dict.fromkeys(names, 1.0)))
        additions.close()
        assert attach_additions(folder, end, [Path(scratch, "additions")]).curves == names


def _many_names(folder: Path) -> Iterator[Row]:
    _log_one_by_one(1, folder / "warm-up", folder / "live")
    for command in _COMMANDS.values():  # For their imports.
        command(folder / "warm-up")
    finished = {}
    live = {}
    for names in (500, 5000):
        size = f"{names:,} names"
        finished[size] = folder / f"names-{names}"
        live[size] = folder / f"live-{names}"
        _log_one_by_one(names, finished[size], live[size])
    frame = {"`frame()`": _reading(lambda run: run.frame())}
    yield from _each_linear("of 500 and 5,000 names, logged one call each", frame, finished)
    yield from _each_linear("of the same while they are live", frame, live)
    works = {**_COMMANDS, "a replay's added curves": _attach_curves}
    yield from _each_linear("with 500 and 5,000 names", works, finished, turns=1)


# Many attempts.


def _read_records(run: Any) -> None:
    assert run.attempts and run.checkpoints and run.metrics and run.artifacts and run.media("samples")


def _many_attempts(folder: Path) -> Iterator[Row]:
    """The release writes the runs, so that both can read them."""
    few = folder / "attempts-30"
    many = folder / "attempts-300"
    with first_release.worker() as release:
        release.submit(relaunch, many, folder / "scratch", 30).result()
        shutil.copytree(many, few)
        release.submit(relaunch, many, folder / "scratch", 270).result()
        costs = {"Milepost": frame_seconds(many), "0.1.0": release.submit(frame_seconds, many).result()}
    ratio = costs["0.1.0"] / costs["Milepost"]
    work = "`frame()` of 50 curves after 300 resumes, the first call"
    yield Row(work, f"{rounded(ratio)}× faster than 0.1.0", "10× faster", ratio >= 10, listed(costs, "ms", 1e3))
    yield from _reading_attempts({"30 resumes": few, "300 resumes": many})


def _reading_attempts(roots: Mapping[str, Path]) -> Iterator[Row]:
    works = {
        "`frame()` of 50 curves": _reading(lambda run: run.frame()),
        "`curve` over time": _reading(lambda run: run.curve(NAMES[0], "time")),
        "`tails` over time": _reading(lambda run: run.tails(NAMES[0], "time")),
        "`tails` over another curve": _reading(lambda run: run.tails(NAMES[0], "tokens")),
        "`attempts`, `checkpoints`, `metrics`, `artifacts` and `media`": _reading(_read_records),
    }
    yield from _each_linear("after 30 and 300 resumes", works, roots)
    works = {**_COMMANDS, "a replay's added curves": _attach_curves}
    yield from _each_linear("after 30 and 300 resumes", works, roots, turns=1)


# Many files.


def _log_images(count: int, root: Path) -> None:
    _log([{"samples": milepost.Image(np.zeros((4, 4, 3), np.uint8))}] * count, root)


def _add_artifacts(count: int, root: Path) -> None:
    with milepost.start("run", root=root) as run:
        for step in run.steps(count):
            run.add_artifact(f"table_{step}.csv", b"1,2\n")


def _many_files(folder: Path) -> Iterator[Row]:
    kinds = {
        "images": (_log_images, lambda run: [item.read() for item in run.media("samples")]),
        "artifacts": (_add_artifacts, lambda run: dict(run.artifacts)),
    }
    for kind, (log, read) in kinds.items():
        _cpu_in_new_root(partial(log, 1))
        roots = {}
        costs = {}
        for count in (1000, 10_000):
            size = f"{count:,} {kind}"
            roots[size] = folder / f"{kind}-{count}"
            costs[size] = _cpu(partial(log, count), roots[size])
        yield linear(f"log 1,000 and 10,000 {kind}", costs)
        yield from _each_linear(f"1,000 and 10,000 {kind}", {"read": _reading(read)}, roots, turns=1)


# TensorBoard's logs.


def _write_events(folder: Path, tags: int, launches: int) -> Path:
    """Each launch repeats the last two steps of the one before."""
    for launch in range(launches):
        with SummaryWriter(str(folder)) as writer:
            for step in range(8 * launch, 8 * launch + 10):
                for tag in range(tags):
                    writer.add_scalar(f"loss/part_{tag}", launch, step)
    return folder


def _importing(folder: Path) -> Iterator[Row]:
    works = {"`milepost import`": _command("import", "{root}", "--name", "run", "--root", "{out}")}
    works["`milepost import`"](_write_events(folder / "warm-up", 1, 1))
    by_tags = {f"{tags:,} tags": _write_events(folder / f"tags-{tags}", tags, 2) for tags in (100, 1000)}
    yield from _each_linear("of 100 and 1,000 tags", works, by_tags, turns=1)
    by_launches = {f"{count} restarts": _write_events(folder / f"restarts-{count}", 10, count) for count in (30, 300)}
    yield from _each_linear("of 30 and 300 restarts", works, by_launches, turns=1)


def rows() -> Iterator[Row]:
    logging.getLogger("milepost").setLevel(logging.ERROR)
    for part in (_varying, _many_names, _many_attempts, _many_files, _importing):
        with tempfile.TemporaryDirectory() as folder:
            yield from part(Path(folder))
