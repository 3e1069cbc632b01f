import math

import numpy as np
import pytest
import torch

from milepost.core.errors import UsageError
from milepost.core.methods.consistency import Consistency
from milepost.core.methods.edm import EDM
from milepost.core.networks.sampling import SIGMA_RANGE, heun_sample, sigma_ladder, student_sample, student_sigmas
from tests.support.denoisers import record_calls, small_method

MEAN, STD = 0.3, 0.5


def gaussian_denoiser(x, sigma, labels):
    return MEAN + STD**2 / (STD**2 + sigma**2) * (x - MEAN)


def gaussian_flow(x, sigma, labels=None):
    """Where the ODE takes x by σ = 0, for data that are N(MEAN, STD²)."""
    return MEAN + (x - MEAN) * STD / math.hypot(STD, sigma)


def test_ladder_is_even_in_the_seventh_root():
    np.testing.assert_allclose(sigma_ladder(18), np.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), 18) ** 7)
    assert sigma_ladder(1) == [80]


def test_heun_converges_to_the_exact_flow_at_second_order():
    noise = torch.linspace(-2, 2, 9, dtype=torch.float64)
    coarse, fine = (
        (heun_sample(gaussian_denoiser, noise, None, sigma_ladder(steps)) - gaussian_flow(80 * noise, 80)).abs().max()
        for steps in (64, 128)
    )
    assert fine < 1e-3
    assert coarse / fine == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(("steps", "evaluations"), [(1, 1), (10, 19)])
def test_heun_evaluates_twice_a_step_except_on_the_last(steps, evaluations):
    seen = []
    heun_sample(lambda x, sigma, labels: seen.append(sigma) or x, torch.zeros(1), None, sigma_ladder(steps))
    assert len(seen) == evaluations


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_perfect_student_draws_the_data_in_any_number_of_steps(steps):
    torch.manual_seed(0)
    samples = student_sample(gaussian_flow, torch.randn(50_000), None, student_sigmas(steps, SIGMA_RANGE))
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((MEAN, STD), abs=0.01)


@pytest.mark.parametrize("levels", [sigma_ladder, student_sigmas])
def test_zero_steps_are_refused(levels):
    with pytest.raises(UsageError, match="at least 1 step"):
        levels(0, SIGMA_RANGE)


def test_a_student_takes_its_first_chosen_levels_and_then_a_ladder():
    method = small_method(Consistency, student_sample_sigmas=[40, 0.8])
    assert (method.sample_sigmas(1), method.sample_sigmas()) == ([40], [40, 0.8])
    assert method.sample_sigmas(3) == pytest.approx([40, 0.8, ((0.8 ** (1 / 7) + 0.002 ** (1 / 7)) / 2) ** 7])
    longer = small_method(Consistency, student_sample_sigmas=[40, 0.8], student_sample_steps=3)
    assert longer.sample_sigmas() == method.sample_sigmas(3)


@pytest.mark.parametrize(("steps", "levels"), [(None, [40, 2, 2, 0.1, 0.1]), (2, [80, 0.002, 0.002])])
def test_edm_goes_down_its_chosen_levels_unless_asked_for_another_number(steps, levels):
    method = small_method(EDM, sample_sigmas=[40, 2, 0.1])
    calls = record_calls(method.net)
    method.sample(method.net, torch.randn(1, 1, 8, 8), None, steps)
    assert [arguments[1] for arguments, _ in calls] == pytest.approx(levels)


@pytest.mark.parametrize(("method", "key"), [(EDM, "sample_sigmas"), (Consistency, "student_sample_sigmas")])
@pytest.mark.parametrize("levels", [[1, 2], [2, 2], [80, 0], [81], [1, 0.001], [math.nan], 5])
def test_levels_that_do_not_fall_within_the_range_are_refused(method, key, levels):
    with pytest.raises(UsageError, match=key):
        small_method(method, **{key: levels})


def test_more_levels_than_steps_are_refused():
    with pytest.raises(UsageError, match="3 levels"):
        small_method(Consistency, student_sample_sigmas=[3, 2, 1], student_sample_steps=2)
