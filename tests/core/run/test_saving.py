import errno
import math
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch

import milepost
from milepost.core.errors import DamageError, WriteError
from milepost.core.run.saving.policy import SavePolicy
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Retention
from tests.support.compare import assert_same_run
from tests.support.own_loop import open_launch, train


def damage(checkpoint):
    data = bytearray(checkpoint.path.read_bytes())
    data[len(data) // 2] ^= 1
    checkpoint.path.write_bytes(data)


def poison_from(first):
    return lambda run, step, state: step >= first and state["model"][0].bias.data.fill_(math.nan)


def test_saves_by_minutes(saved):
    now = [0]
    with open_launch(save_minutes=1, clock=lambda: now[0]) as run:
        for _ in run.steps(8):
            now[0] += 25
    assert saved() == [0, 3, 6, 8]


def timed_run(steps, seconds_a_step, seconds_a_copy=0, asked=(), **launch):
    """Gives the steps of all checkpoints that were written, pruned or not."""
    now, written = [0], []

    class Slow:
        def state_dict(self):
            now[0] += seconds_a_copy
            return {}

        def load_state_dict(self, state): ...

    with open_launch({"slow": Slow()}, clock=lambda: now[0], **launch) as run:
        for step in run.steps(steps):
            run.wait()
            written += [one.step for one in RunFolder(run.path).all_checkpoints() if one.step not in written]
            now[0] += seconds_a_step
            if step in asked:
                run.save()
    return written


def test_without_a_saving_option_it_saves_every_ten_minutes_and_keeps_the_last_two_of_those(saved):
    assert timed_run(15, 200, asked=[4]) == [0, 3, 4, 7, 10, 13]
    assert saved() == [0, 4, 10, 13, 15]
    timed_run(19, 200)
    assert saved() == [0, 4, 13, 15, 18, 19]


def test_an_autosave_that_is_dear_comes_less_often():
    assert timed_run(25, 200, seconds_a_copy=20) == [0, 10, 20]
    assert SavePolicy(None, None, float).seconds_between(stall=5, write=50) == pytest.approx(1500)


def test_autosaves_do_not_push_out_the_checkpoints_that_keep_last_is_for(saved):
    timed_run(14, 200, asked=[1, 2], retention=Retention(keep_last=2))
    assert saved() == [0, 2, 11, 14]


def test_a_cadence_in_steps_turns_autosaves_off():
    assert timed_run(15, 200, save_every=10) == [0, 10]


@pytest.mark.parametrize(
    ("options", "warnings"), [({}, 1), ({"keep_last": 2}, 0), ({"keep_last": 2, "keep_every": 2}, 1)], ids=str
)
def test_checkpoints_that_will_fill_the_disk_get_one_early_warning(capsys, options, warnings):
    too_many = shutil.disk_usage(".").total // 1000
    with milepost.start("a", state={"model": torch.nn.Linear(32, 32)}, save_every=1, **options) as run:
        for step in run.steps(too_many):
            run.wait()
            assert capsys.readouterr().err.count("Set keep_last") == (warnings if step == 1 else 0)
            if step == 5:
                break


def test_one_save_is_in_flight_and_holds_a_private_copy(stored, saved):
    model = torch.nn.Linear(512, 512, bias=False).requires_grad_(False)
    model.weight.zero_()
    earlier = set(threading.enumerate())
    with milepost.start("a", state={"model": model}) as run:
        for step in run.steps(6):
            assert sum(thread.name == "milepost-save" for thread in set(threading.enumerate()) - earlier) <= 1
            model.weight.fill_(step)
            run.save()
            assert saved() == list(range(step))
            model.weight.fill_(-1)
        run.wait()
        assert saved() == list(range(7))
    for checkpoint in stored().checkpoints:
        assert (milepost.load_checkpoint(checkpoint.path)["model"]["weight"] == checkpoint.step).all()


def test_failed_save_stops_training_with_its_cause_and_keeps_older_checkpoints(loop, stored, saved, unbroken):
    size = unbroken.checkpoints[-1].path.stat().st_size * 9 // 10  # Every other file is smaller.
    output = loop(last=10**6, keep_last=1, at=[[6, "wait"], [6, "limit_files", size]]).expect(1).output
    assert f"step-00000008-attempt-0001.h5: {os.strerror(errno.EFBIG)}" in output
    assert (stored().status, saved()) == ("FAILED", [0, 4])
    assert len(os.listdir("runs/a/checkpoints")) == 2
    assert_same_run(train(), unbroken)


def test_failed_journal_stops_training(unbroken):
    def take_the_journal_away(run, step, state):
        if step == 6:
            run.wait()
            Path("runs/a/attempts").rename("away")

    with pytest.raises(WriteError, match="the journal"):
        train(last=10**6, save_every=None, during=take_the_journal_away)
    Path("away").rename("runs/a/attempts")
    assert_same_run(train(), unbroken)


def test_unwritable_root_fails_at_the_start():
    Path("file").touch()
    with pytest.raises(WriteError, match="file/runs/a: Not a directory"):
        milepost.start("a", root="file/runs")


def test_damaged_newest_checkpoint_is_named_and_passed_over(unbroken, capsys):
    newest = train().checkpoints[-1]
    damage(newest)
    run = train()
    assert newest.path.name in capsys.readouterr().err
    assert run.attempts[-1].base.step == 8
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("spoil", [damage, lambda checkpoint: checkpoint.path.unlink()], ids=["damaged", "deleted"])
def test_run_without_a_good_checkpoint_never_restarts(stored, spoil):
    for checkpoint in train(last=5).checkpoints:
        spoil(checkpoint)
    with pytest.raises(DamageError, match="no good checkpoint"):
        train()
    assert len(stored().attempts) == 1


def test_newest_finite_checkpoint_is_kept_and_resumed_from(saved, unbroken, capsys):
    train(save_every=2, keep_last=1, keep_first=False, during=poison_from(5))
    assert saved() == [4, 12]
    assert_same_run(train(), unbroken)
    assert "not finite" in capsys.readouterr().err


@pytest.mark.parametrize(("mode", "best"), [("min", 3), ("max", 6)])
def test_retention_holds_across_a_resume(saved, mode, best):
    def score(run, step, state):
        run.log({"score": {1: math.nan, 3: -1.0, 6: 1.0}.get(step, 0.0)})

    policy = {"save_every": 1, "keep_last": 2, "keep_every": 5, "best_metric": "score", "best_mode": mode}
    newest = train(last=7, during=score, **policy).checkpoints[-1]
    pin = RunFolder(Path("runs/a")).pin_path(newest)
    pin.parent.mkdir()
    pin.touch()
    train(last=13, during=score, **policy)
    assert saved() == sorted([0, best, 5, 7, 10, 12, 13])


def test_best_metric_that_is_never_logged_gets_one_warning(capsys):
    train(keep_last=1, best_metric="los")
    assert capsys.readouterr().err.count("'los' has no point") == 1
