import pytest
import torch

from milepost.core.methods.edm import EDM
from tests.support.denoisers import image_batch, record_calls, small_method


def test_loss_is_the_error_over_c_out_at_log_normal_noise_levels():
    method, batch = small_method(EDM), image_batch(1000)
    calls = record_calls(method.net)
    with torch.no_grad():
        losses, _ = method.training_step(batch, 1)
    [((noised, sigma, _), denoised)] = calls
    c_out = sigma * 0.5 / (sigma**2 + 0.25).sqrt()
    torch.testing.assert_close(losses["total_loss"], ((denoised - batch["real"]) / c_out).square().mean())
    assert (float(sigma.log().mean()), float(sigma.log().std())) == pytest.approx((-1.2, 1.2), abs=0.12)
    assert float(((noised - batch["real"]) / sigma).std()) == pytest.approx(1, abs=0.02)


def test_labels_are_dropped_in_training_only():
    method, batch = small_method(EDM, label_dropout=0.25), image_batch(400)
    calls = record_calls(method.net)
    method.training_step(batch, 1)
    method.eval().validation_step(batch, 1)
    training, validation = (float(arguments[2].sum(dim=1).mean()) for arguments, _ in calls)
    assert training == pytest.approx(0.75, abs=0.07)
    assert validation == 1


def test_guidance_extrapolates_from_the_unconditional_estimate():
    method = small_method(EDM, guidance_scale=3)
    noise, labels = torch.randn(6, 1, 8, 8), torch.arange(6)
    expected = 3 * method.net(80 * noise, 80.0, labels) - 2 * method.net(80 * noise, 80.0)
    samples = method.sample(method.net, noise, labels, steps=1)
    torch.testing.assert_close(samples, expected.clamp(-1, 1))
    assert not samples.requires_grad
