import pytest
import torch

import milepost
from milepost.core.errors import UsageError
from milepost.core.methods.dmd2 import DMD2
from tests.support.denoisers import image_batch, record_calls, small_method


def modules_with_gradients(method):
    return {name for name, module in method.model_dict.items() if any(p.grad is not None for p in module.parameters())}


@pytest.mark.parametrize("guidance", [1.0, 2.5])
def test_student_gradient_is_the_normalised_difference_of_the_scores(guidance):
    method, batch = small_method(DMD2, gan_loss_weight_gen=0, guidance_scale=guidance), image_batch()
    student, critic = record_calls(method.net), record_calls(method.fake_score)
    losses, _ = method.training_step(batch, 5)
    [((_, start, _), x)], [((noised, sigma, labels), fake)] = student, critic
    teacher = guidance * method.teacher(noised, sigma, labels) + (1 - guidance) * method.teacher(noised, sigma)
    g = torch.stack([(fake[i] - teacher[i]) / (x[i] - teacher[i]).abs().mean() for i in range(len(x))])
    (gradient,) = torch.autograd.grad(losses["total_loss"], x)
    assert start == 80
    torch.testing.assert_close(gradient * x.numel(), g, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(losses["vsd_loss"], g.square().mean() / 2)


def test_gan_term_reaches_the_student_through_the_discriminator():
    method = small_method(DMD2, gan_loss_weight_gen=0.5)
    student, teacher = record_calls(method.net), record_calls(method.teacher)
    losses, _ = method.training_step(image_batch(), 5)
    [(_, x)], [((noised, sigma, labels), _)] = student, teacher
    expected = -method.discriminator(method.teacher(noised, sigma, labels, features_only=True)).sigmoid().log().mean()
    torch.testing.assert_close(losses["total_loss"], losses["vsd_loss"] + 0.5 * expected)
    (gradient,), (reference,) = (torch.autograd.grad(loss, x) for loss in (losses["gan_loss_gen"], expected))
    assert gradient.any()
    torch.testing.assert_close(gradient, reference, atol=1e-8, rtol=1e-3)


def test_critics_learn_the_students_samples_and_to_tell_them_from_real_ones():
    method, batch = small_method(DMD2), image_batch()
    critic = record_calls(method.fake_score)
    losses, outputs = method.training_step(batch, 1)
    [((noised, sigma, labels), denoised)], x = critic, outputs["generated"]
    score_loss = ((denoised - x).square() * (sigma**2 + 0.25) / (0.5 * sigma) ** 2).mean()
    fake, real = (
        method.discriminator(method.teacher(images, sigma, labels, features_only=True)).sigmoid()
        for images in (noised, noised - x + batch["real"])
    )
    gan_loss = -((1 - fake).log() + real.log()).mean()
    expected = {"fake_score_loss": score_loss, "gan_loss_disc": gan_loss, "total_loss": score_loss + gan_loss}
    torch.testing.assert_close(losses, expected)


@pytest.mark.parametrize(
    ("iteration", "resume_iter", "gan_weight", "expected"),
    [
        (5, 0, 0.001, {"net"}),
        (4, 0, 0.001, {"fake_score", "discriminator"}),
        (3, 2, 0.001, {"net"}),
        (5, 2, 0.001, {"fake_score", "discriminator"}),
        (1, 0, 0, {"fake_score"}),
    ],
)
def test_gradients_reach_exactly_the_modules_that_step(iteration, resume_iter, gan_weight, expected):
    method = small_method(DMD2, gan_loss_weight_gen=gan_weight)
    method.resume_iter = resume_iter
    method.training_step(image_batch(), iteration)[0]["total_loss"].backward()
    assert modules_with_gradients(method) == set(method.updated_modules(iteration)) == expected
    assert set(method.optimizer_configs()) == set(method.model_dict) - {"teacher"}


def test_validation_gives_the_same_losses_in_either_phase():
    student_phase, critic_phase = (small_method(DMD2).validation_step(image_batch(), n)[0] for n in (5, 6))
    assert set(student_phase) == {"total_loss", "vsd_loss", "gan_loss_gen", "fake_score_loss", "gan_loss_disc"}
    assert student_phase == critic_phase


@pytest.mark.parametrize("config", [{"student_sample_steps": 3}, {"student_sample_sigmas": [40, 2, 0.5]}])
def test_few_step_student_trains_at_the_noise_levels_it_samples_at(config):
    method = small_method(DMD2, **config)
    calls = record_calls(method.net)
    method.training_step(image_batch(40), 5)
    method.sample(method.net, torch.randn(2, 1, 8, 8), torch.arange(2))
    trained, *sampled = (arguments[1] for arguments, _ in calls)
    assert len(sampled) == 3 and sampled == config.get("student_sample_sigmas", sampled)
    assert trained.unique().tolist() == pytest.approx(sorted(sampled))


def test_one_chosen_level_is_where_the_student_starts():
    method = small_method(DMD2, student_sample_sigmas=[20])
    calls = record_calls(method.net)
    noise = torch.randn(2, 1, 8, 8)
    method.training_step(image_batch(), 5)
    method.sample(method.net, noise, torch.arange(2))
    assert [arguments[1] for arguments, _ in calls] == [20, 20]
    assert torch.equal(calls[1][0][0], 20 * noise)


def test_r1_is_the_squared_gradient_of_the_verdict_on_noised_real_images():
    method = small_method(DMD2, gan_r1_reg_weight=100, gan_r1_reg_alpha=0.01)
    calls = record_calls(method.teacher)
    losses, _ = method.training_step(image_batch(), 1)
    ((both, *_), _), ((nudged, sigma, labels), _) = calls
    real = both[6:].requires_grad_()
    verdicts = method.discriminator(method.teacher(real, sigma, labels, features_only=True))
    (slope,) = torch.autograd.grad(verdicts.sum(), real)
    nudge = nudged - real.detach()
    assert float(nudge.std()) == pytest.approx(0.01, rel=0.15)
    penalty = (slope * nudge).sum(dim=(1, 2, 3)).square().mean()
    torch.testing.assert_close(losses["gan_loss_ar1"], penalty, atol=0, rtol=0.1)
    added = losses["total_loss"] - losses["fake_score_loss"] - losses["gan_loss_disc"]
    torch.testing.assert_close(added, 100 * losses["gan_loss_ar1"], atol=1e-5, rtol=0)
    losses["gan_loss_ar1"].backward()
    assert modules_with_gradients(method) == {"discriminator"}


def test_r1_without_a_discriminator_is_refused():
    with pytest.raises(UsageError, match="gan_r1_reg_weight"):
        DMD2({"gan_r1_reg_weight": 1, "gan_loss_weight_gen": 0})


def test_fake_score_judges_in_eval_mode_and_learns_in_training_mode():
    method = small_method(DMD2, net={"dropout": 0.5})
    method.load_teacher(method.net.state_dict())
    for net in (method.teacher, method.fake_score):
        net.backbone.encoder[0][0].norm = torch.nn.BatchNorm2d(8)
    block = method.train().fake_score.backbone.encoder[0][0]
    assert method.training_step(image_batch(), 5)[0]["vsd_loss"] < 1e-9
    assert block.norm.num_batches_tracked == 0
    calls = record_calls(block.dropout)
    method.training_step(image_batch(), 6)
    assert block.norm.num_batches_tracked == 1 and (calls[0][1] == 0).any()
    method.eval().validation_step(image_batch(), 6)
    assert block.norm.num_batches_tracked == 1 and not method.fake_score.training


def test_the_console_shows_each_phases_own_loss(tmp_path, capsys):
    images = [{"real": torch.zeros(1, 8, 8), "condition": 0}] * 2
    config = {"trainer": {"max_iter": 2}, "dataloader_train": {"batch_size": 2}}
    trainer = milepost.Trainer(config, root=tmp_path, callbacks=[milepost.ProgressCallback(2)])
    trainer.run(small_method(DMD2, student_update_freq=2), images)
    line = capsys.readouterr().out
    assert "loss/vsd_loss=" in line and "loss/fake_score_loss=" in line and "total_loss" not in line
