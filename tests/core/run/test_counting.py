"""Logging without a loop, with `step=`, and with nested dicts."""

import json
import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import milepost
from milepost.core.errors import UsageError
from tests.observers.conftest import quick_s3_clients, seaweed, url  # noqa: F401
from tests.support import loopless
from tests.support.compare import assert_same_run, curves

SCRIPT = "tests/support/loopless.py"


def points(run, name="loss"):
    curve = run.curve(name)
    return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def log_steps(steps, value, *, fails=False, set_up=None, **options):
    with suppress(ZeroDivisionError), milepost.start("a", **options) as run:
        if set_up is not None:
            set_up(run)
        for step in steps:
            run.log({"loss": value}, step=step)
        if fails:
            raise ZeroDivisionError


# Names.


def test_nested_dicts_get_slashed_names(stored):
    with milepost.start("a") as run:
        for _ in run.steps(1):
            run.log(
                {"lr": 1, "val": {"loss": torch.tensor(2.0), "recall": {3: 4.0}, "none": {}, "t": milepost.Text("")}}
            )
    assert {name: points(stored(), name) for name in stored().metrics} == {
        "lr": [(1, 1)],
        "val/loss": [(1, 2)],
        "val/recall/3": [(1, 4)],
    }
    assert stored().media_names == {"val/t": "text"}


def test_a_bad_call_is_refused_by_name_and_moves_no_step(stored):
    circle = {}
    circle["again"] = circle
    deep = {"x": 1.0}
    for _ in range(2000):
        deep = {"d": deep}
    bad = {
        "'a/b' twice": {"a/b": 1.0, "a": {"b": 2.0}},
        "'a/again': that dict holds itself": {"a": circle},
        "at most 16 deep": deep,
        "its key is a tuple": {"a": {(1, 2): 1.0}},
        "its key is a int": {1: {"a": 1.0}},
    }
    with milepost.start("a") as run:
        run.log({"loss": 0.0})
        for message, values in bad.items():
            with pytest.raises(UsageError, match=message):
                run.log({"loss": 1.0, **values})
        for step in (-1, 1.5, "3", True, float("nan"), 2**64):
            with pytest.raises(UsageError, match="step takes a whole number"):
                run.log({"loss": 1.0}, step=step)
        run.log({"loss": 1.0})
        run.log({"loss": 2.0}, step=torch.tensor(7))
    assert points(stored()) == [(0, 0), (1, 1), (7, 2)]


# No state and no loop.


@pytest.mark.parametrize("fails", [False, True])
def test_calls_count_the_steps_and_a_relaunch_goes_on(stored, fails):
    with suppress(ZeroDivisionError), milepost.start("a") as run:
        for value in range(3):
            run.log({"loss": value})
            run.log({"said": milepost.Text(str(value))})
        run.log({"said": milepost.Text("more")})
        1 / (not fails)
    with milepost.start("a") as run:
        assert (run.step, run.resumed) == (3, True)
        run.log({"said": milepost.Text("again"), "loss": 3})
    assert points(stored()) == [(0, 0), (1, 1), (2, 2), (4, 3)]
    assert [one.step for one in stored().media("said")] == [0, 1, 2, 3, 4]
    assert (stored().status, stored().step, stored().checkpoints) == ("COMPLETED", 4, [])


@pytest.mark.parametrize(("has_state", "fails"), [(False, False), (False, True), (True, False)])
def test_points_that_are_all_at_step_zero_outlive_a_second_launch(stored, has_state, fails):
    """So the release has stored every run without a loop."""
    state = {"best": milepost.Values(loss=0)} if has_state else None
    with suppress(ZeroDivisionError), milepost.start("a", state=state) as run:
        for value in (1, 2):
            run._attempt.log({"loss": value})
        1 / (not fails)
    assert not stored().attempts[0].loopless
    log_steps([], 0, fails=True, state=state, set_up=None if has_state else lambda run: run.log({"other": 1}))
    log_steps([None], 3, state=state)
    assert points(stored()) == [(0, 1), (0, 2), (1, 3)]


def test_a_state_that_is_added_to_a_finished_run_hides_nothing(stored):
    log_steps(range(2), 1)
    with milepost.start("a", state={"best": milepost.Values(loss=0)}) as run:
        assert not run.resumed
        run.log({"loss": 2})
    assert points(stored()) == [(0, 1), (1, 1), (2, 2)]


def test_threads_lose_no_point_and_share_no_step(stored):
    with milepost.start("a") as run:
        threads = [threading.Thread(target=lambda: [run.log({"loss": 1}) for _ in range(500)]) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert stored().curve("loss").steps.tolist() == list(range(1500))


def test_a_step_that_goes_back_within_a_launch_hides_nothing(stored):
    with milepost.start("a") as run:
        for epoch in (1, 2):
            run.log({"loss": epoch}, step=100 * epoch)
            run.log({"val": epoch}, step=epoch)
    assert (points(stored()), points(stored(), "val")) == ([(100, 1), (200, 2)], [(1, 1), (2, 2)])
    assert stored().step == 200


@pytest.mark.parametrize(
    ("set_up", "attempts"),
    [(None, 2), (lambda run: run.log({"loss": 9}, step=0), 2), (lambda run: run.log({"size": 9}), 3)],
    ids=["nothing", "a baseline", "a point without a step"],
)
def test_a_relaunch_from_the_scripts_own_checkpoint_starts_a_branch(stored, capfd, set_up, attempts):
    log_steps(range(1, 6), 1, fails=True, set_up=set_up)
    log_steps(range(3, 5), 2, set_up=set_up)
    assert [one for one in points(stored()) if one != (0, 9)] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert [tail.steps.tolist() for tail in stored().tails("loss")] == [[3, 4, 5]]
    assert (len(stored().attempts), stored().step, stored().status) == (attempts, 4, "COMPLETED")
    assert "steps 3 to 5 of the launch before are now an abandoned tail" in capfd.readouterr().err


@pytest.mark.parametrize("first", [0, 1])
def test_starting_over_replaces_a_failed_run_and_is_refused_for_a_finished_one(stored, first):
    log_steps(range(first, 5), 1, fails=True)
    log_steps(range(first, 4), 2)
    with pytest.raises(UsageError, match=r"has been completed, and this launch would hide its points.*another name"):
        log_steps(range(first, 3), 3)
    assert points(stored()) == [(step, 2) for step in range(first, 4)]
    assert [attempt.status for attempt in stored().attempts] == ["FAILED", "COMPLETED"]


def test_a_finished_run_stays_safe_after_a_refusal_and_set_up_outlives_starting_over(stored):
    def set_up(run):
        run.log({"size": 9})

    log_steps(range(5), 1, fails=True, set_up=set_up)
    log_steps(range(4), 2, set_up=set_up)
    assert points(stored(), "size") == [(0, 9)]
    for _ in range(2):
        with pytest.raises(UsageError, match="has been completed"):
            log_steps(range(2), 3, set_up=set_up)
    assert points(stored()) == [(step, 2) for step in range(4)]


def test_starting_over_may_log_a_name_twice_at_step_zero(stored):
    log_steps([0, 0, 1, 1, 2], 1, fails=True)
    log_steps([0, 0, 1, 1], 2)
    assert points(stored()) == [(0, 2), (0, 2), (1, 2), (1, 2)]


def test_scores_at_old_steps_join_a_finished_run(stored):
    log_steps(range(9), 1)
    for steps in [(0, 2, 4), (4,)]:
        with milepost.start("a") as run:
            for step in steps:
                run.log({"test": len(steps)}, step=step)
    assert (len(points(stored())), points(stored(), "test")) == (9, [(0, 3), (2, 3), (4, 1)])


def test_mirrors_follow_a_run_that_has_no_checkpoint(stored, mongo_url, url):  # noqa: F811
    log_steps(range(5), 1, fails=True, mongo=mongo_url, bucket=url, root="elsewhere")
    log_steps(range(3, 7), 2, mongo=mongo_url, bucket=url)
    assert points(stored()) == [(step, 1 + (step >= 3)) for step in range(7)]
    assert curves(milepost.open(mongo_url)["a"]) == curves(milepost.open(url)["a"]) == curves(stored())


# A state and no loop.


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return loopless.train(root=tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize(
    ("options", "blow", "saved_at"),
    [
        ({"save_every": 4}, [7, "SIGKILL"], 4),
        ({"save_every": 4, "gives_step": False}, [10, "fail"], 8),
        ({"saves": [0, 5]}, [3, "fail"], 0),
        pytest.param({"saves": [0, 5], "gives_step": False}, [8, "SIGTERM"], 5, marks=pytest.mark.soak),
        ({"save_every": 4}, [6, "SIGTERM"], 6),
        ({"save_every": 4}, [6, "SIGTERM", "hangs"], 4),
    ],
    ids=str,
)
def test_a_resume_without_a_loop_is_exact(launch, stored, saved, whole, options, blow, saved_at):
    assert launch(SCRIPT, json.dumps({**options, "blow": blow})).wait(30).code != 0
    assert saved()[-1] == saved_at
    assert_same_run(loopless.train(**options), whole)
    assert stored().curve("loss").steps.tolist() == list(range(loopless.LAST + 1))
    assert stored().attempts[-1].verdict == ("unchecked" if saved_at == blow[0] else "verified")
    assert len(loopless.train(**options).attempts) == 2


@pytest.mark.soak
def test_check_follows_a_script_without_a_loop():
    command = [sys.executable, "-m", "milepost", "check", "--", sys.executable, loopless.__file__, "{}"]
    assert "resumed it from step 5" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_step_that_the_state_is_past_is_refused(stored):
    state = {"best": milepost.Values(loss=0)}
    log_steps(range(5), 1, state=state)
    with pytest.raises(UsageError, match=r"after step 4, so step 1 is over. Go on from run.step \+ 1"):
        log_steps(range(5), 2, state=state)
    assert (points(stored()), stored().status) == ([(step, 1) for step in range(5)], "COMPLETED")


def test_a_save_that_the_steps_have_passed_over_is_made_at_the_next(saved):
    log_steps(range(0, 70, 10), 1, state={"best": milepost.Values(loss=0)}, save_every=25)
    assert saved() == [30, 50, 60]


def test_ranks_need_not_log_alike(launch_ranks, stored, saved):
    launch_ranks(2, SCRIPT, "ranks").expect()
    assert points(stored("counted"), "rank") == [(0, 0.5), (1, 0.5), (2, 0.5)]
    assert (points(stored("counted"), "first")[-1], saved("counted")) == ((3, 3), [3])
    assert points(stored("looped"), "baseline") == [(0, 0.5), (0, 0)]
    assert points(stored("looped"), "rank") == [(10, 0.5), (20, 0.5)]


# Around a loop.


def with_baselines(name, calls, has_state, dies_at=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = {"model": model, "optimizer": optimizer} if has_state else None
    with suppress(ZeroDivisionError), milepost.start(name, state=state, save_every=2) as run:
        for _ in range(calls):
            run.log({"loss": torch.rand(1), "said": milepost.Text("before")})
        run.log({"size": 3})
        run.add_artifact("notes", b"set-up")
        1 / (dies_at != 0)
        for step in run.steps(4):
            loss = model(torch.rand(2)).sum()
            if has_state:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            run.log({"loss": loss})
            run.log({"double": step}, step=2 * step)
            1 / (dies_at != step)
        run.log({"test": 1})
        run.log({"test": 2})
    return milepost.open("runs")[name]


@pytest.mark.parametrize(
    ("calls", "has_state"),
    [(1, False), (4, True), *(pytest.param(*one, marks=pytest.mark.soak) for one in [(1, True), (4, False)])],
)
def test_set_up_stays_at_step_zero_however_often_it_logs(calls, has_state):
    whole = with_baselines("whole", calls, has_state)
    assert {name: whole.curve(name).steps.tolist() for name in whole.metrics} == {
        "loss": [0] * calls + [1, 2, 3, 4],
        "size": [0],
        "double": [2, 4, 6, 8],
        "test": [4, 4],
    }
    assert ([one.step for one in whole.media("said")], whole.artifacts["notes"]) == ([0] * calls, b"set-up")
    assert len(whole.attempts) == (1 if calls == 1 else 2)
    for dies_at in (0, 3, None):
        run = with_baselines("a", calls, has_state, dies_at)
    assert_same_run(run, whole)
    assert run.attempts[-1].verdict == "verified"


def test_points_that_a_resume_takes_for_set_up_are_not_dropped_in_silence(capfd):
    with milepost.start("a") as run:
        list(run.steps(1))
    with milepost.start("a") as run:
        run.log({"test": 1})
    assert "counts as set-up, and is not stored again" in capfd.readouterr().err


# Opening and closing.


def test_close_ends_the_run_once(stored):
    run = milepost.start("a")
    run.log({"loss": np.float32(1)})
    with pytest.raises(UsageError, match=r"live in this process \(end it with run.close\(\)\)"):
        milepost.start("a")
    run.close()
    run.close()
    assert (stored().status, points(stored())) == ("COMPLETED", [(0, 1)])
    with pytest.raises(UsageError, match="is closed"):
        run.log({"loss": 2})

    run = milepost.start("b")
    with suppress(ZeroDivisionError):
        try:
            raise ZeroDivisionError
        finally:
            run.close()
    assert stored("b").status == "FAILED"


@pytest.mark.parametrize(
    ("files", "found"),
    [
        (["a/train/events.out.tfevents.1.host"], "TensorBoard's event files.*milepost import"),
        (["a/run.json", "a/config.json"], "Sacred's FileStorageObserver"),
        (["a/run.json", "a/model.pt"], "holds 'model.pt'"),
        (["a"], "is a file"),
    ],
)
def test_another_tools_files_are_named_with_a_command_that_frees_the_name(stored, files, found):
    paths = [Path("runs", name) for name in [*files, "a-old"]]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    before = sorted(Path("runs").rglob("*"))
    with pytest.raises(UsageError, match=f"(?s){found}") as refusal:
        milepost.start("a")
    assert sorted(Path("runs").rglob("*")) == before
    subprocess.run(shlex.split(str(refusal.value).splitlines()[1]), check=True)
    milepost.start("a").close()
    assert stored().status == "COMPLETED"
    assert all(Path("runs", name.replace("a", "a-old1", 1)).read_text() == "{}" for name in files)
