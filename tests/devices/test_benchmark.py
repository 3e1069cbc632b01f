"""The GPU's benchmark, at a size that measures nothing, so that it cannot rot where there is no GPU."""

import milepost
from benchmarks import gpu


def test_every_contender_does_its_work(tmp_path, device):
    rows = [gpu.saving(device, tmp_path, width=2, rounds=1), gpu.logging(device, tmp_path, steps=3, rounds=1)]
    assert all(gpu.FLOOR in row.figures for row in rows)
    runs = milepost.open(tmp_path)
    assert len(milepost.load_checkpoint(runs["saving"].checkpoints[-1].path)["net"]) == gpu.TENSORS
    assert runs["logging"].curve("metric/0").steps.tolist() == [1, 2, 3]
