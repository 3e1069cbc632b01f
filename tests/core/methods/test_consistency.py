import math

import pytest
import torch

from milepost.core.errors import UsageError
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


@pytest.mark.parametrize("scale", [1, 2.5])
def test_distillation_takes_an_euler_step_of_the_guided_teachers_ode(scale):
    method = small_method(Consistency, mode="distillation", guidance_scale=scale)
    calls = record_calls(method.net)
    negative = torch.full((6,), 7)
    method.training_step({**image_batch(), "neg_condition": negative}, 1)
    ((x_t, t, labels), _), ((x_r, r, _), _) = calls
    guided = scale * method.teacher(x_t, t, labels) + (1 - scale) * method.teacher(x_t, t, negative)
    torch.testing.assert_close(x_r, x_t + (r - t) * (x_t - guided) / t)


def test_only_distillation_keeps_the_teacher():
    assert set(small_method(Consistency).model_dict) == {"net"}
    assert set(small_method(Consistency, mode="distillation").model_dict) == {"net", "teacher"}


@pytest.mark.parametrize("weighting", ["sqrt_gap", "c_out", "c_out_sq", "sigma_sq", "one"])
def test_weightings(weighting):
    method = small_method(Consistency, loss_weighting=weighting)
    calls = record_calls(method.net)
    losses, _ = method.training_step(image_batch(), 1)
    ((_, t, _), denoised), ((_, r, _), target) = calls
    c_out = 0.5 * t / (t**2 + 0.25).sqrt()
    divisors = {"sqrt_gap": (t - r) ** 0.5, "c_out": c_out, "c_out_sq": c_out**2, "sigma_sq": t**2, "one": 1}
    distance = (denoised - target).square().sum(dim=(1, 2, 3), keepdim=True).sqrt()
    torch.testing.assert_close(losses["total_loss"], (distance / divisors[weighting]).mean())


@pytest.mark.parametrize("config", [{"guidance_scale": 2}, {"guidance_scale": 2, "net": {"num_classes": 0}}])
def test_guidance_without_a_teacher_or_classes_is_refused(config):
    with pytest.raises(UsageError, match="needs classes" if "net" in config else "mode='distillation'"):
        Consistency(config)


@pytest.mark.parametrize("ratio", [0.5, 1 - 2**-24, 1 - 2**-30, 1, 1.5])
def test_the_lower_level_is_always_lower(ratio):
    t = torch.logspace(-8, 3, 2000)  # From below the floor of r.
    r = lower_sigma(t, ratio)
    assert ((r > 0) & (r < t)).all()
    plain = (t * (1 - (1 - ratio) * (1 + 8 * torch.sigmoid(-t)))).clamp_min(1e-6)
    assert torch.equal(r[plain < t], plain[plain < t])


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("log_sigma", [-20, 20])
def test_a_ratio_of_one_gives_finite_gradients_at_both_ends_of_the_range(half, log_sigma):
    method = small_method(Consistency, log_sigma_mean=log_sigma)
    method.ratio = 1
    with torch.autocast("cpu", torch.bfloat16, enabled=half, cache_enabled=False):
        loss = method.training_step(image_batch(), 1)[0]["total_loss"]
    loss.backward()
    assert 0 < loss < torch.inf and all(one.grad.isfinite().all() for one in method.parameters())


def test_huber_constant_whose_square_overflows_is_refused_by_name():
    with pytest.raises(UsageError, match="huber_constant"):
        small_method(Consistency, huber_constant=1e30)
