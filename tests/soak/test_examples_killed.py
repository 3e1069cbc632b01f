"""The examples under a thousand kills, and with something left out of their state."""

import collections
import contextlib
import itertools
import random
import signal
import subprocess
import sys
import time

import pytest

import milepost
from milepost.core.store.folder import RunFolder
from tests.support.examples import EXAMPLES, assert_same_result, copy_example
from tests.support.processes import wait_until

pytestmark = pytest.mark.soak

KILLS = dict.fromkeys(EXAMPLES, 250) | {"with_transformers": 40}  # A real model takes seconds to load.
KILLS["with_lightning"] = 100


@pytest.mark.parametrize("name", KILLS)
def test_no_kill_changes_a_bit_or_gets_a_false_verdict(launch, tmp_path, name):
    script = f"examples/{name}.py"
    chance = random.Random(name)
    launch(script, env={"MILEPOST_ROOT": "unbroken"}).expect()
    unbroken = milepost.open(tmp_path / "unbroken")[name]
    longest = min((unbroken.attempts[0].stopped - unbroken.attempts[0].started) / 2, 250 / KILLS[name])
    kills = collections.Counter()
    verdicts = collections.Counter()

    for number in itertools.count(1):
        folder = RunFolder(tmp_path / f"killed-{number}" / name)
        while True:
            attempts = len(folder.attempt_numbers())
            process = launch(script, env={"MILEPOST_ROOT": folder.path.parent})
            sent = chance.choice([signal.SIGKILL, signal.SIGTERM])
            if kills.total() < KILLS[name]:
                if chance.random() < 0.9:  # The others may come during start-up.
                    wait_until(lambda: process.code is not None or len(folder.attempt_numbers()) > attempts)  # noqa: B023
                time.sleep(chance.uniform(0, longest))
                if process.code is None:
                    with contextlib.suppress(ProcessLookupError):  # It may have ended just now.
                        chance.choice([process.send, process.kill_group])(sent)
            if process.wait().code == 0:
                break
            assert process.code in (-sent, 128 + sent), process.output
            kills[sent.name] += 1
        run = milepost.open(folder.path.parent)[name]
        assert_same_result(run, unbroken)
        assert [one.inexact for one in run.attempts if one.inexact] == []
        verdicts.update(one.verdict for one in run.attempts if one.base is not None)
        if kills.total() >= KILLS[name]:
            break
    print(f"\n{name}: {number} runs survived {dict(kills)}, with the verdicts {dict(verdicts)}")
    assert verdicts.keys() <= {"verified", "unchecked"}
    assert verdicts["verified"] > verdicts["unchecked"]


COUNTER = ("    for step in run.steps(BATCHES):  # +\n", "    for step in run.steps(BATCHES):\n        seen += 1\n")
OMISSIONS = {
    "the optimizer": ("epochs", ('"optimizer": optimizer, ', "")),
    "an epoch's scheduler": ("epochs", ('"scheduler": scheduler, ', "")),
    "a running total": ("epochs", (', "sums": sums', "")),
    "the best score, which steers the rate": (
        "epochs",
        ("    sums = milepost", "    best = 0\n    sums = milepost"),
        (
            "            run.log(scores)  # +\n",
            "            optimizer.param_groups[0]['lr'] *= 1 - best / 2\n"
            "            best = max(best, float(scores['val/accuracy']))\n",
        ),
    ),
    "a prefetched batch": ("language_model", (', "ahead": ahead', "")),
    "a counter for the schedule": (
        "language_model",
        ("ahead = milepost", "seen = 0\nahead = milepost"),
        COUNTER,
        ("rate(step)\n", "rate(seen)\n"),
    ),
    "the generator of the batches": (
        "language_model",
        ("(16, 1))", "(16, 1), generator=own)"),
        ("model = Transformer()", "own = torch.Generator().manual_seed(1)\nmodel = Transformer()"),
    ),
    "an update's scheduler": ("with_accelerate", (', "scheduler": scheduler', "")),
    "the index from enumerate": (
        "with_accelerate",
        ("waves, frequencies in run.batches(loader)", "index, (waves, frequencies) in enumerate(run.batches(loader))"),
        ("accelerator.backward(loss)", "accelerator.backward(loss * (1 + index / 45))"),
    ),
    "the environments": ("reinforcement", ("envs=envs, ", "")),
    "the last observation": (
        "reinforcement",
        (
            "world = milepost.Values(envs=envs, seen=envs.reset(seed=0)[0], ",
            "seen = envs.reset(seed=0)[0]\nworld = milepost.Values(envs=envs, ",
        ),
        ("world.seen", "seen"),
    ),
    "an annealed bonus": (
        "reinforcement",
        ("began = time", "bonus = 0.02\nbegan = time"),
        ("world.entropy_bonus", "bonus"),
    ),
}


@pytest.mark.parametrize("omission", OMISSIONS)
def test_an_omission_is_caught(launch, tmp_path, omission):
    name, *edits = OMISSIONS[omission]
    script = copy_example(name, tmp_path, *edits)
    verdicts = {}
    # A save is due at step 80. The kill leaves a tail across an epoch's end, and the stop leaves one update.
    for stop, code in (("96 SIGKILL", -9), ("80 SIGTERM", 143)):
        root = stop.split()[1]
        launch(script, env={"MILEPOST_ROOT": root, "STOP": stop}).expect(code)
        launch(script, env={"MILEPOST_ROOT": root, "STOP": "110 SIGTERM"}).expect(143)
        verdicts[root] = milepost.open(tmp_path / root)[name].attempts[-1].verdict
    command = [sys.executable, "-m", "milepost", "check", "--", sys.executable, script]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    print(f"\n{omission}: {verdicts}; check: {checked.stdout.splitlines()[-2:]}")
    assert verdicts["SIGKILL"] == "diverged"
    assert (checked.returncode, "state is not saved" in checked.stdout) == (1, True), checked.stdout
