import signal
from pathlib import Path

import psutil
import pytest

import milepost
from milepost.core.errors import UsageError
from tests.support.compare import assert_same_run
from tests.support.own_loop import train
from tests.support.processes import wait_until

KILLED = -signal.SIGKILL
EIGHT = "step-00000008"


@pytest.mark.parametrize(
    ("action", "left"),
    [
        pytest.param(["die_in_copy"], [0, 4], id="copy"),
        pytest.param(["die_at_call", "fsync", "attempts/0001/"], [0, 4], id="journal sync"),
        pytest.param(["die_at_call", "writev", EIGHT, True], [0, 4], id="mid-write"),
        pytest.param(["die_at_call", "replace", EIGHT], [0, 4], id="before rename"),
        pytest.param(["die_at_call", "replace", EIGHT, True], [0, 4, 8], id="after rename"),
        pytest.param(["die_at_call", "unlink", "step-00000004", True], [0, 8], id="prune"),
    ],
)
def test_kill_at_each_stage_of_a_save_resumes_exactly(loop, stored, saved, unbroken, action, left):
    loop(keep_last=1, at=[[7, "wait"], [8, *action]]).expect(KILLED)
    assert (stored().status, saved()) == ("DEAD", left)
    run = train(keep_last=1)
    assert_same_run(run, unbroken)
    assert [attempt.status for attempt in run.attempts] == ["DEAD", "COMPLETED"]
    assert run.attempts[-1].base.step == left[-1]
    assert not list(Path("runs/a/checkpoints").glob(".*"))


@pytest.mark.parametrize(
    "where", [["attempt.json"], ["run.json"], ["run.json", True], ["step-00000000"], ["step-00000000", True]], ids=str
)
def test_kill_while_the_run_is_created_needs_no_clean_up(loop, unbroken, where):
    loop(at=[[0, "die_at_call", "replace", *where]]).expect(KILLED)
    assert_same_run(train(), unbroken)


def test_kills_in_a_row_with_other_workers_and_cadences_change_nothing(loop, stored, unbroken):
    loop(workers=2, save_every=3, at=[[5, "wait"], [5, "die"]]).expect(KILLED)
    loop(at=[[0, "die_at_call", "replace", "attempt.json"]]).expect(KILLED)
    loop(save_every=7, at=[[10, "wait"], [10, "die"]]).expect(KILLED)
    loop(workers=1).expect()
    assert [attempt.base and attempt.base.step for attempt in stored().attempts] == [None, 3, 7]
    assert not any(attempt.inexact for attempt in stored().attempts)
    assert_same_run(stored(), unbroken)


def test_points_logged_after_save_belong_to_its_checkpoint(loop, saved, unbroken):
    loop(save_every=None, at=[[5, "save"], [6, "die_at_call", "replace", "step-00000012"]]).expect(KILLED)
    assert saved() == [0, 5]
    assert_same_run(train(), unbroken)


def test_live_run_refuses_a_second_writer_until_it_is_killed(loop, stored, unbroken):
    process = loop(workers=2, at=[[6, "hold"]]).wait_for("holding")
    workers = psutil.Process(process.pid).children()
    assert (stored().status, len(workers)) == ("RUNNING", 2)
    with pytest.raises(UsageError, match=f"is live .process {process.pid}"):
        milepost.start("a")
    for worker in workers:
        worker.suspend()  # They outlive their parent, and must not keep its lock.
    try:
        process.send(signal.SIGKILL)
        wait_until(lambda: stored().status == "DEAD", timeout=20)
        assert_same_run(train(), unbroken)
    finally:
        for worker in workers:
            worker.kill()
