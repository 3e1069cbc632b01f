import numpy as np

from milepost.core.store.journal.blocks import Points
from milepost.core.store.journal.thinning import thin
from milepost.observers.outlets.mongo.overview import MAX_POINTS, Outline


def spiky(size):
    values = np.random.default_rng(0).normal(size=size)
    spikes = np.arange(777, size, 5003)
    values[spikes] = 100 * (-1.0) ** np.arange(len(spikes))
    return np.arange(1, size + 1), values, spikes


def test_thinning_keeps_ends_spikes_and_non_finite_values():
    steps, values, spikes = spiky(100_000)
    values[[40_000, 60_000]] = np.nan, np.inf
    kept = thin(steps, values, 500)
    assert 300 < len(kept) <= 500
    assert (np.diff(kept) > 0).all()
    assert {0, 99_999, 40_000, 60_000, *spikes} <= set(kept)
    assert thin(steps[:500], values[:500], 500).tolist() == list(range(500))


def test_outline_is_the_same_however_the_points_arrive():
    steps, values, spikes = spiky(100_000)
    points = Points(steps, values.round(1), steps / 2)
    at_once, piecewise = Outline(), Outline()
    at_once.add(points)
    for start in range(0, len(steps), 613):
        piecewise.add(points.take(slice(start, start + 613)))
    assert at_once.points.steps.tolist() == piecewise.points.steps.tolist()
    assert MAX_POINTS / 4 < len(at_once.points.steps) <= MAX_POINTS
    assert {1, 100_000, *steps[spikes]} <= set(at_once.points.steps)
