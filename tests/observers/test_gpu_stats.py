from types import SimpleNamespace

import psutil
import pytest
from torch import nn

from milepost.observers.gpu_stats import GPUStatsCallback
from tests.support.by_hand import end_step, logged_by


@pytest.mark.parametrize(("every_n", "logging_iter", "readings"), [(None, None, 2), (None, 50, 4), (20, 50, 10)])
def test_process_memory_is_read_at_the_cadence(every_n, logging_iter, readings):
    model, callback = SimpleNamespace(net=nn.Linear(1, 1)), GPUStatsCallback(every_n)
    callback.config = logging_iter and SimpleNamespace(trainer=SimpleNamespace(logging_iter=logging_iter))
    points = logged_by(callback)
    for step in range(1, 201):
        end_step(callback, model, step)
    resident = pytest.approx(psutil.Process().memory_info().rss / 2**30, rel=0.05)
    assert points == {"system/process_memory_gib": [resident] * readings}
