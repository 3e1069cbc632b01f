import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import milepost
from milepost.core.errors import StateError, UsageError
from tests.support import own_loop
from tests.support.compare import assert_same_run, curves, final_state
from tests.support.own_loop import train


def test_set_up_logs_at_step_zero_and_the_end_at_the_last_step(unbroken):
    steps = {name: unbroken.curve(name).steps.tolist() for name in ("target", "loss", "final")}
    assert steps == {"target": [0], "loss": list(range(1, 13)), "final": [12]}


def test_finished_run_is_unchanged_by_a_relaunch_and_extended_by_more_steps(unbroken):
    before = curves(train(last=7))
    assert curves(train(last=7)) == curves(train(last=3)) == before
    extended = train()
    assert curves(extended, but=["final"]) == curves(unbroken, but=["final"])
    assert final_state(extended) == final_state(unbroken)


def test_points_never_go_back_to_an_earlier_step(stored):
    with milepost.start("a") as run:
        for last in (4, 2, 6):
            list(run.steps(last))
            run.log({"last": last})
    assert stored().curve("last").steps.tolist() == [4, 4, 6]


def draw_in_epochs(name, dies_at=None):
    """Random numbers are drawn around each save outside a step, as a validation's `DataLoader` does."""

    def reach(place):
        if place == dies_at:
            raise ZeroDivisionError

    torch.manual_seed(0)
    with milepost.start(name) as run:
        run.save()
        reach("set-up")
        torch.rand(1)
        for last in (2, 4):
            for step in run.steps(last):
                run.log({"x": torch.rand(1)})
                reach(step)
            torch.rand(1)
            run.save()
    return milepost.open("runs")[name].curve("x").values.tolist()


@pytest.mark.parametrize("dies_at", ["set-up", 1, 3])
def test_save_outside_a_step_keeps_the_random_numbers_exact(dies_at):
    with pytest.raises(ZeroDivisionError):
        draw_in_epochs("a", dies_at)
    assert draw_in_epochs("a") == draw_in_epochs("unbroken")


def test_save_during_set_up_does_not_stand_in_for_the_one_before_the_first_step(stored):
    model = torch.nn.Linear(1, 1)
    with milepost.start("a", state={"model": model}) as run:
        run.save()
        torch.nn.init.constant_(model.bias, 7)
        list(run.steps(1))
    assert milepost.load_checkpoint(stored().checkpoints[0].path)["model"]["bias"].item() == 7


def test_run_without_a_with_block_is_closed_at_exit(launch, stored, saved):
    launch("tests/support/bare_loop.py").expect()
    assert (stored("whole").status, saved("whole")) == ("COMPLETED", [0, 3])
    assert (stored("cut").status, saved("cut")) == ("COMPLETED", [0, 2])
    assert (stored("within").status, saved("within")) == ("INTERRUPTED", [0])
    assert stored("whole").metrics == stored("cut").metrics == ["final", "x"]
    assert (stored("exited").status, stored("exited").attempts[-1].fail_trace) == ("FAILED", ["SystemExit: 3\n"])


def test_exception_saves_nothing(stored, saved, unbroken):
    with pytest.raises(ZeroDivisionError):
        train(during=lambda run, step, state: 1 / (step - 7))
    assert (stored().status, saved()) == ("FAILED", [0, 4])
    assert "ZeroDivisionError" in stored().attempts[-1].fail_trace[-1]
    assert_same_run(train(), unbroken)


@pytest.mark.parametrize("value", [torch.ones(2), np.ones(2), [1.0], "1", None, 1j], ids=repr)
def test_non_scalar_is_refused_at_the_call_by_name(stored, value):
    with milepost.start("a") as run, pytest.raises(UsageError, match="'bad'"):
        run.log({"good": 1.0, "bad": value})
    assert stored().metrics == []


def test_scalars_are_kept_as_they_are(stored):
    values = [math.nan, -math.inf, 0.1, True, np.float32(0.1), torch.tensor([[0.1]], dtype=torch.bfloat16)]
    with milepost.start("a") as run:
        for step in run.steps(len(values)):
            run.log({"x": values[step - 1]})
    np.testing.assert_array_equal(stored().curve("x").values, [float(value) for value in values])


def test_unstorable_state_is_refused_at_the_start_and_leaves_no_run():
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "hook": object()}])
    with pytest.raises(StateError, match="hook"):
        milepost.start("a", state={"optimizer": optimizer})
    assert os.listdir("runs") == []


def test_state_that_does_not_fit_is_refused_and_records_no_attempt(stored):
    train(last=2)
    with pytest.raises(StateError, match="scheduler"):
        train(schedule=None)
    assert [attempt.status for attempt in stored().attempts] == ["COMPLETED"]


def test_changed_config_is_refused_unless_it_may_change():
    train(last=4, config={"lr": 1, "log": {"every": 1}})
    with pytest.raises(UsageError, match=r"started with lr=1, not 2\. .*fork='a@4'"):
        train(config={"lr": 2, "log": {"every": 5}}, may_change=["log"])
    assert train(config={"lr": 1, "log": {"every": 5}}, may_change=["log"]).config["log"] == {"every": 5}


def test_other_threads_or_code_are_announced_and_recorded(launch, stored):
    script = Path(shutil.copy(own_loop.__file__, "mine.py")).resolve()
    launch(script, '{"last": 2}').expect()
    script.write_text(script.read_text() + "# edited\n")
    assert "not exact" in launch(script, '{"last": 4, "threads": 2}').expect().output
    assert stored().attempts[-1].inexact == ["the thread count was 1 and is now 2", "the code changed in mine.py"]


def test_a_result_too_large_to_store_leaves_the_run_complete(tmp_path, capfd):
    with milepost.start("a", root=tmp_path) as run:
        list(run.steps(1))
        run.result = "x" * 5 * 2**20
    stored = milepost.open(tmp_path)["a"]
    assert (stored.status, stored.result) == ("COMPLETED", None)
    assert "the result is larger than 4 MiB" in capfd.readouterr().err
