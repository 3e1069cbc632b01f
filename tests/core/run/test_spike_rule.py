import math
from collections import deque

import numpy as np
import pytest

from milepost.core.run.guarding.rule import WINDOW, Finding, judge

STEPS = np.arange(2000)
HEALTHY = {
    "gaussian": lambda rng: rng.normal(size=2000),
    "one sample's squared error": lambda rng: rng.normal(size=2000) ** 2,
    "log-normal": lambda rng: rng.lognormal(size=2000),
    "heavy on both sides": lambda rng: rng.standard_t(3, size=2000),
    "a random walk": lambda rng: rng.normal(size=2000).cumsum(),
    "falling to zero": lambda rng: np.float32(0.9**STEPS * rng.lognormal(sigma=0.5, size=2000)),
    "growing": lambda rng: 1.01**STEPS * rng.lognormal(sigma=0.1, size=2000),
    "constant": lambda rng: np.full(2000, 0.7),
    "stairs": lambda rng: 1.0 + STEPS // 300,
    "rare counts": lambda rng: rng.poisson(0.05, size=2000),
    "a hinge that is mostly zero": lambda rng: np.maximum(0, rng.normal(-1.5, size=2000)),
    "one high step in five": lambda rng: np.where(STEPS % 5 == 4, 100, 1) * rng.normal(1, 0.05, size=2000),
    "one low step in five": lambda rng: np.where(STEPS % 5 == 4, 1, 100) * rng.normal(1, 0.05, size=2000),
    "a plateau with a small jump": lambda rng: 2.3 + 0.2 * (STEPS > 500) + rng.normal(0, 1e-6, size=2000),
}
SCALES_AND_OFFSETS = [(1, 0), (1e-20, 0), (1e20, 0), (1, -5), (1, 5)]


def spikes(curve):
    history = deque(maxlen=WINDOW)
    found = []
    for index, value in enumerate(map(float, curve)):
        if judge(value, history):
            found.append(index)
        history.append(value)
    return found


def language_model_loss():
    return 2.5 + 8 * np.exp(-STEPS / 20) + np.random.default_rng(0).normal(0, 0.1, size=2000)


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_curve_has_no_spike_at_any_scale_or_offset(kind):
    for seed, (scale, offset) in enumerate(SCALES_AND_OFFSETS):
        curve = HEALTHY[kind](np.random.default_rng(seed)).astype(float)
        assert spikes(curve * scale + offset) == []


@pytest.mark.parametrize(("scale", "offset"), SCALES_AND_OFFSETS)
@pytest.mark.parametrize("step", [150, 250, 1500])  # At the first two, the window still holds losses above 8.
def test_a_jump_from_2_5_to_8_is_a_spike_at_any_scale_or_offset(step, scale, offset):
    curve = language_model_loss()
    curve[step] = 8
    assert spikes(curve * scale + offset) == [step]


@pytest.mark.parametrize("step", [10, 15, 20])
def test_ten_times_the_usual_loss_is_a_spike_early_in_a_quiet_run(step):
    curve = language_model_loss()
    curve[step] *= 10
    assert spikes(curve) == [step]


@pytest.mark.parametrize("kind", [kind for kind in HEALTHY if kind != "falling to zero"])
def test_a_gross_glitch_is_a_spike_on_any_curve(kind):
    curve = HEALTHY[kind](np.random.default_rng(0)).astype(float)
    curve[400] = 1e4 * curve[:400].max()
    assert spikes(curve) == [400]


def test_a_fast_descent_does_not_hide_a_return_to_earlier_losses():
    curve = 0.95 ** STEPS[:300] * np.random.default_rng(0).lognormal(sigma=0.1, size=300)
    curve[250] = curve[100]
    assert spikes(curve) == [250]


def test_a_lasting_jump_is_one_spike():
    assert spikes(language_model_loss() + 100 * (STEPS >= 500)) == [500]


def test_a_spike_that_recurs_within_the_window_has_become_usual_but_hides_no_gross_glitch():
    curve = language_model_loss()
    curve[500::100] = 100
    curve[1050] = 1e6
    assert spikes(curve) == [500, 1050]


def test_of_long_phases_only_the_first_return_is_a_spike():
    assert spikes(np.where(STEPS // 50 % 2, 1, 100) * np.random.default_rng(0).normal(1, 0.05, size=2000)) == [100]


def test_a_fall_is_no_spike():
    curve = language_model_loss()
    curve[500] = -1e9
    assert spikes(curve) == []


def test_nothing_finite_is_a_spike_without_a_scale_to_judge_it_by():
    assert judge(1e30, []) is None
    assert judge(1e30, [1.0] * 9) is None
    assert judge(1e30, [0.0] * WINDOW) is None
    assert judge(1e30, [1.0] * 10) == Finding("spike", 1.0)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_bad_from_the_first_step(value):
    assert judge(value, []) == Finding("non-finite", None)
    assert judge(value, [3.0, 1.0, 2.0]) == Finding("non-finite", 2.0)


def test_the_extremes_of_a_float_do_not_overflow():
    assert judge(1e308, [5e-324] * 19 + [1e300]) == Finding("spike", 5e-324)
    assert judge(1.7e308, [-1e308, 1e308] * 10) is None
