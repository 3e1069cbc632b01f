"""Samplers that turn unit-normal noise into images, given a denoiser."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from milepost.core.errors import UsageError

SigmaRange = tuple[float, float]
SIGMA_RANGE = (0.002, 80.0)
RHO = 7

Denoise = Callable[[Tensor, float, Tensor | None], Tensor]


def sigma_ladder(steps: int, sigma_range: SigmaRange = SIGMA_RANGE) -> list[float]:
    """`steps` noise levels from the top of the range to its bottom, evenly spaced in σ^(1/ρ)."""
    _check_steps(steps)
    bottom, top = (sigma ** (1 / RHO) for sigma in sigma_range)
    return [sigma_range[1], *((top + (bottom - top) * index / (steps - 1)) ** RHO for index in range(1, steps))]


def student_sigmas(steps: int, sigma_range: SigmaRange) -> list[float]:
    """The noise levels at which a few-step student is called. At the lowest it would have nothing left to do."""
    _check_steps(steps)
    return sigma_ladder(steps + 1, sigma_range)[:-1]


def guide(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance: scale 0 ignores the label, 1 is no guidance, and more exaggerates the label."""
    return unconditional + scale * (conditional - unconditional)


def heun_sample(
    denoise: Denoise, noise: Tensor, labels: Tensor | None, steps: int, sigma_range: SigmaRange = SIGMA_RANGE
) -> Tensor:
    """Solve dx/dσ = (x − D(x, σ)) / σ down the ladder and on to 0, in 2·steps − 1 evaluations."""
    sigmas = sigma_ladder(steps, sigma_range)
    x = noise * sigmas[0]
    for sigma, lower in pairwise(sigmas):
        slope = (x - denoise(x, sigma, labels)) / sigma
        euler = x + (lower - sigma) * slope
        x = x + (lower - sigma) * (slope + (euler - denoise(euler, lower, labels)) / lower) / 2
    return denoise(x, sigmas[-1], labels)  # An Euler step to σ = 0 lands on D itself.


def student_sample(
    denoise: Denoise, noise: Tensor, labels: Tensor | None, steps: int, sigma_range: SigmaRange = SIGMA_RANGE
) -> Tensor:
    """Jump to an image; for each further step, noise it again to a lower level and jump again."""
    first, *rest = student_sigmas(steps, sigma_range)
    x = denoise(noise * first, first, labels)
    for sigma in rest:
        x = denoise(x + sigma * torch.randn_like(x), sigma, labels)
    return x


def _check_steps(steps: int) -> None:
    if steps < 1:
        raise UsageError(f"a sampler needs at least 1 step, not {steps}")
