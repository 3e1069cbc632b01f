import signal
import subprocess
import sys
import time

import psutil
import pytest

from milepost.analysis.driving.driver import Driver, Job

# As torchrun does, the command starts a worker in a session of its own.
DRIVING = """
import sys
from pathlib import Path
from milepost.analysis.driving.driver import Driver, Job
command = '''
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: (worker.kill(), time.sleep(0.2), print("saved"), sys.exit()))
worker = subprocess.Popen(["sleep", "100"], start_new_session=True)
print("ready", flush=True)
time.sleep(100)
'''
shell = ["sh", "-c", '"$@" | cat; echo went on', "sh"] if sys.argv[2] == "shell" else []
with Driver() as driver:
    list(driver.run([Job([*shell, sys.executable, "-c", command], Path(sys.argv[1]))]))
"""


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("way", ["itself", "shell"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_driver_lets_its_commands_save_and_a_killed_one_leaves_none(tmp_path, number, way):
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", DRIVING, log, way]) as driver:
        until(lambda: log.exists() and "ready" in log.read_text())
        started = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(number)
    until(lambda: all(map(is_gone, started)))
    assert ("saved" in log.read_text()) == (number == signal.SIGTERM)
    assert "went on" not in log.read_text()


def test_commands_get_gpus_of_their_own_and_keep_their_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    monkeypatch.setenv("OMP_NUM_THREADS", "6")
    tell = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS; exit 3"]
    jobs = [Job([*tell, "--nproc-per-node=2"], tmp_path / "a"), Job(tell, tmp_path / "b")]
    with Driver(4) as driver:
        for job in jobs:
            driver.start(job)
        assert not driver.has_room(jobs[1])
        ended = sorted((one.last_lines(), one.code) for one in driver.run([]))
    assert ended == [(["5,2 6"], 3), (["7 6"], 3)]
