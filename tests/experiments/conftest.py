import shutil

import pytest

import milepost
from tests.support.processes import Process


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The runs `dmd2` and `consistency` of `tiny`, never stopped, and their teacher. Only to be read."""
    folder = tmp_path_factory.mktemp("unbroken")
    for name in ("dmd2", "consistency"):
        Process(f"experiments/{name}.py", "with", "tiny", f"name={name}", cwd=folder).expect()
    return milepost.open(folder / "runs")


@pytest.fixture
def runs(unbroken, tmp_path):
    """This test's root, which starts as a copy of `unbroken`."""
    shutil.copytree(unbroken.path, tmp_path / "runs")
    return milepost.open(tmp_path / "runs")
