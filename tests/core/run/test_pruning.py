"""What retention remembers between saves must never show in what it keeps."""

import math
import random
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import milepost
from milepost.core.store import lineage
from milepost.core.store.checkpoints.checkpoint_file import verify_checkpoint
from milepost.core.store.checkpoints.tensor_files import needed_by
from milepost.core.store.folder import RunFolder
from milepost.core.store.side_journals import SideJournals

_openings = []  # A list for each block that is counting. An audit hook cannot be taken back.


@pytest.fixture(scope="module", autouse=True)
def _hear_of_openings():
    def hear(event, arguments):
        if _openings and event == "open":
            _openings[-1].append(str(arguments[0]))

    sys.addaudithook(hear)


@contextmanager
def counting_openings():
    _openings.append([])
    try:
        yield _openings[-1]
    finally:
        _openings.pop()


def retained(present, pinned, not_finite, scores):
    """By the manual, for keep_last=2, keep_every=7 and keep_best=2."""
    scored = [step for step in present if math.isfinite(scores.get(step, math.nan))]
    kept = {present[0], *present[-2:], *sorted(scored, key=scores.get)[:2], max(set(present) - not_finite)}
    return [step for step in present if step in kept or step in pinned or (step and step % 7 == 0)]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 12))])
def test_each_save_keeps_what_the_rules_ask_for_whatever_others_do_meanwhile(seed, saved):
    chance = random.Random(seed)
    model = torch.nn.Linear(1, 1)
    frozen = torch.nn.Linear(32, 32).requires_grad_(False)
    options = {"keep_last": 2, "keep_every": 7, "best_metric": "score", "keep_best": 2, "store_once": True}
    folder = RunFolder(Path("runs/a"))
    pinned, not_finite, logged, attached, away = set(), set(), {}, {}, []

    def meddle(step):
        one = chance.choice(folder.checkpoints())
        action = chance.choice(["pin", "unpin", "score", "score", "take", "bring", "edit"])
        if action == "pin":
            folder.pins_path.mkdir(exist_ok=True)
            folder.pin_path(one).touch()
            pinned.add(one.step)
        elif action == "unpin":
            shutil.rmtree(folder.pins_path, ignore_errors=True)
            pinned.clear()
        elif action == "score":
            at = chance.choice([one.step, one.step, step + 1])
            attached[at] = chance.uniform(-1, 1)
            side = SideJournals(folder, "eval")
            side.append(lineage.position_of(folder.branch(), one.step), {"score": attached[at]}, at)
            side.commit()
        elif action == "take" and 0 < one.step < step - 1:
            files = {name: (folder.tensor_files.path / name).read_bytes() for name in needed_by(one.path)}
            away.append((one.path, one.path.read_bytes(), files))
            one.path.unlink()
        elif action == "bring" and away:
            path, content, files = away.pop()
            path.write_bytes(content)
            for name, data in files.items():
                folder.tensor_files.write(name, data)
        elif action == "edit":
            frozen.weight.add_(1)

    expected = [0]
    for last in (12, 24, 36):
        with milepost.start("a", state={"model": model, "frozen": frozen}, save_every=1, **options) as run:
            for step in run.steps(last):
                run.wait()
                assert saved() == expected
                meddle(step)
                if chance.random() < 0.8:
                    logged[step] = chance.choice([math.nan, 0.0, chance.random(), chance.random()])
                    run.log({"score": logged[step]})
                if step < last and chance.random() < 0.3:
                    not_finite.add(step)
                model.bias.data.fill_(math.nan if step in not_finite else 0)
                expected = retained([*saved(), step], pinned, not_finite, logged | attached)
        assert saved() == expected
        for checkpoint in folder.checkpoints():
            verify_checkpoint(checkpoint.path)
        assert folder.tensor_files.names() == set().union(*(needed_by(one.path) for one in folder.checkpoints()))


def test_a_save_opens_no_more_files_in_an_old_run_and_a_launch_reads_each_record_once():
    frozen = torch.nn.Linear(32, 32).requires_grad_(False)
    options = {"save_every": 1, "keep_last": 2, "keep_every": 2, "best_metric": "score", "store_once": True}

    def opened_by_last_saves(steps):
        with milepost.start("a", state={"frozen": frozen}, **options) as run:
            for step in run.steps(run.step + steps):
                frozen.requires_grad_(step % 2 == 0)
                frozen.weight.data.fill_(step // 2)
                run.log({"score": step})
                run.wait()
                if step % steps == steps - 4:
                    _openings[-1].clear()
        return list(_openings[-1])

    with counting_openings():
        young = opened_by_last_saves(12)
        for _ in range(6):
            opened_by_last_saves(2)
        old = opened_by_last_saves(12)
    assert 0 < sum(path.endswith(".h5") for path in old) <= sum(path.endswith(".h5") for path in young)
    assert not any("attempts/0001" in path for path in old)

    with counting_openings() as opened, milepost.start("a", state={"frozen": frozen}, **options) as run:
        list(run.steps(run.step + 1))
    assert sum(path.endswith("0001/attempt.json") for path in opened) == 1


def test_an_old_checkpoint_that_arrives_while_the_run_is_live_can_be_the_best(saved):
    def train(last, **options):
        state = {"model": torch.nn.Linear(1, 1)}
        with milepost.start("a", state=state, save_every=1, best_metric="score", **options) as run:
            for step in run.steps(last):
                run.log({"score": step})
                run.wait()
                if step == 6:
                    away.rename(best)

    train(4)
    best = milepost.open()["a"].checkpoints[1].path
    away = best.rename("away")
    train(7, keep_last=1)
    assert saved() == [0, 1, 7]
