"""The distributions that training draws its noise levels from."""

from typing import Literal

import torch
from torch import Tensor

from milepost.core.networks.sampling import RHO, SigmaRange, flow_sigma, flow_time

SigmaDistribution = Literal["lognormal", "polynomial", "loguniform", "uniform", "uniform_time"]
_RUNGS = 1000


def draw_sigmas(
    x: Tensor, distribution: SigmaDistribution, sigma_range: SigmaRange, log_mean: float, log_std: float
) -> Tensor:
    """A noise level for each image of `x`. Only `lognormal` has the two parameters."""
    shape = (len(x), 1, 1, 1)
    bottom, top = sigma_range
    if distribution == "lognormal":
        sigma = (log_mean + log_std * torch.randn(shape, device=x.device)).exp()
    elif distribution == "polynomial":
        # A rung of the samplers' ladder. As in FastGen, the two lowest and the highest are left out.
        height = torch.randint(2, _RUNGS - 1, shape, device=x.device) / (_RUNGS - 1)
        sigma = ((1 - height) * bottom ** (1 / RHO) + height * top ** (1 / RHO)) ** RHO
    elif distribution == "loguniform":
        sigma = bottom * (top / bottom) ** torch.rand(shape, device=x.device)
    elif distribution == "uniform_time":
        first = flow_time(bottom)
        last = flow_time(top)
        sigma = flow_sigma(first + (last - first) * torch.rand(shape, device=x.device))
    else:
        sigma = bottom + (top - bottom) * torch.rand(shape, device=x.device)
    return sigma.clamp(bottom, top)
