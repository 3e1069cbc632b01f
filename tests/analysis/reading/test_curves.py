"""Smoothing, thinning and bands."""

import math

import numpy as np
import pytest

from milepost import UsageError
from milepost.analysis.reading.bands import band
from milepost.analysis.reading.curves import Curve

NAN, INF = math.nan, math.inf


def curve(steps, values, axis="step"):
    steps = np.array(steps, np.int64)
    return Curve("m", steps, np.array(values, float), steps + 0.5, steps, axis)


@pytest.mark.parametrize("weight", [0, 0.6, 0.999])
def test_smoothing_is_the_debiased_average_of_the_finite_values(weight):
    values = np.random.default_rng(0).normal(size=300)
    values[[0, 7, 8, 100]] = NAN, INF, NAN, -INF
    expected, average, count = [], 0, 0
    for value in values:
        if math.isfinite(value):
            average, count = weight * average + (1 - weight) * value, count + 1
        expected.append(average / (1 - weight**count) if math.isfinite(value) else value)
    raw = curve(range(300), values)
    np.testing.assert_allclose(raw.smooth(weight).values, expected, rtol=1e-9)
    np.testing.assert_array_equal(raw.values, values)


@pytest.mark.parametrize("weight", [1, -0.1, NAN, 50])
def test_a_weight_out_of_range_is_refused(weight):
    with pytest.raises(UsageError, match="less than 1"):
        curve([1], [1]).smooth(weight)


def test_thinning_keeps_the_ends_and_a_spike_with_their_places(logged):
    values = [1.0] * 500
    values[123] = 9.0
    run = logged("a", {"m": values}, config={"batch_size": 2})
    thin = run.curve("m", "images", max_points=10)
    assert len(run.curve("m")) == 500 and len(thin) <= 10
    assert {(2, 1), (248, 9), (1000, 1)} <= set(zip(thin.x, thin.values, strict=True))


def test_a_band_has_the_statistics_of_each_step():
    values = np.random.default_rng(0).normal(size=(4, 6))
    found = band(curve(range(6), row) for row in values)
    expected = values.mean(0), values.std(0, ddof=1), values.min(0), values.max(0), [4] * 6
    np.testing.assert_allclose([found.mean, found.std, found.low, found.high, found.count], expected)


def test_a_run_that_ended_or_diverged_stops_counting():
    found = band([curve([1, 2, 3, 4], [1, 1, 1, NAN]), curve([1, 2], [3, INF])])
    np.testing.assert_array_equal(found.count, [2, 1, 1, 0])
    np.testing.assert_array_equal(found.mean, [2, 1, 1, NAN])
    np.testing.assert_array_equal(found.std, [math.sqrt(2), NAN, NAN, NAN])


def test_a_band_invents_no_points_for_the_sparser_run():
    dense = curve(range(3, 27, 3), range(3, 27, 3))
    found = band([dense, curve([10, 20], [0, 0]), curve([], [])])
    assert found.x.tolist() == [3, 6, 9, 10, 20, 21, 24]
    assert found.mean.tolist() == [3, 6, 9, 5, 10, 21, 24]
    assert found.count.tolist() == [1, 1, 1, 2, 2, 1, 1]


def test_a_band_needs_points_on_one_axis():
    with pytest.raises(UsageError, match="at least one"):
        band([curve([], [])])
    with pytest.raises(UsageError, match="step and time"):
        band([curve([1], [1]), curve([1], [1], "time")])
