import numpy as np
import pytest

from milepost.analysis.scoring.ema_profiles import Profile, gamma_of, mixing_weights, profile_error, sigma_rel_of

STORED = [Profile(step, gamma_of(length)) for step in (500, 1000) for length in (0.05, 0.10)]


@pytest.mark.parametrize(("sigma_rel", "gamma"), [(0.01, 96.99), (0.05, 16.97), (0.10, 6.94)])
def test_lengths_and_exponents_are_those_of_the_paper(sigma_rel, gamma):
    assert gamma_of(sigma_rel) == pytest.approx(gamma, abs=0.005)
    assert sigma_rel_of(gamma_of(sigma_rel)) == pytest.approx(sigma_rel)


def test_the_mix_has_the_reference_weights():
    weights = mixing_weights(STORED, Profile(1000, gamma_of(0.075)))
    assert weights == pytest.approx([0.000136, -0.002427, 0.342969, 0.659322], abs=5e-7)


def test_a_profile_that_is_stored_twice_is_shared():
    assert mixing_weights([*STORED, STORED[-1]], STORED[-1]) == pytest.approx([0, 0, 0, 0.5, 0.5], abs=1e-9)


def test_the_error_agrees_with_numerical_integration():
    wanted, times = Profile(1000, gamma_of(0.15)), np.arange(0.005, 1000, 0.01)
    weights = mixing_weights(STORED, wanted)

    def density(n, gamma):
        return (times < n) * (gamma + 1) * (times / n) ** gamma / n

    missed = sum(weight * density(*one) for weight, one in zip(weights, STORED, strict=True)) - density(*wanted)
    expected = np.linalg.norm(missed) / np.linalg.norm(density(*wanted))
    assert profile_error(STORED, weights, wanted) == pytest.approx(expected, rel=1e-4)
