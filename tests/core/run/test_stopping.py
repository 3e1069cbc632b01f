import re
import signal

import pytest

import milepost
from tests.support.compare import assert_same_run, final_state
from tests.support.own_loop import train


@pytest.mark.parametrize("workers", [0, 2], ids=["process", "group with workers"])
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_stop_signal_finishes_the_step_and_saves(loop, stored, saved, unbroken, name, workers):
    process = loop(workers=workers, at=[[6, "signal", name, bool(workers)]]).expect(128 + signal.Signals[name])
    assert (stored().status, saved()) == ("INTERRUPTED", [0, 4, 6])
    assert re.search(rf"by {name}, and is saved at step 6. To resume it:\n  \S*python.*own_loop.py", process.output)
    assert "Traceback" not in process.output
    assert_same_run(train(), unbroken)


def test_second_sigint_stops_at_once(loop, stored, saved, unbroken):
    loop(at=[[6, "wait"], [6, "signal", "SIGINT"], [6, "signal", "SIGINT"]]).expect(130)
    assert (stored().status, saved()) == ("INTERRUPTED", [0, 4])
    assert stored().curve("late").steps[-1] == 5
    assert_same_run(train(), unbroken)


class Fragile:
    """As `zipfile` is: its clean-up fails if a signal has cut it short at the wrong line."""

    def __init__(self, stop_when_loading=False):
        self.stop_when_loading = stop_when_loading

    def work(self):
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            raise ValueError("a handle is still open")

    def state_dict(self):
        return {}

    def load_state_dict(self, saved):
        if self.stop_when_loading:
            self.work()


def test_a_stop_outside_the_steps_prevails_over_the_clean_up_that_it_breaks(stored, capsys):
    with pytest.raises(SystemExit, match="143"), milepost.start("a", state={"fragile": Fragile()}) as run:
        list(run.steps(2))
        Fragile().work()
    assert stored().status == "INTERRUPTED"
    assert "a handle is still open" in capsys.readouterr().err

    with pytest.raises(SystemExit, match="143"):
        milepost.start("a", state={"fragile": Fragile(stop_when_loading=True)})
    with milepost.start("a", state={"fragile": Fragile()}) as run:
        assert list(run.steps(3)) == [3]


def test_unnamed_run_resumes_only_when_slurm_requeues_it(monkeypatch, unbroken):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    first, second = train(None, last=2), train(None, last=6)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    requeued = train(None)
    assert first.name != second.name == requeued.name
    assert requeued.attempts[-1].base.step == 6
    assert final_state(requeued) == final_state(unbroken)


@pytest.mark.parametrize("torchrun", [{}, {"TORCHELASTIC_RUN_ID": "own", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}])
def test_independent_tasks_of_a_requeued_job_each_find_their_own_run(monkeypatch, torchrun):
    def name(task, restarts):
        for key, value in dict(torchrun, SLURM_JOB_ID="7", SLURM_PROCID=task, SLURM_RESTART_COUNT=restarts).items():
            monkeypatch.setenv(key, value)
        with milepost.start() as run:
            return run.name

    first = [name(task, "0") for task in "01"]
    assert first[0] != first[1]
    assert [name(task, "1") for task in "01"] == first


def test_forked_child_can_still_be_terminated(loop):
    assert "the child ended with -15" in loop(at=[[2, "terminate_a_child"]]).expect().output


def test_handlers_are_put_back():
    before = signal.getsignal(signal.SIGTERM)
    with milepost.start("a"):
        assert signal.getsignal(signal.SIGTERM) != before
    assert signal.getsignal(signal.SIGTERM) == before
