"""From end to end: a small Transformer is killed ten times at random, and its script is launched until it is done."""

import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.measure import Row, listed
from benchmarks.preemption.sizes import SIZES

KILLS = 10
TRIAL_INTERVAL = 10  # Steps between the saves of an unbroken run, from which the cost of a save is read.

Points = list[tuple[int, float]]


def _milepost_curve(folder: Path) -> Points:
    import milepost

    curve = milepost.open(folder)["a"].curve("loss")
    return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def _tensorboard_curve(folder: Path) -> Points:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars("loss")]


def _wandb_curve(folder: Path) -> Points:
    """Every row that `wandb sync` would find, in the files of all launches."""
    from benchmarks.trackers import wandb_history

    points = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for row in wandb_history(file):
            if "loss" in row:
                points.append((json.loads(row["trainer/global_step"]) + 1, json.loads(row["loss"])))
    return points


CONTENDERS: dict[str, tuple[str, Callable[[Path], Points]]] = {
    "Milepost": ("with_milepost", _milepost_curve),
    "Lightning with W&B": ("with_lightning", _wandb_curve),
    "`torch.save` with TensorBoard": ("with_torch_save", _tensorboard_curve),
}


class Job:
    """One contender's run, over all its launches."""

    def __init__(self, contender: str, size: str, home: Path, save_every: int) -> None:
        self._script, self._read_curve = CONTENDERS[contender]
        self._size = size
        self._home = Path(tempfile.mkdtemp(dir=home))
        self._folder = self._home / "run"
        self._weights = self._home / "weights.pt"
        self.save_every = save_every
        self.seconds = 0.0
        self.announced: list[tuple[int, float]] = []  # Each step that was executed, and when.
        self._folder.mkdir()

    def launch(self, kill_after: float = math.inf, delay: float = 0) -> None:
        """Until it ends, or until `delay` seconds after the step `kill_after`."""
        module = f"{__name__}.{self._script}"
        command = [sys.executable, "-m", module, self._folder, str(self.save_every), self._weights, self._size]
        # One thread computes, as when it drives a GPU. What a killed script leaves in TMPDIR goes with the rest.
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(self._home), "PYTHONDONTWRITEBYTECODE": ""}
        log = self._home / "stderr"
        os.sync()  # No launch is to wait for what the one before has left in the page cache.
        began = time.perf_counter()
        is_killed = False
        with (
            log.open("w") as errors,
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
        ):
            assert process.stdout is not None
            for line in process.stdout:
                if not line.startswith("step "):
                    continue
                step = int(line.split()[1])
                self.announced.append((step, time.perf_counter()))
                if step >= kill_after and not is_killed:
                    time.sleep(delay)
                    _kill_with_children(process.pid)
                    is_killed = True
        self.seconds += time.perf_counter() - began
        if process.returncode != 0 and not is_killed:
            raise RuntimeError(f"{module} has failed:\n{log.read_text()}")

    def costs(self) -> tuple[float, float]:
        """Of an unbroken run, the seconds of a step and of a save. A save also slows the steps that follow it."""
        at = dict(self.announced)
        half = self.save_every // 2
        saves = range(self.save_every, max(at) - self.save_every, self.save_every)
        with_save = [at[step + half] - at[step] for step in saves]
        without = [at[step + 2 * half] - at[step + half] for step in saves]
        save = statistics.median(one - other for one, other in zip(with_save, without, strict=True))
        return statistics.median(without) / half, max(save, 0)

    def bytes_on_disk(self) -> int:
        files = [path for path in self._folder.rglob("*") if path.is_file() and not path.is_symlink()]
        return sum(file.stat().st_size for file in files)

    def has_weights_of(self, other: "Job") -> bool:
        import torch

        ours = torch.load(self._weights)
        return all(torch.equal(ours[name], tensor) for name, tensor in torch.load(other._weights).items())

    def curve(self) -> Points:
        return self._read_curve(self._folder)


def _kill_with_children(pid: int) -> None:
    """As when the machine goes. W&B writes its files from a process of its own."""
    process = psutil.Process(pid)
    for one in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            one.kill()


def _best_interval(unbroken: Job) -> int:
    """Young's formula gives the time between saves that wastes least: √(2 × a save's cost × the time between kills)."""
    step, save = unbroken.costs()
    between_kills = step * len(unbroken.announced) / KILLS
    return max(1, round(math.sqrt(2 * save * between_kills) / step))


def _outcome(job: Job, unbroken: Job) -> str:
    right = dict(unbroken.curve())
    assert len(right) == len(unbroken.announced), "the reader must find every point of an unbroken run"
    found = job.curve()
    steps = {step for step, _ in found}
    faults = {
        "missing": len(right.keys() - steps),
        "doubled": len(found) - len(steps),
        "with another value": len({step for step, value in found if value != right.get(step)}),
    }
    weights = "the same weights" if job.has_weights_of(unbroken) else "other weights"
    if not any(faults.values()):
        return f"{weights} and the same curve"
    return f"{weights}, and of its points " + ", ".join(f"{count} {fault}" for fault, count in faults.items() if count)


def _row(work: str, jobs: dict[str, Job], unbroken: dict[str, Job]) -> Row:
    seconds = {name: job.seconds for name, job in jobs.items()}
    redone = {name: len(job.announced) - len(unbroken[name].announced) for name, job in jobs.items()}
    outcomes = {name: _outcome(job, unbroken[name]) for name, job in jobs.items()}
    ours, *peers = jobs
    times = [f"{seconds[ours] / seconds[peer]:.2f}× the time of {peer}" for peer in peers]
    is_right = outcomes[ours] == "the same weights and the same curve"
    figures = [
        listed(seconds, "s"),
        listed(redone, "steps redone"),
        listed({name: job.bytes_on_disk() for name, job in jobs.items()}, "MB", 1e-6),
        listed({name: job.save_every for name, job in jobs.items()}, "steps between saves"),
        "beside its own unbroken run: " + "; ".join(f"{name} has {text}" for name, text in outcomes.items()),
    ]
    is_ahead = is_right and seconds[ours] == min(seconds.values())
    return Row(work, f"{', '.join(times)}; {outcomes[ours]}", "first, and right", is_ahead, ". ".join(figures))


def _race(size: str, home: Path) -> Row:
    unbroken = {name: Job(name, size, home, TRIAL_INTERVAL) for name in CONTENDERS}
    for job in unbroken.values():
        job.launch()
    steps = len(unbroken["Milepost"].announced)
    step_seconds, _ = unbroken["Milepost"].costs()
    draw = random.Random(0)
    # The delay lets a kill fall anywhere in a step or a save.
    kills = [(step, draw.uniform(0, 2 * step_seconds)) for step in sorted(draw.sample(range(1, steps - 5), KILLS))]

    jobs = {name: Job(name, size, home, _best_interval(job)) for name, job in unbroken.items()}
    for kill_after, delay in [*kills, (math.inf, 0)]:
        for job in jobs.values():  # In turns, so that drift meets all alike.
            job.launch(kill_after, delay)
    return _row(f"{steps} steps of a Transformer with {size} parameters, killed {KILLS} times", jobs, unbroken)


def rows() -> Iterator[Row]:
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            yield _race(size, Path(scratch))
