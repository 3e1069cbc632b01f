"""Sweeps with real interpreters: killed at random moments, on two ranks, of an experiment, and under Slurm."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import milepost
from milepost.core.store.sweeps import SweepFolder
from tests.support.compare import assert_same_run, curves
from tests.support.processes import PROJECT, wait_until
from tests.support.slurm import needs_slurm, slurm_cluster
from tests.support.sweeping import (
    SCRIPT,
    TORCHRUN,
    assert_same_trial,
    run_sweep,
    standings,
    start_sweep,
    trial_with,
    work,
)

pytestmark = [pytest.mark.soak, pytest.mark.usefixtures("quick_interpreters")]
MOST_KILLS = 30
GOAL = ("--minimize", "val/loss")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(PROJECT / "src"), str(PROJECT)]), prepend=os.pathsep)


def size_of_work(folder):
    path = Path(folder, "work")
    return path.stat().st_size if path.exists() else 0


def strike(driver, chance):
    """Signal the driver or one of its trials. Returns what was hit."""
    number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    with suppress(psutil.Error):
        victim = psutil.Process(driver.pid)
        below = victim.children(recursive=True)
        trials = [one for one in below if one.cmdline()[1:2] == [str(SCRIPT)]]
        if trials and chance.random() < 0.4:
            chance.choice(trials).send_signal(number)
            return "trial"
        victim.send_signal(number)
        driver.wait(120)
        assert not psutil.wait_procs(below, 30)[1], "a trial has outlived its driver"
        return "driver"
    return None


@pytest.mark.parametrize(
    "settings",
    [("--set", "lr=0.0003,0.1,0.01,666,0.003,777"), ("--set", "lr=1e-4..1e-1:log", "--trials", "10")],
    ids=["grid", "range"],
)
def test_a_sweep_that_is_killed_at_random_ends_as_an_unbroken_one(settings):
    seed = int(os.environ.get("SOAK_SEED", time.time()))
    print("SOAK_SEED", seed)
    chance = random.Random(seed)
    script = [sys.executable, SCRIPT, "own", "lr={lr}", "steps=168"]
    words = ["s", "--from", "a", *settings, "--halving", *GOAL]
    for folder in ("unbroken", "killed"):
        Path(folder).mkdir()
        subprocess.run([*script[:3], "steps=8"], cwd=folder, check=True)
    run_sweep(*words, "--jobs", 2, "--", *script, cwd="unbroken")

    hits = []
    while True:
        driver = start_sweep(*words, "--jobs", chance.randint(1, 3), "--", *script, cwd="killed")
        for _ in range(2):  # A third kill of one trial would have the sweep go on without it.
            before = size_of_work("killed")
            if chance.random() < 0.75:  # Else it would nearly always hit the import of torch.
                wait_until(lambda: driver.poll() is not None or size_of_work("killed") > before)  # noqa: B023
                time.sleep(chance.expovariate(3))
            else:
                time.sleep(chance.uniform(0, 2))
            if driver.poll() is None:
                hits.append(strike(driver, chance))
        if driver.poll() is None and len(hits) < MOST_KILLS:
            driver.kill()
            hits.append("driver")
        output = driver.communicate(timeout=1800)[0]
        if driver.returncode == 0:
            break
        assert driver.returncode in (-9, -15, 143), output
    print(f"{hits.count('driver')} kills of the driver, and {hits.count('trial')} of trials")

    assert hits.count("driver") >= 3
    assert repr(standings(root="killed/runs")) == repr(standings(root="unbroken/runs"))  # A NaN equals nothing.
    killed = milepost.open("killed/runs")
    for name, run in milepost.open("unbroken/runs").items():
        if run.status != "FAILED":
            assert_same_run(killed[name], run)
    for name, run in killed.items():  # No attempt has gone back behind a checkpoint of the one before.
        bases = [one.base.step for one in run.attempts if one.base is not None]
        assert bases == sorted(bases), name
    assert work("killed").keys() == work("unbroken").keys()
    assert work("killed").total() - work("unbroken").total() <= 3 * 8 * len(hits)  # Two saves of each of three jobs.


@pytest.mark.parametrize("way", ["epochs", "trainer", "transformers", "lightning"])
def test_two_ranks_pause_together_and_survive_the_loss_of_one(way, monkeypatch):
    script = [*TORCHRUN, SCRIPT, way]
    subprocess.run(script, check=True)
    monkeypatch.setenv("KILL", "s-1 7")
    goal = ("--minimize", "eval_loss") if way == "transformers" else GOAL
    words = ["--from", "a@4", *goal, "--jobs", 2, "--", *script, "lr={lr}"]
    run_sweep("s", "--set", "lr=0.003,0.03", "--halving", *words, cwd=".")
    assert Path("killed").exists()
    best, other = standings()
    assert (best[:3], other[1]) == (({"lr": "0.03"}, "completed", milepost.open()["a"].step), "paused")
    run_sweep("whole", "--set", "lr=0.03", *words, cwd=".")
    assert_same_trial(trial_with(lr="0.03"), milepost.open()["whole-0"])


def test_an_experiments_trials_share_one_teacher_and_equal_its_own_runs_and_forks():
    script = [sys.executable, PROJECT / "experiments/dmd2.py", "with", "tiny"]
    words = ["--minimize", "eval/fd", "--jobs", 2, "--", *script, "model.net_optimizer.lr={lr}"]
    output = run_sweep("s", "--set", "lr=1e-3,1e-4", "--halving", *words, cwd=".")
    best, other = standings()
    assert (best[1:3], other[1:3]) == (("completed", 20), ("paused", 10))
    [teacher] = [run for name, run in milepost.open().items() if not name.startswith("s-")]
    assert (teacher.name.startswith("teacher-"), teacher.group, len(teacher.attempts)) == (True, None, 1)

    subprocess.run([*script, "name=a", f"model.net_optimizer.lr={best[0]['lr']}"], check=True)
    assert_same_run(trial_with(**best[0]), milepost.open()["a"])
    run_sweep("t", "--from", "a@10", "--set", "lr=3e-3", *words, cwd=".")
    subprocess.run([*script[:3], "fork=a@10", "name=b", "model.net_optimizer.lr=3e-3"], check=True)
    assert curves(milepost.open()["t-0"]) == curves(milepost.open()["b"])

    subprocess.run(output.splitlines()[-1] + " trainer.max_iter=22", shell=True, check=True)
    assert trial_with(**best[0]).step == 22


@needs_slurm
def test_a_trial_saves_before_its_time_limit_and_is_submitted_again(monkeypatch):
    script = [sys.executable, SCRIPT, "own", "lr={lr}", "steps=1000"]
    with slurm_cluster() as config:
        monkeypatch.setenv("SLURM_CONF", str(config))
        with start_sweep("s", "--set", "lr=0.01", *GOAL, "--slurm", "--", *script, cwd=".") as driver:
            wait_until(work)
            subprocess.run(["scancel", "--signal=USR2", "1"], check=True)  # The warning that the job has asked for.
            output = driver.communicate()[0]
    assert [one.status for one in milepost.open()["s-0"].attempts] == ["INTERRUPTED", "COMPLETED"], output
    assert set(work().values()) == {1}


@needs_slurm
def test_slurm_jobs_outlive_their_driver_and_are_not_submitted_twice(monkeypatch):
    secret = "Zq81Lm0xTt73Kd"
    script = ["--", sys.executable, SCRIPT, "own", "lr={lr}", f"password={secret}"]
    words = ["s", "--set", "lr=0.003,0.03,666", "--halving", *GOAL, "--slurm", "--sbatch", "partition=main", *script]
    folder = SweepFolder(Path("runs"), "s")

    def jobs():
        return [one.job for one in folder.read().trials if one.job] if folder.exists() else []

    def queue():
        return subprocess.run(["squeue", "-h", "-o%i"], capture_output=True, text=True, check=True).stdout.split()

    with slurm_cluster() as config:
        monkeypatch.setenv("SLURM_CONF", str(config))
        refused = start_sweep(*["partition=none" if one == "partition=main" else one for one in words], cwd=".")
        assert "Slurm has refused" in refused.communicate()[0] and refused.returncode == 1

        with start_sweep(*words, cwd=".") as driver:
            wait_until(lambda: len(jobs()) == 3)
            driver.terminate()
        wait_until(lambda: not queue())
        earlier = set(jobs())

        with start_sweep(*words, cwd=".") as driver:
            wait_until(lambda: len(set(jobs()) - earlier) == 3)
            driver.kill()
        subprocess.run(["scancel", jobs()[2]], check=True)  # The cluster has room for two, so this one has not begun.
        output = run_sweep(*words, cwd=".")

    assert [one[1:3] for one in standings()] == [("completed", 20), ("paused", 10), ("failed", 1)], output
    assert set(work().values()) == {1}
    assert [len(milepost.open()[name].attempts) for name in ("s-0", "s-1")] == [2, 3]
    assert secret not in output
    assert not [path for path in Path().rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
