"""The commands that are shown for a run that is no longer where, or what, it was launched as."""

import shlex
import signal

import pytest

import milepost
from milepost.analysis.pages.advice import resume_advice

SCRIPT = """
import os, sys, milepost
from milepost import wandb

if sys.argv[1] == "wandb":
    run = wandb.init(name="a")
    run.log({"loss": 1})
else:
    run = milepost.start(sys.argv[1].removeprefix("--name="), state={"values": milepost.Values(total=0)})
    for step in run.steps(2):
        run.log({"loss": 1})
    run.wait()
if not run.resumed:
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("argument", ["--name=a", "wandb"])
def test_the_resume_command_finds_a_run_that_was_renamed_and_moved(launch, tmp_path, argument):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch(tmp_path / "train.py", argument).expect(-signal.SIGKILL)
    launch("src/milepost/__main__.py", "mv", "a", "b").expect()
    root = (tmp_path / "runs").rename(tmp_path / "moved")
    words = shlex.split(resume_advice(milepost.open(root)["b"]).command.partition(" && ")[2])
    variables = dict(word.split("=") for word in words if word[0].isupper())
    launch(*words[len(variables) + 1 :], env=variables).expect()
    assert {name: len(run.attempts) for name, run in milepost.open(root).items()} == {"b": 2}
    assert not (tmp_path / "runs").exists()
