import re
from pathlib import Path

import pytest

import milepost
from milepost.core.errors import UsageError
from milepost.core.training.hooks.callback import HOOK_LEVELS
from tests.support.counting import Scripted, numbers

HOOKS = [name for name in vars(milepost.Callback) if name.startswith("on_")]
# Each row of the manual's table: the hook, what it allows, and what a bare `self.log` means.
MANUAL = (Path(__file__).parents[3] / "docs" / "callbacks.md").read_text()
DOCUMENTED = {
    hook: rest for hook, *rest in re.findall(r"^\| `(on_\w+)\(.*?\| (.+?) \| (.*?) ?\|", MANUAL, re.MULTILINE)
}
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
