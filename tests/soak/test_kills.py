"""SIGKILL at random moments, from start-up to shut-down. A guarded run also has glitches meanwhile."""

import collections
import itertools
import random
import signal
import time

import pytest

import milepost
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.verification import find_damage
from tests.support.compare import assert_same_run

pytestmark = pytest.mark.soak

SETTINGS = ["with", "tiny", "trainer.max_iter=120", "trainer.save_ckpt_iter=3", "trainer.keep_last=2"]
SETTINGS += ["trainer.validation_iter=20", "trainer.grad_accum_rounds=2", "model.net.dropout=0.1"]
SETTINGS += ["dataloader_train.batch_size=8", "trainer.callbacks.ema.start_iter=17"]
GUARD = ["trainer.guard.metric=loss/total_loss", "trainer.callbacks.glitch._target_=tests.support.faults.Glitch"]
GLITCHES = " ".join(map(str, [1, *range(9, 121, 11), 120]))
COMMANDS = {
    "dmd2": lambda name: ["experiments/dmd2.py", *SETTINGS, f"name={name}"],
    "consistency": lambda name: ["experiments/consistency.py", *SETTINGS, f"name={name}"],
    "plain": lambda name: ["tests/soak/plain_loop.py", name],
    "guarded loop": lambda name: ["tests/soak/guarded_loop.py", name],
    "guarded dmd2": lambda name: ["experiments/dmd2.py", *SETTINGS, *GUARD, f"name={name}"],
}
KILLS = {"dmd2": 70, "consistency": 65, "plain": 65, "guarded loop": 100, "guarded dmd2": 40}


def decisions(run):
    return [(one.step, one.kind, one.decision) for one in run.incidents if one.kind != "transient"]


@pytest.mark.parametrize(("kind", "wanted"), KILLS.items())
def test_killed_runs_end_like_an_unbroken_one(launch, tmp_path, kind, wanted):
    chance, root, kills = random.Random(kind), tmp_path / "runs", collections.Counter()
    launch(*COMMANDS[kind]("warm")).expect()  # Trains the teacher.
    began = time.monotonic()
    launch(*COMMANDS[kind]("unbroken")).expect()
    longest = (time.monotonic() - began) / 3

    transient = 0
    for number in itertools.count(1):
        folder = RunFolder(root / f"killed-{number}")
        while True:
            attempts = len(folder.attempt_numbers())
            process = launch(*COMMANDS[kind](folder.name), env={"GLITCHES": GLITCHES})
            if kills.total() < wanted:
                time.sleep(chance.uniform(0, longest))
                process.kill()
            if process.wait().code != -signal.SIGKILL:
                process.expect()
                break
            saving = any((folder.path / "checkpoints").glob(".*.tmp"))
            began_attempt = len(folder.attempt_numbers()) > attempts
            kills["in start-up" if not began_attempt else "in a save" if saving else "elsewhere"] += 1
        runs = milepost.open(root)
        assert runs[folder.name].status == "COMPLETED"
        assert_same_run(runs[folder.name], runs["unbroken"])
        if kind.startswith("guarded"):
            assert decisions(runs[folder.name]) == decisions(runs["unbroken"])
            transient += sum(one.kind == "transient" for one in runs[folder.name].incidents)
        assert list(find_damage(folder)) == []
        if kills.total() >= wanted:
            break
    print(f"\n{kind}: {number} runs survived {kills.total()} kills: {dict(kills)}; {transient} transient incidents")
    assert bool(transient) == kind.startswith("guarded")
    assert kills["in start-up"] < wanted * 0.7, "too few kills reached training"
