import math

import pytest
import torch

import milepost
from milepost import SCM
from tests.support.denoisers import DEVIATION, MEAN, SMALL_NET, ExactDenoiser, image_batch, record_calls, small_method


class ExactStudent(torch.nn.Module):
    def forward(self, x, sigma, labels):
        return MEAN + DEVIATION * (x - MEAN) / (DEVIATION**2 + sigma**2).sqrt()


def direction(student, x_t, t, warmup):
    method = small_method(SCM, mode="distillation")
    method.net = student
    method.teacher = ExactDenoiser()
    x_t, t = torch.tensor([x_t, t], dtype=torch.float64).view(2, -1, 1, 1, 1)
    return method.output_and_direction(x_t / t.cos(), 0.5 * t.tan(), {}, warmup)[1].flatten().tolist()


def test_direction_vanishes_for_the_exact_student_and_not_for_the_teacher():
    assert direction(ExactStudent(), [1, -2, 0.3], [0.01, 0.8, 1.56], 1) == pytest.approx([0] * 3, abs=1e-12)
    assert direction(ExactDenoiser(), [1], [math.pi / 4], 1) == pytest.approx([-0.3183], abs=5e-5)
    assert direction(ExactDenoiser(), [1], [math.pi / 4], 0) == pytest.approx([0], abs=1e-12)


def test_training_follows_the_papers_formulas_in_its_own_time():
    method = small_method(SCM, tangent_warmup_iter=10)
    calls, batch = record_calls(method.net), image_batch()
    losses, _ = method.training_step(batch, 4)
    (noised, sigma, labels), _ = calls[-1]
    t = (sigma / 0.5).atan()
    c, n = t.cos(), t.sin()
    x_t = c * noised
    slope = c * 0.5 * (noised - batch["real"]) / sigma - n * batch["real"]

    def f(x_t, t):
        return (t.cos() * x_t - method.net(x_t / t.cos(), 0.5 * t.tan(), labels)) / (0.5 * t.sin())

    with torch.no_grad():
        output, tangent = torch.func.jvp(f, (x_t, t), (c * n * slope, c * n))
        g = -(c**2) * (0.5 * output - slope) - 0.4 * (c * n * x_t + 0.5 * tangent)
        g = g / (g.square().mean(dim=(1, 2, 3), keepdim=True).sqrt() + 0.1)
    a = method.log_weight(sigma.flatten())
    expected = (a.exp() * (f(x_t, t) - output - g).square().mean(dim=(1, 2, 3)) / sigma.flatten() - a).mean()
    torch.testing.assert_close(losses["total_loss"], expected, rtol=1e-4, atol=0)
    weights = method.net.backbone.head.weight, method.log_weight.weight
    got, wanted = (torch.autograd.grad(loss, weights) for loss in (losses["total_loss"], expected))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_warmup_is_logged_at_every_step_and_the_learned_weight_is_trained_and_saved(tmp_path):
    images = [{"real": image, "condition": 0} for image in image_batch()["real"]]
    settings = {"max_iter": 4, "validation_iter": 2, "resume_iter": 1}
    trainer = milepost.Trainer({"name": "a", "trainer": settings, "dataloader_train": {"batch_size": 2}}, root=tmp_path)
    method = SCM({"net": SMALL_NET, "tangent_warmup_iter": 4})
    trainer.run(method, images, [image_batch(2)])
    run = milepost.open(tmp_path)["a"]
    assert run.curve("scm/tangent_warmup").values.tolist() == [0.5, 0.75, 1, 1]
    saved = milepost.load_checkpoint(run.checkpoints[-1].path)["model"]["log_weight"]["weight"]
    assert saved.any() and torch.equal(saved, method.log_weight.weight)
