import os

import pytest

import milepost
from tests.support.processes import PROJECT


@pytest.fixture
def runs(tmp_path):
    return lambda: milepost.open(tmp_path / "runs")


@pytest.fixture(autouse=True)
def _project_on_path(monkeypatch):
    """The training scripts import `tests.support`, also when `milepost check` or torchrun starts them."""
    monkeypatch.setenv("PYTHONPATH", str(PROJECT), prepend=os.pathsep)
