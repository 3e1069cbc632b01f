"""Which alerts a run raises and keeps. tests/observers/outlets/test_alerting.py has their way to a server."""

import math
import signal
import time
from contextlib import suppress

import pytest
import torch

import milepost
from milepost.core.run.alerting import alerts, ledger
from milepost.core.run.mirroring import NoNotifier
from tests.support import own_loop

INF, NAN = math.inf, math.nan


def listed(run):
    return [(alert.step, alert.text) for alert in run.alerts]


@pytest.mark.parametrize("flushes", [(), (1, 2, 5, 15)])
def test_only_the_first_unexpected_nan_or_infinity_of_a_curve_raises_one(stored, flushes):
    curves = {
        "loss": [1, 1, NAN, NAN, NAN],
        "first/loss": [INF],
        "accuracy": [1, 1, 1, 1, -INF, 1, NAN],
        "stuck/grad_norm": [1, *[NAN] * 20],
        "best_loss": [INF, INF, INF, 3, 2],
        "perplexity": [INF, INF, 50],
        "max_grad_norm": [INF] * 30,
        "grad_norm": [*[INF, NAN] * 7, 1, *[INF] * 15],
        "eta": [1, INF],
    }
    with milepost.start("a") as run:
        for step in run.steps(30):
            run.log({name: values[step - 1] for name, values in curves.items() if step <= len(values)})
            if step in flushes:
                run.wait()
    raised = stored().alerts
    named = [curve for alert in raised for curve in alert.curves]
    assert named == ["first/loss", "loss", "accuracy", "stuck/grad_norm"]
    assert (raised[0].step, raised[0].kind) == (1, "non-finite") and raised[0].text.startswith("first/loss is inf")


def test_steps_that_run_again_raise_nothing_twice_but_a_second_failure_is_news(stored, caplog):
    def launch(fails_at=None, name="a", **options):
        state = {"model": torch.nn.Linear(1, 1)}
        with suppress(KeyError), milepost.start(name, state=state, save_every=2, **options) as run:
            run.alert("set up")
            for _ in run.batches([0]):
                pass
            run.alert("warmed up")
            for step in run.steps(6):
                if step == 3:
                    run.alert(f"slow at {time.time()}")
                    run.alert(f"slow at {time.time() + 1}")
                run.log({"loss": NAN if step >= 3 else 1.0})
                run.wait()
                if step == fails_at:
                    raise KeyError("x")
            run.alert(f"done at {time.time()}", title="End", level="INFO")
        return [(step, text.split(" at ")[0]) for step, text in listed(stored(name))]

    early = [(0, "set up"), (1, "warmed up")]
    failure = (3, "the run has failed: KeyError: 'x'")
    first = [*early, (3, "slow"), (3, "slow"), (3, "loss is nan"), failure]
    assert launch(3) == first
    assert launch(3) == [*first, failure]
    assert launch() == launch() == [*first, failure, (6, "done")]
    assert len(stored().attempts) == 3 and caplog.text.count("alert of run 'a'") == 6
    assert (stored().alerts[-1].title, stored().alerts[-1].level) == ("End", "info")
    assert launch(rewind=2) == [*first, failure, (6, "done")]
    assert launch(name="late", fork="a@4")[: len(first) - 1] == first[:-1]  # Those of step 3 lie in a tail.
    fork = launch(name="b", fork="a@2")
    assert fork[:2] == early and fork.count((3, "loss is nan")) == 1 and failure not in fork


def test_a_step_that_runs_ahead_of_a_stop_leaves_its_alert_to_the_resume(stored):
    reached = []

    def during(run, step, state):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        if step == 3:
            reached.append(run.replaying)
            run.alert("three")

    with pytest.raises(SystemExit):
        own_loop.train(last=4, during=during)
    assert reached == [True] and not stored().alerts
    assert listed(own_loop.train(last=4, during=during)) == [(3, "three")]


def test_a_diverged_resume_raises_one():
    def fail(run, step, state):
        if step == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        own_loop.train(during=fail)
    (alert,) = own_loop.train(during=lambda run, step, state: torch.rand(1)).alerts
    assert (alert.kind, alert.step) == ("divergence", 4) and "has diverged" in alert.text


def test_a_flood_is_bounded_and_hides_neither_another_alert_nor_a_failure(stored, monkeypatch):
    sent = []
    monkeypatch.setattr(NoNotifier, "send", lambda self, run, alert: sent.append(alert.text))
    monkeypatch.setattr(alerts, "MAX_IN_FLOOD", 150)
    with pytest.raises(ZeroDivisionError), milepost.start("a") as run:
        for step in run.steps(100):
            run.alert(f"loss {step / 7} is high")
        run.alert("something else")
        for length in range(1, 100):
            run.alert("x" * length)
        monkeypatch.setattr(ledger, "FLOOD_SECONDS", 0)
        run.alert("an hour later")
        raise ZeroDivisionError
    assert len(sent) == 32 and sent[10] == "something else" and sent[30] == "an hour later"
    assert "ZeroDivisionError" in sent[31]
    kept = [alert.text for alert in stored().alerts]
    assert kept[:100] == [f"loss {step / 7} is high" for step in range(1, 101)] and kept[150:] == sent[30:]


def test_any_text_is_kept_as_plain_text_without_secrets(stored):
    with milepost.start("a") as run:
        run.alert("\x1b[31mred\x07 \udc80 password=hunter2abc", title="two\nlines", level="dire")
        run.alert(ValueError("y" * 10_000))
    first, second = stored().alerts
    assert (first.text, first.title, first.level) == ("red \\udc80 password=***", "two lines", "warning")
    assert len(second.text) == 2000 and stored().status == "COMPLETED"
