import itertools

import pytest

from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.write import write_checkpoint


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    """Writes a state to a new file, always through the same held buffers."""
    folder, numbers, snapshotter = tmp_path_factory.mktemp("checkpoints"), itertools.count(), Snapshotter()

    def save(state, **meta):
        path = folder / f"{next(numbers)}.h5"
        write_checkpoint(path, snapshotter.take(state), meta)
        return path

    return save
