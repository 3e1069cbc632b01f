import math

import pytest
import torch

from milepost.core.methods.dmd2 import DMD2
from tests.support.denoisers import small_method

ROOTS = 0.002 ** (1 / 7), 80 ** (1 / 7)
SHARE_BELOW = {
    "lognormal": lambda sigma: torch.special.ndtr((sigma.log() + 1.2) / 1.2),
    "polynomial": lambda sigma: (sigma ** (1 / 7) - ROOTS[0]) / (ROOTS[1] - ROOTS[0]),
    "loguniform": lambda sigma: (sigma / 0.002).log() / math.log(40_000),
    "uniform": lambda sigma: sigma / 80,
}


@pytest.mark.parametrize("name", SHARE_BELOW)
def test_draws_follow_their_distribution(name):
    sigma = small_method(DMD2, sigma_distribution=name).draw_sigma(torch.zeros(50_000))
    assert sigma.shape == (50_000, 1, 1, 1)
    shares = SHARE_BELOW[name](sigma.flatten().sort().values)
    torch.testing.assert_close(shares, torch.linspace(0, 1, 50_000), atol=0.01, rtol=0)
