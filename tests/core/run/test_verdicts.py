"""What a resume says of itself, and the step that a stop signal runs ahead for it."""

import contextlib
import pickle
import random
import signal
import time
from pathlib import Path

import pytest
import torch

import milepost
from milepost.core.run.stepping import step_loop
from tests.support.compare import curves


class Cut(Exception):
    pass


def train(name="a", cut_at=None, stop_at=None, during=None, leave_out=(), more=None, update_every=1, **options):
    """`during(run, model)` is called between the backward pass and the update."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 40), torch.nn.Tanh(), torch.nn.Linear(40, 40))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = {"model": model, "optimizer": optimizer, **(more or {})}
    state = {key: one for key, one in state.items() if key not in leave_out}
    with contextlib.suppress(Cut), milepost.start(name, state=state, **{"save_every": 10, **options}) as run:
        for step in run.steps(40):
            loss = (model(torch.randn(8, 4)) - 1).square().mean()
            loss.backward()
            if during:
                during(run, model)
            if step % update_every == 0:
                optimizer.step()
                optimizer.zero_grad()
            run.log({"loss": loss})
            if step == cut_at:
                raise Cut
            if step == stop_at:
                signal.raise_signal(signal.SIGTERM)
    return milepost.open("runs")[name].attempts[-1]


def resumed(**options):
    train(cut_at=28, **options)
    return train(**options)


def stop(step, **options):
    with pytest.raises(SystemExit) as stopped:
        train(stop_at=step, **options)
    assert stopped.value.code == 143


def test_a_right_resume_is_verified_in_one_line(capsys):
    attempt = resumed()
    assert (attempt.verdict, attempt.inexact) == ("verified", [])
    line = "the resume of run 'a' is verified: steps 21 to 28 match the record, in 8 points and 2 fingerprints"
    assert [one for one in capsys.readouterr().err.splitlines() if "resume of" in one] == [f"milepost: {line}"]


def test_an_optimizer_that_is_left_out_is_named_at_the_first_step_and_in_the_verdict(capsys):
    train(cut_at=2, leave_out=["optimizer"], save_every=1)
    assert capsys.readouterr().err.count("an optimizer (Adam) has stepped that is not in `state`") == 1
    attempt = resumed(name="b", leave_out=["optimizer"])
    assert attempt.verdict == "diverged"
    assert attempt.evidence.startswith("step 21 differs in state['model'] (weight, bias); step 22 differs in the curve")
    assert "Likely cause: an optimizer (Adam)" in attempt.evidence
    assert [attempt.evidence in reason for reason in attempt.inexact] == [True]


def test_only_optimizers_and_schedulers_that_are_lost_are_named(capsys):
    def steps(name, keep_scheduler):
        weight = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
        state = {"held": milepost.Values(optimizer=optimizer, scheduler=scheduler if keep_scheduler else None)}
        with milepost.start(name, state=state) as run:
            for _ in run.steps(2):
                optimizer.step()
                torch.optim.Adam([weight]).step()  # It lives for one step.
        return capsys.readouterr().err

    assert steps("a", keep_scheduler=True) == ""
    assert "the scheduler of the SGD is not in `state`" in steps("b", keep_scheduler=False)


@pytest.mark.parametrize(("noise", "verdict"), [(1e-6, "close"), (0.3, "diverged")])
def test_rounding_is_close_and_more_is_not(noise, verdict):
    chance = torch.Generator().manual_seed(1)  # It goes on from one launch to the next.

    def disturb(run, model):
        for parameter in model.parameters():
            parameter.grad *= 1 + noise * torch.randn(parameter.shape, generator=chance)

    attempt = resumed(during=disturb)
    assert (attempt.verdict, len(attempt.inexact)) == (verdict, 1)


def test_a_small_difference_that_begins_late_is_no_rounding():
    train(cut_at=28)
    attempt = train(during=lambda run, model: run.step == 26 and model[2].bias.data.add_(1e-5))
    assert attempt.verdict == "diverged"
    assert "step 27 differs in the curve 'loss'" in attempt.evidence


def test_the_whole_of_a_long_tail_is_compared(capsys):
    def count(run, model):
        seen.append(run.step)
        if run.step == 35:
            run.log({"seen": len(seen)})

    for cut_at in (38, None):
        seen = []
        attempt = train(cut_at=cut_at, during=count, save_every=20)
    assert attempt.evidence.startswith("step 35 differs in the curve 'seen' (it was 35.0, and is 15.0)")
    assert "verified" not in capsys.readouterr().err


def test_other_random_numbers_are_named():
    train(cut_at=28)
    attempt = train(during=lambda run, model: torch.rand(1))
    assert "step 21 differs in the global torch generator" in attempt.evidence
    assert "`run.batches`" in attempt.evidence


def test_clocks_pickles_and_unused_generators_raise_no_alarm():
    def launch(**options):
        held = milepost.Values(elapsed=0.0, pace=0.0, blob=b"")

        def during(run, model):
            held.elapsed = held.pace = random.SystemRandom().random()
            held.t0 = time.time()
            held.blob = pickle.dumps(time.perf_counter())
            run.log(dict.fromkeys(["dt", "mfu", "tok/s", "odd/rate", "system/x"], time.perf_counter()))
            if run.resumed:
                random.random()  # As a library may, when it is first used.

        return train(during=during, more={"held": held}, volatile=["odd/*", "pace"], **options)

    launch(cut_at=28)
    assert launch().verdict == "verified"


def test_a_resume_is_never_held_to_another_resume(stored):
    train(cut_at=21, during=lambda run, model: run.step == 21 and (_ for _ in ()).throw(Cut()), leave_out=["optimizer"])
    Path("runs/a/attempts/0001/fingerprints.jsonl").write_bytes(b'{"format": 2, "torn')
    train(cut_at=28, leave_out=["optimizer"])
    train(leave_out=["optimizer"])
    assert [one.verdict for one in stored().attempts] == ["unchecked"] * 3


def test_a_stop_runs_one_step_ahead_that_leaves_no_trace_but_its_fingerprint(stored, saved):
    def during(run, model):
        ran.append(run.step)
        if run.step == 14:
            run.add_artifact("late", b"")
            run.save()

    ran = []
    stop(13, during=during)
    run = stored()
    assert (ran[-1], run.step, run.curve("loss").steps[-1], saved(), run.artifacts) == (14, 13, 13, [0, 10, 13], {})
    assert train().evidence == "step 14 matches the record, in 1 point and 1 fingerprint"
    train("whole")
    assert curves(stored()) == curves(stored("whole"))


def test_the_step_ahead_has_its_points_compared():
    for stop_at in (13, None):
        seen = []
        with contextlib.suppress(SystemExit):
            attempt = train(stop_at=stop_at, during=lambda run, _: run.log({"n": len(seen.append(0) or seen)}))  # noqa: B023
    assert "step 14 differs in the curve 'n'" in attempt.evidence


@pytest.mark.parametrize("trouble", [lambda: 1 / 0, lambda: time.sleep(600)], ids=["an error", "no end"])
def test_trouble_in_the_step_ahead_is_still_a_stop(stored, monkeypatch, trouble):
    monkeypatch.setattr(step_loop, "LOOK_AHEAD_SECONDS", 0.2)
    stop(13, during=lambda run, model: run.step == 14 and trouble())
    assert (stored().status, stored().step) == ("INTERRUPTED", 13)
    assert train().verdict == "unchecked"


def test_a_break_in_the_step_ahead_does_not_reach_the_code_after_the_loop():
    seen = []
    with pytest.raises(SystemExit), milepost.start("a") as run:
        for step in run.steps(9):
            seen.append(run.replaying)
            if step == 2:
                break
            signal.raise_signal(signal.SIGTERM)
        seen.append("after")
    assert seen == [False, True]


def test_no_step_runs_ahead_if_steps_are_long(monkeypatch):
    monkeypatch.setattr(step_loop, "SHORT_STEP_SECONDS", 0)
    ran = []
    stop(13, during=lambda run, model: ran.append(run.step))
    assert (ran[-1], train().verdict) == (13, "unchecked")


def test_saves_by_count_and_signal_wait_for_the_update(stored, saved):
    stop(13, update_every=4)
    assert saved() == [0, 12, 16]
    assert train(update_every=4).evidence.startswith("steps 17 to 20 match")
    assert saved() == [0, 12, 16, 20, 32, 40]


def test_keep_every_keeps_the_saves_that_waited(saved):
    train(update_every=3, save_every=5, keep_every=10, keep_last=1)
    assert saved() == [0, 12, 21, 30, 40]


def test_a_compiled_update_counts_as_one(saved):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    with milepost.start("a", state={"optimizer": optimizer}, save_every=3) as run:
        for step in run.steps(10):
            weight.sum().backward()
            if step % 2 == 0:
                update()
    assert saved() == [0, 4, 6, 10]


def test_a_save_by_time_waits_for_the_update(saved):
    train(update_every=4, save_every=None, save_minutes=1e-9, cut_at=11)
    assert saved() == [0, 4, 8]


def test_a_save_that_cannot_wait_holds_the_gradients(stored, saved, monkeypatch):
    monkeypatch.setattr(step_loop, "MAX_STEPS_TO_UPDATE", 2)
    assert resumed(update_every=7).verdict == "verified"
    train("whole", update_every=7)
    assert (saved()[:3], curves(stored())) == ([0, 10, 20], curves(stored("whole")))


def test_gradients_that_an_update_has_used_delay_no_save(saved):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with milepost.start("a", state={"optimizer": optimizer}, save_every=4) as run:
        for step in run.steps(9):
            if step % 3 == 0:  # As in Q-learning, where most steps only act.
                optimizer.zero_grad()
                weight.sum().backward()
                optimizer.step()
    assert saved() == [0, 4, 8, 9]
