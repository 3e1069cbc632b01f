import shutil

import pytest

import milepost
from tests.support.processes import Process
from tests.support.shared import made_once


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The runs `dmd2` and `consistency` of `tiny`, never stopped, and their teacher. Only to be read."""

    def train(folder):
        for name in ("dmd2", "consistency"):
            Process(f"experiments/{name}.py", "with", "tiny", f"name={name}", cwd=folder).expect()

    return milepost.open(made_once(tmp_path_factory, "unbroken", train) / "runs")


@pytest.fixture
def runs(unbroken, tmp_path):
    """This test's root, which starts as a copy of `unbroken`."""
    shutil.copytree(unbroken.path, tmp_path / "runs")
    return milepost.open(tmp_path / "runs")
