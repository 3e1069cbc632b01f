"""How long `milepost ls` takes over many runs, as a whole command, beside a bare read of the same files."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

METRICS = ("loss/total_loss", "grad_norm/net", "lr/net", "ema/ema_beta", *(f"loss/part_{n}" for n in range(8)))
STEPS = 20_000

# What any lister has to do: start Python, parse each run's records, and fetch the open journal of a killed one.
BARE_READ = """
import json, os, sys
for run in os.scandir(sys.argv[1]):
    json.loads(open(f"{run.path}/run.json", "rb").read())
    for attempt in sorted(os.listdir(f"{run.path}/attempts")):
        record = json.loads(open(f"{run.path}/attempts/{attempt}/attempt.json", "rb").read())
    if record["step"] is None:
        open(f"{run.path}/attempts/{attempt}/journal.open", "rb").read()
"""


def train(root: Path, name: str, die_at: int) -> None:
    """One attempt, with the config of the DMD2 demo. It dies without a word, as a killed process does."""
    import milepost

    config = json.loads((root / "config.json").read_text())
    labels = {"tags": ["base", "long"], "notes": "A line of notes.", "group": "seeds", "project": "demo"}
    with milepost.start(name, config, root=root, save_every=2000, keep_last=3, **labels) as run:
        for step in run.steps(STEPS):
            run.log(dict.fromkeys(METRICS, 1 / step))
            if step % 5 == 0:
                run._attempt.view.flush()  # The small frames of a run that takes ten steps a second.
            if step == die_at:
                run.wait()
                os._exit(0)


def make_runs(scratch: Path, count: int) -> Path:
    """Copies of real runs with three attempts each. Every fifth is DEAD, with half a block of open journal."""
    import milepost

    originals, root = scratch / "originals", scratch / "runs"
    demo = [sys.executable, "-m", "milepost.experiments.dmd2", "with", "tiny", "name=demo"]
    subprocess.run(demo, env={**os.environ, "MILEPOST_ROOT": str(originals)}, check=True, capture_output=True)
    (originals / "config.json").write_text(json.dumps(milepost.open(originals)["demo"].config))

    def attempt(name: str, die_at: int) -> None:
        command = [sys.executable, __file__, "--train", str(originals), name, str(die_at)]
        subprocess.run(command, check=True, capture_output=True)

    attempt("dead", 2500)
    attempt("dead", 4500)
    shutil.copytree(originals / "dead", originals / "done")
    attempt("dead", 16_288)
    attempt("done", 0)
    for index in range(count):
        original = originals / ("done" if index % 5 else "dead")
        shutil.copytree(original, root / f"run-{index:04d}", copy_function=os.link)
    return root


def seconds(command: list[str]) -> tuple[float, float]:
    """On the clock, and of the processor. They differ when the machine is busy."""
    before, started = os.times(), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    used = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - started, used


def compare(root: Path, repeats: int) -> None:
    ls = [sys.executable, "-m", "milepost", "ls", "--root", str(root)]
    listed = json.loads(subprocess.run([*ls, "--json"], check=True, capture_output=True).stdout)
    print(f"{len(listed)} runs in the page cache: {dict(Counter(run['status'] for run in listed))}")
    commands = {
        "bare read": [sys.executable, "-c", BARE_READ, str(root)],
        "ls": ls,
        "ls --where --sort": [*ls, "--where", "seed=0", "--sort", "-step"],
        "ls --columns METRIC:min": [*ls, "--columns", "loss/total_loss:min"],
    }
    rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(repeats)]
    print(f"{'median of ' + str(repeats):<26}{'seconds':>8}{'cpu':>8}{'x bare':>8}")
    for name in commands:
        wall, used = (statistics.median(one[name][kind] for one in rounds) for kind in (0, 1))
        ratio = statistics.median(one[name][0] / one["bare read"][0] for one in rounds)
        print(f"{name:<26}{wall:>8.2f}{used:>8.2f}{ratio:>8.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(Path(options.train[0]), options.train[1], int(options.train[2]))
    with tempfile.TemporaryDirectory() as scratch:
        compare(make_runs(Path(scratch), options.runs), options.repeats)


if __name__ == "__main__":
    main()
