import math

import numpy as np
import pytest
import torch

from milepost.core.errors import UsageError
from milepost.core.networks.sampling import heun_sample, sigma_ladder, student_sample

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
        (heun_sample(gaussian_denoiser, noise, None, steps) - gaussian_flow(80 * noise, 80)).abs().max()
        for steps in (64, 128)
    )
    assert fine < 1e-3
    assert coarse / fine == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(("steps", "evaluations"), [(1, 1), (10, 19)])
def test_heun_evaluates_twice_a_step_except_on_the_last(steps, evaluations):
    seen = []
    heun_sample(lambda x, sigma, labels: seen.append(sigma) or x, torch.zeros(1), None, steps)
    assert len(seen) == evaluations


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_perfect_student_draws_the_data_in_any_number_of_steps(steps):
    torch.manual_seed(0)
    samples = student_sample(gaussian_flow, torch.randn(50_000), None, steps)
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((MEAN, STD), abs=0.01)


@pytest.mark.parametrize("sampler", [heun_sample, student_sample])
def test_zero_steps_are_refused(sampler):
    with pytest.raises(UsageError, match="at least 1 step"):
        sampler(gaussian_denoiser, torch.zeros(1), None, 0)
