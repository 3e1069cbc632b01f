"""Roots with thousands of runs, made from a few real ones by this Milepost or by 0.1.0.

Each run has records and labels of its own, in files of its own: another uid, time, seed, learning rate and notes.
Journals, checkpoints and archives of code are hard links to those of the real runs. Every fifth run is DEAD.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import msgspec

from milepost.core.store.labels import LabelLog
from milepost.core.store.record_files import encode_record, read_record

# It uses only what 0.1.0 had. Each attempt is a child, which can die without a word as a killed process does.
_TRAINING = """
import json, os, shutil, sys
import milepost, torch

root, kind = sys.argv[1:]

def attempt(name, config, metrics, steps, die_at=None):
    if os.fork():
        assert os.wait()[1] == 0
        return
    with milepost.start(name, config, root=root, save_every=steps // 10, keep_last=3) as run:
        for step in run.steps(steps):
            run.log(dict.fromkeys(metrics, 1 / step))
            if die_at and step % 5 == 0 and step > die_at - 4200:
                run.wait()  # The small frames of a run that takes ten steps a second.
            if step == die_at:
                os._exit(0)
    os._exit(0)

if kind == "small":
    work = {"lr": 0.1, "seed": 0, "width": 64, "optimizer": "adam"}, ["loss", "accuracy"], 100
    attempt("dead", *work, die_at=85)
else:
    metrics = ["loss/total_loss", "grad_norm/net", "lr/net", "ema/ema_beta", *(f"loss/part_{n}" for n in range(8))]
    work = milepost.open(root)["demo"].config, metrics, 20_000
    attempt("dead", *work, die_at=2500)
    attempt("dead", *work, die_at=4500)
    shutil.copytree(f"{root}/dead", f"{root}/done")
    attempt("dead", *work, die_at=16_285)
attempt("done", *work)
"""
KINDS = {
    "small": "a small config and 100 steps",
    "large": "DMD2's config, three attempts and 20,000 steps of 12 metrics",
}


def environment(package: Path | None) -> dict[str, str]:
    """For a command of the Milepost in this folder, or else of the installed one."""
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}  # Or 0.1.0 is compiled each time.
    if package is not None:
        variables["PYTHONPATH"] = str(package)
    return variables


def train_originals(root: Path, kind: str, package: Path | None = None) -> Path:
    """Makes the runs `done` and `dead`."""
    variables = {**environment(package), "MILEPOST_ROOT": str(root)}
    root.mkdir(parents=True)
    (root / "train.py").write_text(_TRAINING)
    commands = [["train.py", str(root), kind]]
    if kind == "large":
        commands.insert(0, ["-m", "milepost.experiments.dmd2", "with", "tiny", "name=demo"])
    for command in commands:
        subprocess.run([sys.executable, *command], cwd=root, env=variables, check=True, capture_output=True)
    return root


def multiply(originals: Path, root: Path, numbers: range) -> Path:
    """Adds a run to `root` for each of the numbers."""
    done = _Original(originals / "done")
    dead = _Original(originals / "dead")
    for number in numbers:
        original = done if number % 5 else dead
        original.copy_to(root / f"run-{number:05d}", number)
    return root


class _Original:
    def __init__(self, path: Path) -> None:
        self._path = path
        inside = sorted(path.rglob("*"))
        self._folders = [str(one.relative_to(path)) for one in inside if one.is_dir()]
        files = [str(one.relative_to(path)) for one in inside if one.is_file()]
        self._attempts = {name: read_record(path / name) for name in files if name.endswith("attempt.json")}
        self._linked = [name for name in files if name not in ("run.json", "labels.json", "lock", *self._attempts)]
        self._manifest = read_record(path / "run.json")
        self._format = json.loads((path / "run.json").read_text())["format"]

    def copy_to(self, path: Path, number: int) -> None:
        path.mkdir(parents=True)
        for name in self._folders:
            os.mkdir(f"{path}/{name}")
        for name in self._linked:
            os.link(f"{self._path}/{name}", f"{path}/{name}")
        (path / "lock").touch()
        created = self._manifest["created"] - 10**6 + 60 * number
        own = {"uid": f"{number:032x}", "name": path.name, "created": created}
        self._write(path / "run.json", self._manifest | own)
        for name, record in self._attempts.items():
            config = record["config"] | {"seed": number % 4, "lr": 1e-5 * (1 + number // 4)}
            self._write(path / name, record | {"config": config, "started": created + record["number"]})
        if self._format > 1 and len(self._attempts) > 1:
            labels = {"tags": ("base", "long"), "notes": (f"Try {number}.",), "group": (f"seeds-{number // 4}",)}
            self._write(path / "labels.json", LabelLog().launched(labels).to_record())

    def _write(self, path: Path, record: dict[str, Any]) -> None:
        if self._format == 1:
            path.write_text(msgspec.json.format(json.dumps({"format": 1, **record}), indent=1))
        else:
            path.write_text(encode_record(record, indent=1))
