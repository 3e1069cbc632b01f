import pytest

import milepost


@pytest.fixture
def runs(tmp_path):
    return lambda: milepost.open(tmp_path / "runs")
