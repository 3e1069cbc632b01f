import math

import pytest
import torch
from pydantic import ValidationError
from torch.nn import functional as F

from milepost.core.errors import UsageError
from milepost.core.networks.config import NetConfig
from milepost.core.networks.denoiser import NO_LABEL, build_denoiser
from milepost.core.networks.discriminator import Discriminator
from milepost.core.training.strategies.recompute import matching_blocks
from tests.support.denoisers import SMALL_NET, image_batch, record_calls, scramble

X, LABELS = image_batch()["real"], image_batch()["condition"]


def denoiser(**config):
    torch.manual_seed(0)
    return scramble(build_denoiser(NetConfig(**{**SMALL_NET, **config})))


@pytest.mark.parametrize("sigma", [0.002, 0.5, 80.0])
def test_preconditioning_follows_the_paper(sigma):
    net = denoiser()
    s = math.hypot(sigma, 0.5)
    inner, _ = net.backbone(X / s, torch.full((6,), math.log(sigma) / 4), F.one_hot(LABELS, 10))
    torch.testing.assert_close(net(X, sigma, LABELS), 0.25 / s**2 * X + sigma * 0.5 / s * inner)


def test_each_image_has_its_own_noise_level_and_label():
    net, sigma = denoiser(attn_resolutions=[4]), torch.logspace(-2, 1, 6)
    alone = [net(X[[i]], float(sigma[i]), LABELS[[i]]) for i in range(6)]
    torch.testing.assert_close(net(X, sigma, LABELS), torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_integer_and_one_hot_labels_agree():
    net = denoiser()
    assert torch.equal(net(X, 1.0, LABELS), net(X, 1.0, F.one_hot(LABELS, 10)))
    assert torch.equal(net(X, 1.0, None), net(X, 1.0, torch.full((6,), NO_LABEL)))
    assert not torch.allclose(net(X, 1.0, LABELS), net(X, 1.0, None))


def test_unconditional_network_ignores_labels():
    net = denoiser(num_classes=0)
    assert torch.equal(net(X, 1.0, LABELS), net(X, 1.0))


def test_features_alone_skip_the_decoder():
    net = denoiser()
    decoded = record_calls(net.backbone.decoder[-1][0])
    features = net(X, 1.0, LABELS, features_only=True)
    assert not decoded
    assert features.shape == (6, net.feature_channels, 4, 4)
    assert torch.equal(features, net(X, 1.0, LABELS, return_features=True)[1])


def test_every_parameter_of_a_deeper_colour_network_gets_a_gradient():
    net = denoiser(img_channels=3, img_resolution=12, channel_mult=[1, 3, 16], num_blocks=2, attn_resolutions=[3, 6])
    net(torch.randn(2, 3, 12, 12), 1.0, LABELS[:2]).square().sum().backward()
    assert [name for name, parameter in net.named_parameters() if not parameter.grad.any()] == []


def test_recompute_blocks_name_the_residual_blocks():
    net = denoiser(num_blocks=2)
    assert [type(block).__name__ for block in matching_blocks(net, True).values()] == ["Block"] * 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_stays_inside_the_network(dtype):
    net = denoiser()
    exact = net(X, 0.002, LABELS)
    with torch.autocast("cpu", dtype):
        mixed = net(X, 0.002, LABELS)
    for result in (mixed, net.to(dtype)(X, 0.002, LABELS)):
        torch.testing.assert_close(result, exact, atol=2e-4, rtol=0)  # Rounding x to bfloat16 would cost 2e-3.


def test_discriminator_trains_on_frozen_channels_last_features():
    head, features = Discriminator(16), torch.randn(4, 16, 4, 4)
    (plain,) = torch.autograd.grad(head(features).sum(), head.norm.weight)
    head(features.contiguous(memory_format=torch.channels_last)).sum().backward()
    torch.testing.assert_close(head.norm.weight.grad, plain)


def test_inputs_of_the_wrong_shape_are_named():
    with pytest.raises(UsageError, match=r"\(1, 8, 8\), not \(3, 8, 8\)"):
        denoiser()(torch.zeros(2, 3, 8, 8), 1.0)
    with pytest.raises(UsageError, match=r"one-hot of shape \(N, 10\)"):
        denoiser()(X, 1.0, torch.zeros(6, 3))


@pytest.mark.parametrize(
    ("config", "message"),
    [({"channel_mult": [1] * 5}, "multiple of 16"), ({"attn_resolutions": [16]}, r"attn_resolutions has \[16\]")],
)
def test_impossible_networks_are_refused(config, message):
    with pytest.raises(ValidationError, match=message):
        NetConfig(**config)


@pytest.mark.parametrize("frozen", ["stem", "stem encoder.0"])
def test_a_unet_with_frozen_first_layers_gets_the_same_gradients_in_the_rest(frozen):
    net = build_denoiser(NetConfig(model_channels=8, channel_mult=(1, 2)))
    for parameter in net.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    x, labels = torch.randn(4, 1, 8, 8), torch.arange(4)
    net(x, 1.0, labels).square().sum().backward()
    for name in frozen.split():
        net.backbone.get_submodule(name).requires_grad_(False)
    rest = [parameter for parameter in net.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(net(x, 1.0, labels).square().sum(), rest)
    torch.testing.assert_close(gradients, [parameter.grad for parameter in rest])
