"""Launching the project's own scripts and commands as a user would, each on one thread of the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import milepost
from milepost.analysis.reading.run import Run

PROJECT = Path(__file__).parents[1]


def python(root: Path, *words: object) -> str:
    """What it prints. Its runs go to `root` and nowhere else."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MILEPOST_")}
    environment.update(MILEPOST_ROOT=str(root), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=environment, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout


def demo_words(experiment: str) -> list[str]:
    return [str(PROJECT / "experiments" / f"{experiment}.py"), "with", "cfg"]


def completed(root: Path, name: str, *words: object) -> Run:
    """The run `name`, which `python WORDS` trains unless the root has it complete."""
    runs = milepost.open(root)
    if name not in runs or runs[name].status != "COMPLETED":
        python(root, *words)
    return milepost.open(root)[name]
