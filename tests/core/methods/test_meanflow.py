import pytest
import torch

from milepost import SCM, MeanFlow
from milepost.core.methods.edm import EDM
from milepost.core.methods.meanflow import mean_velocity
from milepost.core.training.stored_weights import warm_start
from tests.support.denoisers import (
    DEVIATION,
    MEAN,
    ExactDenoiser,
    gaussian_batch,
    image_batch,
    record_calls,
    small_method,
)


def spread_at(t):
    return ((1 - t) ** 2 * DEVIATION**2 + t**2) ** 0.5


class ExactMeanFlow(torch.nn.Module):
    """The denoiser whose u is u*, the mean velocity of the Gaussian's flow."""

    def forward(self, x, sigma, labels, span):
        t = sigma / (1 + sigma)
        r = t - span
        z = (1 - t) * x
        z_r = (1 - r) * MEAN + spread_at(r) / spread_at(t) * (z - (1 - t) * MEAN)
        return z - t * (z - z_r) / span


def exact_method(**config):
    method = small_method(MeanFlow, mode="distillation", equal_time_share=0, **config)
    method.net = ExactMeanFlow()
    method.teacher = ExactDenoiser()
    return method


def test_exact_mean_velocity_equals_its_own_target():
    z, r, t = torch.tensor([2, 0.25, 0.75], dtype=torch.float64)
    assert mean_velocity(ExactMeanFlow(), z, r, t, None).item() == pytest.approx(0.325996, abs=1e-6)
    method = exact_method()
    method._draw_times = lambda x: torch.tensor([[0.0, 0.25, 0.5], [0.9, 0.75, 0.6]]).view(2, 3, 1, 1, 1)
    assert method.training_step(gaussian_batch(3), 1)[0]["unweighted_loss"] < 1e-8


@pytest.mark.parametrize("steps", [1, 3])
def test_exact_mean_velocity_samples_exactly_in_any_number_of_steps(steps):
    noise = torch.randn(2, 1, 8, 8, dtype=torch.float64)
    t = 10 / 11
    expected = MEAN + DEVIATION / spread_at(t) * (t * noise - (1 - t) * MEAN)
    method = exact_method(student_sample_sigmas=[10])
    torch.testing.assert_close(method.run_sampler(method.net, noise, None, steps), expected)


def test_at_equal_times_it_is_flow_matching_under_the_adaptive_weight():
    method = small_method(MeanFlow, equal_time_share=1, adaptive_power=0.75)
    calls, batch = record_calls(method.net), image_batch()
    losses, _ = method.training_step(batch, 1)
    (_, sigma, _), denoised = calls[-1]
    error = ((denoised - batch["real"]) * (1 + sigma) / sigma).square().sum(dim=(1, 2, 3))
    torch.testing.assert_close(losses["unweighted_loss"], error.mean())
    expected = (error / (error.detach() + 0.001) ** 0.75).mean()
    weight = method.net.backbone.head.weight
    got, wanted = (torch.autograd.grad(loss, weight, retain_graph=True) for loss in (losses["total_loss"], expected))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_times_are_sorted_equal_for_their_share_and_no_later_than_the_samplers_start():
    r, t = small_method(MeanFlow, student_sample_sigmas=[9], log_sigma_std=1.5)._draw_times(torch.empty(20_000))
    assert (r <= t).all()
    assert (r == t).float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert t.max().item() == pytest.approx(0.9)


def test_it_starts_as_its_teacher_at_any_span_and_can_be_a_teacher_itself():
    teacher = small_method(EDM).net
    method = MeanFlow({"net": small_method(EDM).config.net, "mode": "distillation"})
    method.load_teacher(teacher.state_dict())
    x = torch.randn(2, 1, 8, 8)
    assert torch.equal(method.net(x, 1.0, None, span=0.4), teacher(x, 1.0))
    assert method.teacher.state_dict().keys() == teacher.state_dict().keys()

    trained, student = small_method(MeanFlow).net, small_method(SCM)
    student.load_teacher(trained.state_dict())
    assert torch.equal(student.net(x, 1.0), trained(x, 1.0, span=0.0))
    assert not torch.equal(student.net(x, 1.0), trained(x, 1.0, span=0.4))


@pytest.mark.parametrize(("source", "target"), [(EDM, MeanFlow), (MeanFlow, EDM)])
def test_a_warm_start_needs_the_span_on_one_side_only(tmp_path, source, target):
    trained = small_method(source).net
    torch.save(trained.state_dict(), tmp_path / "net.pth")
    method = target({"net": small_method(EDM).config.net})
    warm_start(method, tmp_path, str(tmp_path / "net.pth"))
    x = torch.randn(2, 1, 8, 8)
    assert torch.equal(method.net(x, 1.0), trained(x, 1.0))
