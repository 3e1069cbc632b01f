import copy

import pytest
import torch
from diffusers import HeunDiscreteScheduler
from torch.testing import assert_close

from milepost.core.errors import UsageError
from milepost.core.methods.dmd2 import DMD2
from milepost.core.networks.sampling import sigma_ladder
from milepost.core.training.strategies.recompute import apply_recompute, matching_blocks
from tests.support.denoisers import record_calls
from tests.support.published import publish, sampler_of

PREDICTIONS = ["epsilon", "v_prediction", "sample"]
OTHER_PARTS = {
    "center_input_sample": True,
    "resnet_time_scale_shift": "scale_shift",
    "down_block_types": ("ResnetDownsampleBlock2D", "DownBlock2D"),
    "up_block_types": ("ResnetUpsampleBlock2D", "UpBlock2D"),
    "mid_block_type": None,
}


def noise(n=2):
    return torch.randn(n, 3, 8, 8, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(
    ("unet", "schedule"),
    [
        *(({}, {"prediction_type": kind}) for kind in PREDICTIONS),
        ({}, {"beta_schedule": "scaled_linear"}),
        ({}, {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"}),
        ({}, {"trained_betas": [0.01, 0.1, 0.2, 0.5, 0.7], "num_train_timesteps": 5}),
        ({}, {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"}),
        ({"out_channels": 6}, {"variance_type": "learned_range"}),
        (OTHER_PARTS, {}),
    ],
    ids=str,
)
@torch.no_grad()
def test_denoiser_is_the_schedulers_predicted_original(tmp_path, unet, schedule):
    model, scheduler = publish(tmp_path, unet, **schedule)
    net, x, last = sampler_of(tmp_path).net, noise(), len(scheduler.betas) - 1
    for t in (0, last // 3, last - 1, last):
        signal = float(scheduler.alphas_cumprod[t])
        expected = scheduler.step(model(x, t).sample, t, x).pred_original_sample
        # Pure noise has no finite σ. The highest that stands for it leaves a signal of 2⁻¹² at most.
        sigma, tolerance = ((1 / signal - 1) ** 0.5, 1e-4) if signal else (net.sigma_range[1], 2e-3)
        assert_close(net(x * (1 + sigma**2) ** 0.5, sigma), expected, rtol=0, atol=tolerance * expected.abs().max())


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # Inside diffusers.
@pytest.mark.parametrize("prediction", PREDICTIONS)
@torch.no_grad()
def test_heun_follows_the_trajectory_of_diffusers_heun_between_timesteps(tmp_path, prediction):
    model, _ = publish(tmp_path, prediction_type=prediction)
    heun = HeunDiscreteScheduler.from_pretrained(
        tmp_path / "scheduler", use_karras_sigmas=True, timestep_spacing="linspace"
    )
    heun.set_timesteps(6)
    x, expected = noise() * heun.sigmas[0], []
    for t in heun.timesteps:
        expected.append(x)
        x = heun.step(model(heun.scale_model_input(x, t), t).sample, t, x).prev_sample
    method = sampler_of(tmp_path)
    calls = record_calls(method.net)
    final = method.run_sampler(method.net, noise(), None, 6)
    assert any(t % 1 > 0.01 for t in heun.timesteps)
    for ours, theirs in zip([*(arguments[0] for arguments, _ in calls), final], [*expected, x], strict=True):
        assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max())


@pytest.mark.parametrize(("null", "embeddings"), [(None, [0, 2]), (3, [0, 2]), (0, [1, 3])])
@torch.no_grad()
def test_classes_are_counted_without_the_null_class(tmp_path, null, embeddings):
    model, scheduler = publish(tmp_path, {"num_class_embeds": 4}, prediction_type="sample")
    net, x = sampler_of(tmp_path, null).net, noise()
    signal = float(scheduler.alphas_cumprod[300])
    arguments = x / signal**0.5, (1 / signal - 1) ** 0.5
    close = {"rtol": 0, "atol": 1e-4}
    assert net.num_classes == (4 if null is None else 3)
    assert_close(net(*arguments, torch.tensor([0, 2])), model(x, 300, torch.tensor(embeddings)).sample, **close)
    if null is None:
        with pytest.raises(UsageError, match="needs a label"):
            net(*arguments)
        return
    for no_label in (None, torch.tensor([-1, -1])):
        assert_close(net(*arguments, no_label), model(x, 300, torch.tensor([null, null])).sample, **close)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@torch.no_grad()
def test_denoiser_fades_to_its_input_below_the_first_timestep(tmp_path, prediction):
    publish(tmp_path, prediction_type=prediction)
    assert_close(sampler_of(tmp_path).net(noise(), 1e-7), noise(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@torch.no_grad()
def test_denoising_loss_is_the_loss_that_diffusers_trains_with(tmp_path, prediction):
    model, scheduler = publish(tmp_path, prediction_type=prediction)
    method, clean, t = sampler_of(tmp_path), noise().flip(0).tanh(), torch.tensor([100, 700])
    target = {"epsilon": noise(), "sample": clean, "v_prediction": scheduler.get_velocity(clean, noise(), t)}
    expected = (model(scheduler.add_noise(clean, noise(), t), t).sample - target[prediction]).square().mean()
    sigma = (1 / scheduler.alphas_cumprod[t] - 1).sqrt().reshape(2, 1, 1, 1)
    loss = method.denoising_loss(method.net(clean + sigma * noise(), sigma), clean, sigma)
    assert float(loss) == pytest.approx(float(expected), rel=1e-4)


@torch.no_grad()
def test_inner_features_are_the_middle_blocks_output(tmp_path):
    model, _ = publish(tmp_path)
    net, calls = sampler_of(tmp_path).net, record_calls(model.mid_block)
    sigma = net.sigma_range[1]
    model(noise(), 999)
    features = net(noise() * (1 + sigma**2) ** 0.5, sigma, features_only=True)
    assert features.shape[1] == net.feature_channels
    assert_close(features, calls[0][1], rtol=0, atol=1e-4)


def test_a_student_stays_within_its_teachers_noise_levels(tmp_path):
    _, scheduler = publish(tmp_path, beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)
    low, high = (1 / scheduler.alphas_cumprod[[0, -1]] - 1).sqrt().tolist()
    method = DMD2({"net": sampler_of(tmp_path).config.net, "log_sigma_std": 10, "student_sample_steps": 2})
    calls = record_calls(method.net)
    drawn = method.draw_sigma(torch.zeros(200))
    method.sample(method.net, noise(), None)
    method.training_step({"real": noise(16).tanh()}, 5)
    levels = pytest.approx(sigma_ladder(3, (low, high))[:2], rel=1e-3)
    assert (float(drawn.min()), float(drawn.max())) == pytest.approx((low, high), rel=1e-3)
    assert [arguments[1] for arguments, _ in calls[:2]] == levels
    assert calls[2][0][1].unique().flip(0).tolist() == levels


def test_a_copy_of_a_recomputed_net_has_the_same_gradients_and_its_own_weights(tmp_path):
    publish(tmp_path)
    plain = sampler_of(tmp_path).net.train()
    original = copy.deepcopy(plain)
    apply_recompute(original, True)
    twin = copy.deepcopy(original)
    assert {type(block).__name__ for block in matching_blocks(twin, True).values()} == {"ResnetBlock2D", "Attention"}
    for net in (plain, twin):
        net(noise(), 1.0).square().sum().backward()
    assert all(parameter.grad is None for parameter in original.parameters())
    assert_close([one.grad for one in twin.parameters()], [one.grad for one in plain.parameters()], rtol=0, atol=0)


@torch.no_grad()
def test_half_precision_weights_leave_the_schedule_whole(tmp_path):
    publish(tmp_path, prediction_type="v_prediction")
    net = sampler_of(tmp_path).net
    half = copy.deepcopy(net).to(torch.bfloat16)
    sigma = torch.tensor([0.3, 40.0])
    assert torch.equal(half.preconditioning(sigma)[3], net.preconditioning(sigma)[3])
    assert_close(half(noise(), sigma), net(noise(), sigma), rtol=0, atol=0.1)


def test_new_network_has_edms_preconditioning():
    torch.manual_seed(0)
    net = DMD2({"net": {"type": "diffusers", "model_channels": 8, "attn_resolutions": [4, 2]}}).net.eval()
    sigma = torch.tensor([0.01, 0.3, 2, 50])
    c_skip, c_out, c_in, timestep = net.preconditioning(sigma)
    assert_close((c_in, c_skip, c_out), ((sigma**2 + 1) ** -0.5, c_in**2, -sigma * c_in))
    assert_close(timestep, 31 * (sigma / 0.002).log() / torch.tensor(80 / 0.002).log(), atol=0.01, rtol=0)
    with pytest.raises(UsageError, match=r"set model\.net\.type=diffusers"):
        DMD2({"net": {"_target_": "diffusers.UNet2DModel"}})
