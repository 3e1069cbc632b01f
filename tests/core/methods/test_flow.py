import pytest
import torch

from milepost import FlowMatching
from tests.support.denoisers import DEVIATION, MEAN, ExactDenoiser, gaussian_batch, small_method


def exact_velocity(z, t):
    variance = (1 - t) ** 2 * DEVIATION**2 + t**2
    return -MEAN + (t - (1 - t) * DEVIATION**2) * (z - (1 - t) * MEAN) / variance


@pytest.mark.parametrize(("log_sigma", "least"), [(0.0, 1.5610), (1.0986123, 1.0622)])  # t = ½ and ¾: s² / S_t².
def test_exact_denoiser_has_the_least_velocity_loss(log_sigma, least):
    method = small_method(FlowMatching, log_sigma_mean=log_sigma, log_sigma_std=0)
    method.net = ExactDenoiser()
    losses, _ = method.training_step(gaussian_batch(8000), 1)
    assert losses["total_loss"].item() == pytest.approx(least, rel=0.006)


def test_sampler_takes_even_euler_steps_in_time_along_the_velocity():
    noise = torch.randn(2, 1, 8, 8, dtype=torch.float64)
    times = torch.linspace(80 / 81, 0, 9, dtype=torch.float64)
    z = times[0] * noise
    for t, step in zip(times, times.diff(), strict=False):
        z = z + step * exact_velocity(z, t)
    torch.testing.assert_close(small_method(FlowMatching).run_sampler(ExactDenoiser(), noise, None, None), z)


def test_shift_multiplies_the_levels_of_even_steps_and_keeps_the_start():
    assert small_method(FlowMatching, sample_shift=3).sample_sigmas(2) == pytest.approx([80, 3 * 40 / 43])


def test_uniform_times_are_even_within_the_range():
    sigma = small_method(FlowMatching, sigma_distribution="uniform_time").draw_sigma(torch.empty(50_000))
    shares = torch.linspace(0, 1, 11)
    expected = 0.002 / 1.002 + shares * (80 / 81 - 0.002 / 1.002)
    torch.testing.assert_close((sigma / (1 + sigma)).quantile(shares), expected, atol=0.006, rtol=0)
