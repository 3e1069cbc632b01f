import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from torch.optim import lr_scheduler

from milepost.core.errors import NotFoundError, UsageError
from milepost.core.store.folder import RunFolder
from tests.support.compare import assert_same_run, curves, final_state
from tests.support.own_loop import step_decay, train


def warm_up_then_cosine(optimizer):
    parts = [lr_scheduler.LambdaLR(optimizer, lambda step: step / 6), lr_scheduler.CosineAnnealingLR(optimizer, 10)]
    return lr_scheduler.SequentialLR(optimizer, parts, [6])


def rates(run):
    return run.curve("lr").values.tolist()


def test_fork_without_changes_is_its_parent(unbroken):
    assert_same_run(train("b", fork=train().checkpoints[1].path), unbroken)


def test_fork_equals_changing_the_rate_by_hand_so_moments_are_kept():
    def change(run, step, state):
        state["optimizer"].param_groups[0]["lr"] = 0.03 if step >= 4 else 0.01

    by_hand = train("by_hand", schedule=None, during=change)
    train(schedule=None)
    fork = train("b", fork="a@4", lr=0.03, schedule=None)
    assert curves(fork) == curves(by_hand)
    assert final_state(fork, "model", "optimizer") == final_state(by_hand, "model", "optimizer")


@pytest.mark.parametrize("schedule", [step_decay, warm_up_then_cosine])
def test_fork_continues_the_schedule_at_its_new_rate(schedule):
    parent, fresh = train(schedule=schedule), train("fresh", lr=0.03, schedule=schedule)
    fork = train("b", fork="a@4", lr=0.03, schedule=schedule)
    assert rates(fork) == pytest.approx(rates(parent)[:4] + rates(fresh)[4:], rel=1e-12)


def test_fork_applies_a_changed_scheduler_and_resume_does_not(capsys):
    def steeper(optimizer):
        return lr_scheduler.StepLR(optimizer, 3, 0.1)

    train(last=4)
    assert rates(train("b", fork="a", schedule=steeper))[::3] == pytest.approx([0.01, 0.005, 0.0005, 0.00005])
    assert rates(train(schedule=steeper))[::3] == pytest.approx([0.01, 0.005, 0.0025, 0.00125])
    assert "settings replace gamma=0.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, more: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20 + more),
        lambda optimizer, more: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5 + more),
    ],
    ids=["one cycle", "warm restarts"],
)
def test_fork_applies_a_longer_schedule(schedule):
    train(last=4, schedule=partial(schedule, more=0))
    longer = partial(schedule, more=6)
    assert rates(train("b", fork="a", schedule=longer))[5:] == rates(train("fresh", schedule=longer))[5:]


@pytest.mark.parametrize("step", [6, 10], ids=["before its first save", "after it"])
def test_killed_fork_resumes_without_its_parent(loop, step):
    train()
    whole = train("whole", fork="a@4", lr=0.03)
    loop(name="b", fork="a@4", lr=0.03, at=[[step, "wait"], [step, "die"]]).expect(-9)
    shutil.rmtree("runs/a")
    assert_same_run(train("b", fork="a@4", lr=0.03), whole)


def test_bad_fork_is_refused_and_leaves_no_run():
    train()
    with pytest.raises(NotFoundError, match="It has: 0, 4, 8, 12"):
        train("b", fork="a@5")
    with pytest.raises(UsageError, match="needs another name"):
        train(fork="a@4")
    assert os.listdir("runs") == ["a"]


def test_rewind_keeps_the_tail_and_its_line_continues_the_new_branch(saved, unbroken):
    train(during=lambda run, step, state: step > 4 and state["model"][0].bias.data.add_(1))
    train(rewind=4, last=6)
    assert saved() == [0, 4, 6]
    run = train(rewind=4)
    assert run.attempts[-1].base == (2, 6)
    assert curves(run, but=["final"]) == curves(unbroken, but=["final"])
    assert final_state(run) == final_state(unbroken)
    kept = RunFolder(Path("runs/a")).all_checkpoints()
    assert [checkpoint.step for checkpoint in kept if checkpoint.attempt == 1] == [0, 4, 8, 12]
