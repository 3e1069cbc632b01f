"""Every generative method with its shipped config, on the digits and on Fashion-MNIST, by score, calls and time.

`python -m benchmarks.methods [--keep FOLDER] [cfg] [fashion]` prints the table of docs/how-to/experiments/methods.md.
"""

import argparse
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch

import milepost
from benchmarks.scripts import PROJECT, python
from milepost.analysis.scoring.sampling import generator_with

DATA = {"cfg": "the digits", "fashion": "Fashion-MNIST"}


class Entry(NamedTuple):
    title: str
    script: str
    teacher: str | None = None  # The run that the script would otherwise train on demand.
    words: tuple[str, ...] = ()


ENTRIES = {
    "edm": Entry("EDM", "edm"),
    "smooth": Entry("EDM, smooth", "edm", words=("model.net.noise_level_scale=0.125",)),
    "flow": Entry("flow matching", "flow"),
    "dmd2": Entry("DMD2", "dmd2", "edm"),
    "fdistill": Entry("f-distill", "fdistill", "edm"),
    "consistency": Entry("consistency tuning", "consistency", "edm"),
    "meanflow": Entry("MeanFlow", "meanflow", "smooth"),
    "scm": Entry("sCM", "scm", "smooth"),
}


class Result(NamedTuple):
    calls: int
    fd: float
    accuracy: float
    seconds: float


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _calls(checkpoint: Path) -> int:
    """How often the sampler calls the network for one image."""
    method = generator_with(checkpoint, "ema")
    calls = []
    method.net.register_forward_hook(lambda *_: calls.append(None))
    noise = torch.zeros(1, *method.image_shape, device=method.device)
    method.sample(method.net, noise, torch.zeros(1, dtype=torch.long, device=method.device))
    return len(calls)


def train(root: Path, name: str, config: str) -> Result:
    """The time is the processor's for the whole launch. Scoring costs more for more calls, so it is done afterwards."""
    entry = ENTRIES[name]
    words = [config, f"name={name}", "trainer.validation_iter=None", *entry.words]
    if entry.teacher:
        words.append(f"model.teacher={entry.teacher}")
    before = _children_seconds()
    python(root, PROJECT / "experiments" / f"{entry.script}.py", "with", *words)
    seconds = _children_seconds() - before
    python(root, "-m", "milepost", "eval", name)
    run = milepost.open(root)[name]
    fd, accuracy = (float(run.curve(metric).values[-1]) for metric in ("eval/fd", "eval/class_accuracy"))
    return Result(_calls(run.checkpoints[-1].path), fd, accuracy, seconds)


def measure(root: Path, config: str) -> dict[str, Result]:
    """One launch on each core. The teachers come first, and a student waits for its own."""
    root.mkdir(parents=True)
    with ProcessPoolExecutor(min(os.cpu_count() or 1, len(ENTRIES)), get_context("spawn")) as pool:
        launches = {}
        for name, entry in ENTRIES.items():
            if entry.teacher:
                launches[entry.teacher].result()
            launches[name] = pool.submit(train, root, name, config)
        return {name: launch.result() for name, launch in launches.items()}


def table(results: dict[str, dict[str, Result]]) -> str:
    heads = ["method", "teacher", "calls"]
    for config in results:
        heads += [f"FD on {DATA[config]}", "class accuracy", "time"]
    lines = [heads, ["---", "---", *["--:"] * (len(heads) - 2)]]
    for name, entry in ENTRIES.items():
        calls = sorted({by_name[name].calls for by_name in results.values()})
        line = [entry.title, ENTRIES[entry.teacher].title if entry.teacher else "", " or ".join(map(str, calls))]
        for by_name in results.values():
            result = by_name[name]
            ratio = result.seconds / by_name["edm"].seconds
            line += [f"{result.fd:#.3g}", f"{result.accuracy:.3f}", f"{ratio:.1f}× ({result.seconds:.0f} s)"]
        lines.append(line)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help=f"{' or '.join(DATA)}. Default: both.")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="A new folder for the runs.")
    arguments = parser.parse_args()
    configs = list(dict.fromkeys(arguments.configs or DATA))
    if not DATA.keys() >= set(configs):
        parser.error(f"the configs are {' and '.join(DATA)}")
    if arguments.keep is not None and arguments.keep.exists():
        parser.error(f"{arguments.keep} exists, and a run that is found there would take no time")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        print(table({config: measure(folder / config, config) for config in configs}))


if __name__ == "__main__":
    main()
