import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

import milepost
from milepost.core.run import sampler
from milepost.observers.gauges import Gauges
from tests.support import own_loop
from tests.support.compare import curves
from tests.support.processes import wait_until

MEMORY = "system/process_memory_gib"


def test_even_a_run_without_a_step_has_readings(tmp_path):
    with milepost.start("a", root=tmp_path, system=True):
        pass
    run = milepost.open(tmp_path)["a"]
    assert run.metrics == ["system/cpu_percent", "system/memory_percent", "system/process_cpu_percent", MEMORY]
    assert run.step == 0 and set(run.curve(MEMORY).steps) == {0}
    assert run.curve(MEMORY).values[-1] == pytest.approx(psutil.Process().memory_info().rss / 2**30, rel=0.05)


def test_readings_give_a_finished_run_no_new_attempt(tmp_path):
    for _ in range(2):
        with milepost.start("a", root=tmp_path, system=True) as run:
            list(run.steps(2))
    run = milepost.open(tmp_path)["a"]
    assert len(run.attempts) == 1 and run.curve(MEMORY).steps[-1] == 2


def test_without_a_loop_readings_move_no_step_and_do_not_keep_a_relaunch_from_going_back(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "SAMPLE_SECONDS", 0.002)
    monkeypatch.setattr(sampler, "_FIRST_SECONDS", 0.002)
    for steps in ([None] * 4, [2, 3, 4]):
        with suppress(KeyboardInterrupt), milepost.start("a", root=tmp_path, system=True) as run:
            run.alert("begun")
            for step in steps:
                time.sleep(0.03)
                run.log({"x": 1.0}, step)
            raise KeyboardInterrupt
    run = milepost.open(tmp_path)["a"]
    assert run.curve("x").steps.tolist() == [0, 1, 2, 3, 4] and run.curve(MEMORY).steps[-1] == run.step == 4
    assert len(run.attempts) == 2 and len(run.alerts) == 1


def test_readings_come_within_steps_and_change_no_bit_or_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "SAMPLE_SECONDS", 0.005)
    monkeypatch.setattr(sampler, "_FIRST_SECONDS", 0.005)

    def has_reading(run, step):
        run.wait()
        stored = milepost.open(tmp_path)["a"]
        return MEMORY in stored.metrics and step in stored.curve(MEMORY).steps

    def linger(run, step, state):
        if step in (2, 6):
            wait_until(lambda: has_reading(run, step), timeout=20)
        if step == 7 and not run.resumed:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        own_loop.train(root=tmp_path, system=True, during=linger)
    run = own_loop.train(root=tmp_path, system=True, during=linger)
    assert [attempt.verdict for attempt in run.attempts] == ["unchecked", "verified"]
    steps = run.curve(MEMORY).steps.tolist()
    assert steps == sorted(steps) and {2, 6, 12} <= set(steps)
    own = {name: curve for name, curve in curves(run).items() if not name.startswith("system/")}
    assert own == curves(own_loop.train("b", root=tmp_path))


def test_only_the_gpus_that_the_process_uses_are_read(monkeypatch):
    def no_sensor(device):
        raise RuntimeError

    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(NVMLError=OSError))
    cuda = {"is_initialized": lambda: True, "device_count": lambda: 4, "max_memory_reserved": lambda index: index % 2}
    cuda |= dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved"], lambda one: 2**30)
    cuda |= {"utilization": lambda one: 10 * one.index, "temperature": no_sensor, "power_draw": lambda one: 5000}
    for name, function in cuda.items():
        monkeypatch.setattr(torch.cuda, name, function)
    readings = Gauges()()
    loads = {name: value for name, value in readings.items() if "utilization" in name or "temperature" in name}
    assert loads == {"system/gpu_utilization_percent": 10, "system/gpu3_utilization_percent": 30}
    assert readings["system/gpu_power_watts"] == 5
