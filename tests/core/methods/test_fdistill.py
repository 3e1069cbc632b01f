import math

import numpy as np
import pytest
import torch

from milepost.core.errors import UsageError
from milepost.core.methods.dmd2 import DMD2
from milepost.core.methods.fdistill import WEIGHTS, FDistill
from tests.support.denoisers import image_batch, record_calls, small_method

SLOPES = {
    "reverse_kl": 0.5,
    "forward_kl": 0.5,
    "jensen_shannon": 0.2353,
    "squared_hellinger": 0.1212,
    "jeffreys": 1,
    "softened_reverse_kl": 0.2647,
    "neyman": 1.2840,
}


@pytest.mark.parametrize("divergence", WEIGHTS)
def test_weighted_score_difference_is_the_slope_of_the_divergence(divergence):
    """Real data are N(0, 1) and the student's N(½, 1), so their scores differ by ½ and ln ρ = ⅛ − y/2."""
    noise, density = (torch.from_numpy(one) for one in np.polynomial.hermite_e.hermegauss(60))
    weights = WEIGHTS[divergence]((1 / 8 - (0.5 + noise) / 2).exp())
    assert float((weights / 2 * density).sum() / density.sum()) == pytest.approx(SLOPES[divergence], abs=5e-5)


def test_ratios_are_clamped_and_divided_by_the_running_mean_of_their_noise_bin():
    method = small_method(FDistill, divergence="forward_kl", ratio_ema_rate=0.75)
    sigma = torch.tensor([0.002, 0.005, 0.006, 80])  # A bin spans a factor of 40,000^(1/10) = 2.89.
    weights = method.image_weights(torch.tensor([-200, math.log(3.9), 0, 200]), sigma)
    means = [0.75 + 0.25 * (0.1 + 3.9) / 2, *[1] * 8, 0.75 + 0.25 * 20]
    ratios = torch.tensor([0.1 / means[0], 3.9 / means[0], 1, 20 / means[9]])
    assert method.ratio_means.tolist() == pytest.approx(means)
    torch.testing.assert_close(weights, ratios / ratios.mean())


def test_each_image_gets_the_gradient_of_dmd2_times_its_weight():
    gradients = []
    for method in (small_method(DMD2), small_method(FDistill, ratio_ema_rate=0.5)):
        torch.manual_seed(1)
        method.discriminator.logit.weight.data *= 10
        student, teacher = record_calls(method.net), record_calls(method.teacher)
        verdicts = record_calls(method.discriminator)
        losses, _ = method.training_step(image_batch(16), 5)
        gradients += torch.autograd.grad(losses["vsd_loss"], student[0][1])
    [((_, sigma, _), _)], [(_, logits)] = teacher, verdicts
    bins = ((sigma.flatten() / 0.002).log() / math.log(40_000) * 10).long()
    h = (logits.detach().clamp(math.log(0.1), math.log(20)) - method.ratio_means[bins].log()).sigmoid()
    assert h.max() > 1.1 * h.min()
    torch.testing.assert_close(gradients[1], gradients[0] * (h / h.mean()).view(-1, 1, 1, 1), atol=1e-8, rtol=1e-4)


def test_only_a_finite_step_of_the_student_moves_the_means():
    method = small_method(FDistill)
    method.training_step(image_batch(), 1)
    method.image_weights(torch.tensor([torch.nan, 1]), torch.ones(2))
    method.eval().validation_step(image_batch(), 5)
    assert method.ratio_means.tolist() == [1] * 10
    method.train().training_step(image_batch(), 5)
    assert method.ratio_means.tolist() != [1] * 10


@pytest.mark.parametrize(
    "config", [{"gan_loss_weight_gen": 0}, {"ratio_lower": 30}, {"ratio_upper": 1e99}, {"divergence": "js"}]
)
def test_settings_without_a_ratio_are_refused(config):
    with pytest.raises(UsageError, match=next(iter(config))):
        FDistill(config)
