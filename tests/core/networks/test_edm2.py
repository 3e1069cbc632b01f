import pytest
import torch

from milepost.core.networks.config import NetConfig
from milepost.core.networks.denoiser import build_denoiser
from milepost.core.networks.edm2 import MPLayer, mp_cat, mp_silu, mp_sum
from tests.support.denoisers import SMALL_NET, record_calls, scramble


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rms(x):
    return x.square().mean().sqrt().item()


def edm2(**config):
    return build_denoiser(NetConfig(type="edm2", **config))


def test_each_operation_keeps_unit_magnitude():
    a, b = torch.randn(2, 16, 48, 16, 16)
    convolved = MPLayer(48, 32, 3)(a)[..., 1:-1, 1:-1]  # The border sees the padding.
    results = [mp_silu(a), mp_sum(a, b, 0.3), mp_cat(a, b[:, :5]), convolved, MPLayer(16, 64)(a)]
    assert [rms(one) for one in results] == pytest.approx([1] * 5, abs=0.02)


def test_a_layer_uses_each_row_at_unit_length_whatever_its_size():
    layer = MPLayer(2, 2)
    layer.weight.data = torch.tensor([[300.0, 400.0], [0.0, -2.0]])
    torch.testing.assert_close(layer(torch.eye(2)).T, torch.tensor([[0.6, 0.8], [0.0, -1.0]]), rtol=0, atol=1e-4)


def test_magnitudes_stay_near_one_through_a_deep_net_with_huge_weights():
    net = edm2(img_resolution=32, model_channels=32, channel_mult=(1, 2), num_blocks=3, attn_resolutions=(16,))
    for parameter in net.parameters():
        parameter.data *= 100
    calls = [record_calls(one) for one in net.modules() if type(one).__name__ == "Block"]
    net(torch.randn(4, 1, 32, 32) * 80, 80.0, torch.arange(4))
    magnitudes = [rms(output) for [(_, output)] in calls]
    assert len(magnitudes) == 12 and min(magnitudes) > 0.7 and max(magnitudes) < 1.3


@pytest.mark.parametrize("classes", [0, 10])
def test_there_are_no_biases_and_every_weight_learns(classes):
    net = scramble(edm2(**SMALL_NET, num_classes=classes, attn_resolutions=(4,)))
    net(torch.randn(4, 1, 8, 8), 1.0, torch.arange(4)).sum().backward()
    for name, parameter in net.named_parameters():
        assert parameter.ndim > 1 or (name.endswith("gain") and parameter.numel() == 1), name
        assert parameter.grad.any(), name


def test_no_labels_are_the_same_as_dropped_labels():
    net, x = scramble(edm2(**SMALL_NET)), torch.randn(3, 1, 8, 8)
    assert torch.equal(net(x, 1.0, None), net(x, 1.0, torch.full((3,), -1)))
    assert not torch.equal(net(x, 1.0, None), net(x, 1.0, torch.arange(3)))
