"""Noise levels, and the samplers that go down them from unit-normal noise to images."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Annotated, TypeVar

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from milepost.core.errors import UsageError
from milepost.core.training.config import PositiveFloat

SigmaRange = tuple[float, float]
SIGMA_RANGE = (0.002, 80.0)
RHO = 7

Denoise = Callable[[Tensor, float, Tensor | None], Tensor]
Level = TypeVar("Level", float, Tensor)


def _falling(sigmas: tuple[float, ...]) -> tuple[float, ...]:
    if any(lower >= sigma for sigma, lower in pairwise(sigmas)):
        raise ValueError("each noise level must be below the one before")
    return sigmas


# A config key for the levels that a sampler calls the network at. They do not end in 0, where it is never called.
ChosenSigmas = Annotated[tuple[PositiveFloat, ...], Field(max_length=100_000), AfterValidator(_falling)]


def check_in_range(key: str, sigmas: Sequence[float], sigma_range: SigmaRange) -> None:
    bottom, top = sigma_range
    for sigma in sigmas:
        if not bottom <= sigma <= top:
            raise UsageError(
                f"{key} has the noise level {sigma}, but the network knows only those from {bottom} to {top}",
                keys=[key],
            )


def sigma_ladder(steps: int, sigma_range: SigmaRange = SIGMA_RANGE) -> list[float]:
    """`steps` noise levels from the top of the range to its bottom, evenly spaced in σ^(1/ρ)."""
    _check_steps(steps)
    bottom, top = (sigma ** (1 / RHO) for sigma in sigma_range)
    return [sigma_range[1], *((top + (bottom - top) * index / (steps - 1)) ** RHO for index in range(1, steps))]


def flow_time(sigma: Level) -> Level:
    """The t at which a flow's z = (1 − t)·x + t·ε is a multiple of x + σ·ε."""
    return sigma / (1 + sigma)


def flow_sigma(time: Level) -> Level:
    return time / (1 - time)


def student_sigmas(steps: int, sigma_range: SigmaRange, chosen: Sequence[float] = ()) -> list[float]:
    """The noise levels at which a few-step student is called: the chosen ones, then a ladder from the last of them."""
    _check_steps(steps)
    bottom, top = sigma_range
    *first, last = chosen[:steps] or [top]
    # At the ladder's lowest level the student would have nothing left to do.
    return first + sigma_ladder(steps - len(first) + 1, (bottom, last))[:-1]


def guide(conditional: Tensor, unconditional: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance: scale 0 ignores the label, 1 is no guidance, and more exaggerates the label."""
    return unconditional + scale * (conditional - unconditional)


def heun_sample(denoise: Denoise, noise: Tensor, labels: Tensor | None, sigmas: Sequence[float]) -> Tensor:
    """Solve dx/dσ = (x − D(x, σ)) / σ down n noise levels and on to 0, in 2n − 1 evaluations."""
    x = noise * sigmas[0]
    for sigma, lower in pairwise(sigmas):
        slope = (x - denoise(x, sigma, labels)) / sigma
        euler = x + (lower - sigma) * slope
        x = x + (lower - sigma) * (slope + (euler - denoise(euler, lower, labels)) / lower) / 2
    return denoise(x, sigmas[-1], labels)  # An Euler step to σ = 0 lands on D itself.


def euler_sample(denoise: Denoise, noise: Tensor, labels: Tensor | None, sigmas: Sequence[float]) -> Tensor:
    """The same equation in n evaluations. These are also Euler's steps in a flow's time, with z = (1 − t)·x."""
    x = noise * sigmas[0]
    for sigma, lower in pairwise([*sigmas, 0]):
        denoised = denoise(x, sigma, labels)
        x = denoised + lower / sigma * (x - denoised)
    return x


def student_sample(denoise: Denoise, noise: Tensor, labels: Tensor | None, sigmas: Sequence[float]) -> Tensor:
    """Jump to an image; for each further step, noise it again to a lower level and jump again."""
    first, *rest = sigmas
    x = denoise(noise * first, first, labels)
    for sigma in rest:
        x = denoise(x + sigma * torch.randn_like(x), sigma, labels)
    return x


def _check_steps(steps: int) -> None:
    if steps < 1:
        raise UsageError(f"a sampler needs at least 1 step, not {steps}")
