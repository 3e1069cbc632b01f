"""The batch scripts of docs/how-to/slurm.md, under a real Slurm of one node."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import milepost
from tests.support.manual import blocks
from tests.support.processes import PROJECT, wait_until
from tests.support.slurm import needs_slurm, slurm_cluster

pytestmark = [pytest.mark.soak, needs_slurm, pytest.mark.usefixtures("quick_interpreters")]

# It trains until it is stopped, except in its third launch. Slurm's signals also reach the loader's worker.
TRAIN = """
import os, pathlib, time, torch, milepost
launch = os.environ.get("SLURM_RESTART_COUNT", "0")
seen = milepost.Values(total=0)
loader = torch.utils.data.DataLoader(range(1, 1001), num_workers=1)
with milepost.start("a", state={"seen": seen}, save_minutes=20) as run:
    for batch in run.batches(loader):
        seen.total += int(batch)
        run.log({"total": seen.total})
        pathlib.Path(f"trains-{launch}").touch()
        if launch != "2":
            time.sleep(0.3)
"""


def slurm(*words):
    time.sleep(0.2)  # Some callers ask again and again.
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout.strip()


def scaled_down(script):
    """For one node with two cores and no GPU."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = re.sub(r"#SBATCH --gpus.*\n", "", script)
    script = re.sub(r"--cpus-per-task=\d+", "--cpus-per-task=1", script)
    script = script.replace("--nodes=2", "--nodes=1").replace("--nproc-per-node=8", "--nproc-per-node=2")
    return script.replace("/shared/runs", "runs").replace(":29500", f":{port}")


@pytest.mark.parametrize("number", [0, 1], ids=["one process", "torchrun"])
def test_a_job_outlasts_its_time_limit_and_a_preemption(number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(PROJECT / "src"), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    scripts = [one for one in blocks("docs/how-to/slurm.md", "sh") if one.startswith("#!")]
    Path("job.sh").write_text(scaled_down(scripts[number]))
    Path("train.py").write_text(TRAIN)
    with slurm_cluster() as config:
        monkeypatch.setenv("SLURM_CONF", str(config))
        job = slurm("sbatch", "--parsable", "job.sh")
        try:
            wait_until(Path("trains-0").exists)
            slurm("scancel", "--batch", "--signal=USR1", job)  # As `--signal=B:USR1` does before the limit.
            wait_until(Path("trains-1").exists)
            slurm("scontrol", "requeue", job)  # As a preemption does.
            wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job))
        finally:
            subprocess.run(["scancel", job], capture_output=True, check=False)
            wait_until(lambda: not slurm("squeue", "--noheader"))
    run = milepost.open("runs")["a"]
    assert [attempt.status for attempt in run.attempts] == ["INTERRUPTED", "INTERRUPTED", "COMPLETED"]
    assert run.curve("total").values.tolist() == [step * (step + 1) / 2 for step in range(1, 1001)]
    assert not run.tails("total")
