import pytest

import milepost


@pytest.fixture
def logged(tmp_path):
    """Makes a finished run from a list of values for each metric, in which None skips a step."""

    def make(name, curves, **options):
        with milepost.start(name, root=tmp_path, **options) as writer:
            for step in writer.steps(max(map(len, curves.values()))):
                writer.log({key: values[step - 1] for key, values in curves.items() if values[step - 1] is not None})
        return milepost.open(tmp_path)[name]

    return make
