"""Launching `milepost sweep` on the toy of swept.py, and reading what it has done."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import milepost
from milepost.analysis.sweeping.pools import Exit
from milepost.core.store.orders import order_variable
from milepost.core.store.sweeps import SweepFolder
from tests.support.compare import curves, differing, final_state
from tests.support.processes import PROJECT, Process

SCRIPT = PROJECT / "tests/support/swept.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


class ForkingPool:
    """Launches each trial as a real process, but from the tests' warm server. The last to start is the first to end."""

    def __init__(self, jobs):
        self._jobs = jobs
        self._running = []

    def __enter__(self):
        return self

    def __exit__(self, *details):
        for _, process in self._running:
            process.kill()

    def has_room(self, work):
        return len(self._running) < self._jobs

    def start(self, work):
        variables = {**work.variables, **order_variable(work.order)}
        self._running.append((work.order.trial, Process(*work.command[1:], cwd=Path.cwd(), env=variables)))

    def adopt(self, trial, job):
        return False

    def wait(self):
        trial, process = self._running.pop()
        code = process.wait().code
        return Exit(trial, code if code >= 0 else 128 - code, process.output.splitlines()[-5:])


def start_sweep(*words, cwd):
    command = [sys.executable, "-m", "milepost", "sweep", *map(str, words)]
    return subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_sweep(*words, cwd):
    output, _ = (process := start_sweep(*words, cwd=cwd)).communicate(timeout=1800)
    assert process.returncode == 0, output
    return output


def work(folder="."):
    """How often each step of each run was trained. A step that only ran ahead of a stop is left out."""
    path = Path(folder, "work")
    lines = path.read_text().splitlines() if path.exists() else []
    return Counter((line.split()[0], int(line.split()[1])) for line in lines if not line.endswith("ahead"))


def standings(name="s", root="runs"):
    return [(one.values, one.state, one.step, one.score) for one in SweepFolder(Path(root), name).read().ranked()]


def trial_with(name="s", root="runs", **values):
    [trial] = [one for one in SweepFolder(Path(root), name).read().trials if one.values == values]
    return milepost.open(root)[trial.name]


def assert_same_trial(run, other):
    """Only the paths of Lightning's own checkpoints may differ."""
    assert curves(run) and curves(run) == curves(other)
    assert [path for path in differing(final_state(run), final_state(other)) if "/ModelCheckpoint/" not in path] == []
