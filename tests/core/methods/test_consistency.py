import math

import pytest
import torch

from milepost.core.methods.consistency import Consistency, lower_sigma
from tests.support.denoisers import image_batch, record_calls, small_method


@pytest.mark.parametrize(
    ("t", "ratio", "r"),
    [(math.log(3), 0.875, 0.625 * math.log(3)), (80, 0.5, 40), (0.1, 0.5, 1e-6)],  # sigmoid(−ln 3) = 1/4.
)
def test_lower_noise_level(t, ratio, r):
    assert float(lower_sigma(torch.tensor(float(t)), ratio)) == pytest.approx(r)


@pytest.mark.parametrize("c", [0, 0.3])
def test_loss_compares_two_levels_of_one_noise_and_holds_the_target_fixed(c):
    method, batch = small_method(Consistency, huber_constant=c), image_batch()
    method.ratio = 0.875
    calls = record_calls(method.net)
    losses, _ = method.training_step(batch, 1)
    ((x_t, t, _), denoised), ((x_r, r, _), target) = calls
    torch.testing.assert_close(r, t * (1 - (1 + 8 / (1 + t.exp())) / 8))
    torch.testing.assert_close((x_t - batch["real"]) / t, (x_r - batch["real"]) / r, atol=1e-4, rtol=0)
    distance = ((denoised - target).square().sum(dim=(1, 2, 3), keepdim=True) + c**2).sqrt() - c
    torch.testing.assert_close(losses["total_loss"], (distance / (t - r)).mean())
    assert denoised.requires_grad and not target.requires_grad


def test_both_passes_share_a_dropout_mask_and_the_next_step_has_another():
    method = small_method(Consistency, net={"dropout": 0.5})
    calls = record_calls(method.net.backbone.decoder[0][0].dropout)
    for iteration in (1, 2):
        method.training_step(image_batch(), iteration)
    first, its_target, second, _ = (output == 0 for _, output in calls)
    assert torch.equal(first, its_target)
    assert not torch.equal(first, second)


def test_distillation_takes_an_euler_step_of_the_teachers_ode():
    method = small_method(Consistency, mode="distillation")
    calls = record_calls(method.net)
    method.training_step(image_batch(), 1)
    ((x_t, t, labels), _), ((x_r, r, _), _) = calls
    torch.testing.assert_close(x_r, x_t + (r - t) * (x_t - method.teacher(x_t, t, labels)) / t)


def test_only_distillation_keeps_the_teacher():
    assert set(small_method(Consistency).model_dict) == {"net"}
    assert set(small_method(Consistency, mode="distillation").model_dict) == {"net", "teacher"}
