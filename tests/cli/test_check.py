"""`milepost check` on real scripts. Each launch is a new interpreter, so there are few."""

import subprocess
import sys

import pytest

from tests.support.processes import PROJECT

pytestmark = pytest.mark.usefixtures("quick_interpreters")

SCRIPT = """
import os, sys, torch, milepost
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(40, 4), 8, shuffle=True)
rate = 0.1
with milepost.start("a", state={"model": model}, mongo=os.environ.get("MONGO")) as run:
    assert run.replaying
    for epoch in run.epochs(int(sys.argv[1])):
        for x in run.batches(loader):
            loss = (model(x) - 1).square().mean()
            model.bias.data -= rate * torch.autograd.grad(loss, model.bias)[0]
            run.log({"loss": loss + (os.getpid() if "entropy" in sys.argv else 0)})
        rate /= 2 if "unsaved" in sys.argv else 1
open("after the loop", "w")
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(*command):
        words = [sys.executable, "-m", "milepost", "check", "--", *command]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False, timeout=300)
        assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
        return done.returncode, done.stdout + done.stderr

    return run


def test_a_short_exact_script_passes_and_leaves_nothing_anywhere(check, mongo_url, monkeypatch):
    import pymongo

    monkeypatch.setenv("MONGO", mongo_url)
    code, said = check(sys.executable, "train.py", "1")
    assert (code, said.splitlines()[-1]) == (0, "exact: a resume gives the bits of an unbroken run")
    with pymongo.MongoClient(mongo_url) as client:
        assert client.get_database().list_collection_names() == []


@pytest.mark.early
def test_state_that_only_an_epochs_end_changes_is_found(check):
    code, said = check(sys.executable, "train.py", "1000000", "unsaved")
    assert code == 1
    assert "resumed it from step 7: step 8 differs in state['model'] (bias); step 9 differs in the curve 'loss'" in said
    assert "state is not saved" in said and "any two launches" not in said


def test_chance_is_told_from_state_that_is_not_saved(check):
    code, said = check(sys.executable, "train.py", "1", "entropy")
    assert code == 1
    assert "differs between any two launches" in said and "state is not saved" not in said


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ([sys.executable, "-c", "1 / 0"], 1, "| ZeroDivisionError"),
        ([sys.executable, "-c", "pass"], 1, "ended without a step"),
        (["no-such-program"], 2, "cannot run 'no-such-program'"),
    ],
)
def test_a_command_that_does_not_train_is_named(check, command, code, words):
    done = check(*command)
    assert (done[0], words in done[1]) == (code, True), done


@pytest.mark.soak
@pytest.mark.parametrize(
    "command",
    [
        [PROJECT / "experiments/dmd2.py", "with", "tiny"],
        ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", PROJECT / "examples/with_accelerate.py"],
    ],
    ids=["an experiment with a teacher", "two ranks"],
)
def test_other_ways_in_pass(check, command):
    code, said = check(sys.executable, *command)
    assert code == 0, said
