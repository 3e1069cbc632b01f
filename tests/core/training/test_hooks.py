import re
import signal
from pathlib import Path

import pytest

import milepost
from milepost.core.errors import UsageError
from milepost.core.training.hooks.callback import HOOK_LEVELS
from tests.support.counting import Scripted, StopAt, numbers, points
from tests.support.toys import train

HOOKS = [name for name in vars(milepost.Callback) if name.startswith("on_")]
# Each row of the manual's table: the hook, what it allows, and what a bare `self.log` means.
MANUAL = (Path(__file__).parents[3] / "docs/reference/trainer.md").read_text()
DOCUMENTED = {hook: rest for hook, *rest in re.findall(r"^\| `(on_\w+)` \| (.+?) \| (.*?) ?\|", MANUAL, re.MULTILINE)}
WAYS = {"step": (True, False), "epoch": (False, True)}


def test_every_hook_declares_what_may_be_logged_in_it():
    assert list(HOOK_LEVELS) == HOOKS


def test_the_manual_lists_every_hook_in_order():
    assert list(DOCUMENTED) == HOOKS


@pytest.fixture(scope="module")
def tried(tmp_path_factory):
    """A run in which every hook tries each way of logging, and the errors that they got."""
    errors = {}

    def trying(hook):
        def method(self, *arguments, **keywords):
            for way, flags in {**WAYS, "bare": ()}.items():
                try:
                    self.log(f"{hook}.{way}", 1, *flags)
                except UsageError as error:
                    errors[hook, way] = str(error)

        return method

    root = tmp_path_factory.mktemp("runs")
    callback = type("Everywhere", (milepost.Callback,), {hook: trying(hook) for hook in HOOKS})()
    config = {"name": "a", "trainer": {"max_iter": 2}, "dataloader_train": {"batch_size": 2}}
    trainer = milepost.Trainer(config, callbacks=[callback], root=root)
    trainer.run(Scripted(), numbers(4), numbers(4))
    trainer.test(trainer.model, numbers(4))
    with pytest.raises(ZeroDivisionError):
        train(root, "failing", model=Scripted(lambda *unused: 1 / 0), data=numbers(4), callbacks=[callback])
    return milepost.open(root)["a"], errors


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_allows_what_the_manual_says_and_the_error_names_it(tried, hook):
    run, errors = tried
    allowed, default = DOCUMENTED[hook]
    says = {"step": "on_step only", "epoch": "on_epoch only", "nothing": "no logging"}.get(allowed)
    for way in WAYS:
        if way in allowed:
            assert set(run.curve(f"{hook}.{way}").values) == {1}
        else:
            assert errors[hook, way].endswith(f"in {hook}, which allows {says}")
    if allowed == "nothing":
        assert (hook, "bare") in errors
    else:
        assert run.curve(f"{hook}.bare").steps.tolist() == run.curve(f"{hook}.{default}").steps.tolist()


class Gradients(milepost.Callback):
    def on_after_backward(self, model, iteration=0, accum_iter=0):
        self.log(f"after_backward/{accum_iter}", model.net.weight.grad)

    def on_before_zero_grad(self, model, iteration=0):
        self.log_dict({"gradient": model.net.weight.grad, "weight": model.weight})


def test_the_gradient_hooks_see_each_pass_and_the_whole_step_also_after_a_resume(tmp_path):
    for last in (1, 2):
        run = train(
            tmp_path, model=Scripted(), data=numbers(8), callbacks=[Gradients()], grad_accum_rounds=2, max_iter=last
        )
    assert points(run, "after_backward/0") == [(1, -0.5), (2, -0.5)]
    assert points(run, "after_backward/1") == points(run, "gradient") == [(1, -1), (2, -1)]
    assert points(run, "weight") == [(1, 1), (2, 2)]


class Endings(milepost.Callback):
    def __init__(self):
        self.heard = []

    def on_exception(self, model, exception, iteration=0):
        self.heard.append((exception, iteration, model.weight))
        model.net.weight.data.fill_(100)
        raise RuntimeError("the hook's own")

    def on_app_end(self, model, iteration=0):
        self.heard.append("end")


def interrupt(model, x, step):
    if step == 3:
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("training", "stop", "raised", "weight"),
    [
        (None, 3, SystemExit, 3),
        (interrupt, None, SystemExit, 3),
        (lambda model, x, step: 1 / (3 - step), None, ZeroDivisionError, 2),
    ],
    ids=["SIGTERM", "Ctrl-C", "error"],
)
def test_on_exception_hears_why_training_ends_and_changes_nothing(tmp_path, caplog, training, stop, raised, weight):
    first, second = Endings(), Endings()
    with pytest.raises(raised) as ending:
        train(tmp_path, model=Scripted(training), data=numbers(8), callbacks=[first, second, StopAt(stop)])
    assert first.heard == [(ending.value, 3, weight), "end"]
    assert len(second.heard) == 2 and "the hook's own" in caplog.text

    model = Scripted()
    last = Endings()
    train(tmp_path, model=model, data=numbers(8), callbacks=[last, Endings()])
    assert model.weight == 6 and last.heard == ["end"]


def test_a_hook_with_lightnings_arguments_is_refused_at_once(tmp_path):
    class Ported(milepost.Callback):
        def on_exception(self, trainer, pl_module, exception): ...

    with pytest.raises(UsageError, match=r"on_exception must take .*self, model, exception, iteration=0"):
        milepost.Trainer(root=tmp_path, callbacks=[Ported()])
