"""The maths of post-hoc EMA (Karras et al. 2024): power profiles, and the mix of some that comes nearest another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from milepost.core.errors import UsageError
from milepost.core.store.journal.blocks import Floats

MAX_SIGMA_REL = 0.2886  # γ = 0, the plain mean of all steps, has 12^−½.
MIN_SIGMA_REL = 1e-4
_RCOND = 1e-10  # Finer differences between profiles would only magnify the rounding of float32 weights.


class Profile(NamedTuple):
    """After `n` updates, a power EMA weighs the weights of time τ by τ^γ."""

    n: int
    gamma: float


def gamma_of(sigma_rel: float) -> float:
    """The largest root of σ_rel² = (γ+1) / ((γ+2)²(γ+3))."""
    if not MIN_SIGMA_REL <= sigma_rel <= MAX_SIGMA_REL:
        raise UsageError(f"sigma_rel must lie between {MIN_SIGMA_REL:g} and {MAX_SIGMA_REL:g}, not {sigma_rel:g}")
    inverse = sigma_rel**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


def sigma_rel_of(gamma: float) -> float:
    return math.sqrt((gamma + 1) / ((gamma + 2) ** 2 * (gamma + 3)))


def mixing_weights(stored: Sequence[Profile], wanted: Profile) -> Floats:
    """By least squares, normalised to sum to 1."""
    gram = _inner_products(stored, stored)
    target = _inner_products(stored, [wanted])[:, 0]
    norms = np.sqrt(gram.diagonal())
    weights = np.linalg.lstsq(gram / np.outer(norms, norms), target / norms, rcond=_RCOND)[0] / norms
    return np.asarray(weights / weights.sum())


def profile_error(stored: Sequence[Profile], weights: Floats, wanted: Profile) -> float:
    """The distance of the mixed profile from the wanted one, relative to the wanted one's norm."""
    profiles = [*stored, wanted]
    signed = np.append(weights, -1)
    gram = _inner_products(profiles, profiles)
    return math.sqrt(max(signed @ gram @ signed, 0) / gram[-1, -1])


def _inner_products(rows: Sequence[Profile], columns: Sequence[Profile]) -> Floats:
    t_a, gamma_a = np.array(rows, dtype=np.float64).T[:, :, None]
    t_b, gamma_b = np.array(columns, dtype=np.float64).T[:, None, :]
    ratio = (t_a / t_b) ** np.where(t_a < t_b, gamma_b, -gamma_a)
    return np.asarray((gamma_a + 1) * (gamma_b + 1) * ratio / ((gamma_a + gamma_b + 1) * np.maximum(t_a, t_b)))
