import math
from typing import NamedTuple

import pytest
import torch

import milepost
from milepost.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MILEPOST_ROOT", raising=False)

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def root(tmp_path):
    """Runs `a` and `b`, in which the model's weight is the step."""
    for name in "ab":
        model = torch.nn.Linear(1, 1, bias=False)
        config = {"optimizer": {"lr": 0.25}, "tags": ["first", "try"]}
        with milepost.start(name, root=tmp_path / "store", config=config, state={"model": model}, save_every=2) as run:
            for step in run.steps(4):
                model.weight.data.fill_(step)
                run.log({"loss": 1 / step, "score": math.nan})
    return tmp_path / "store"
