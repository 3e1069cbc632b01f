"""Records what format 1 lacked: `python -m tests.release.record_tracking FOLDER/tracking`, after `record`.

That is labels, media, verdicts, incidents, tensor files, a replay, a sweep, and their mirrors.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import milepost
from milepost.core.store.sweeps import SweepFolder
from tests.release.record import described, dump_database, state_digest
from tests.support.mongod import Mongod
from tests.support.processes import PROJECT
from tests.support.seaweed import Seaweed

SCRIPT = "tests/release/tracked_loop.py"
LAST, RATE = 240, 0.01
RECORDED = sorted(Path(__file__).parent.glob("format-*/tracking"))


def described_in_full(run):
    media = {name: run.media(name) for name in ("image", "histogram", "text")}
    return {
        **described(run),
        "labels": [list(run.tags), run.notes, run.group, run.project],
        "verdicts": [one.verdict for one in run.attempts],
        "alerts": [[alert.step, alert.text] for one in run.attempts for alert in one.alerts],
        "incidents": [[one.step, one.kind] for one in run.incidents],
        "media": {name: [[one.step, _digest(one.load())] for one in series] for name, series in media.items()},
    }


def _digest(loaded):
    parts = loaded if isinstance(loaded, tuple) else [loaded]
    return hashlib.sha256(repr([np.asarray(part).tolist() for part in parts]).encode()).hexdigest()


def record_tracking(target, scratch):
    root = scratch / "runs"
    # A sweep stores its command, which is to name no path of this machine.
    shutil.copy(PROJECT / SCRIPT, scratch)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.environ["PYTHONPATH"] = str(PROJECT)

    def run(*words, code=0):
        assert subprocess.run([sys.executable, *map(str, words)], cwd=scratch).returncode == code

    script = scratch / "tracked_loop.py"
    run(script, LAST, RATE, "glitch", "killed", code=-signal.SIGKILL)
    for line in (
        "tag tracked kept",
        "pin tracked@160",
        f"replay tracked@1..10 -- python tracked_loop.py {LAST} {RATE} more",
        "sweep s --from tracked@160 --set rate=0.02,0.03 --minimize loss/total_loss "
        f"-- python tracked_loop.py {LAST} {{rate}}",
    ):
        run("-m", "milepost", *line.split())
    runs = milepost.open(root)
    expected = {name: {"run": described_in_full(one), "state": state_digest(one)} for name, one in runs.items()}
    shutil.copytree(root, target / "runs", ignore=shutil.ignore_patterns("lock", "*.lease"))

    (scratch / "seaweed").mkdir()
    with Mongod(scratch / "mongod") as database, Seaweed(scratch / "seaweed") as bucket:
        os.environ.update(bucket.environment())
        run("-m", "milepost", "sync", database.url("runs"))
        dump_database(database.url("runs"), target / "mongodb.json")
        run("-m", "milepost", "sync", "s3://runs/release")
        bucket.files.get("runs/release/", str(target / "bucket"), recursive=True)

    run(script, LAST, RATE)
    continued = runs["tracked"].curve("loss/total_loss").values.tolist()
    facts = {"runs": expected, "sweep": dataclasses.asdict(SweepFolder(root, "s").read()), "continued": continued}
    (target / "expected.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        Path(sys.argv[1]).mkdir()
        record_tracking(Path(sys.argv[1]).resolve(), Path(folder))
