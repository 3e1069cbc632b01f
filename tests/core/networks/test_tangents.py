import pytest
import torch
from torch import nn

from milepost import SCM, MeanFlow, UsageError
from milepost.core.methods.edm import EDM
from milepost.core.networks.tangents import tangent_of
from milepost.core.training.strategies.qat import apply_qat
from milepost.core.training.strategies.recompute import apply_recompute
from tests.support.denoisers import image_batch, small_method


class Stock(nn.Module):
    """Torch's own layers, each of which needs help with its forward derivative."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.stem = nn.Conv2d(1, 8, 3, padding=1)
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, dropout, "gelu", batch_first=True)
        self.head = nn.Sequential(nn.GroupNorm(2, 8), nn.Dropout(dropout), nn.Conv2d(8, 1, 1))

    def forward(self, x, noise_level, labels):
        tokens = self.attention(self.stem(x).flatten(2).mT + noise_level[:, None, None])
        return self.head(tokens.contiguous().mT.unflatten(2, (8, 8)))


NETS = {
    "unet": {"attn_resolutions": [4]},
    "edm2": {"type": "edm2", "attn_resolutions": [4]},
    "dit": {"type": "dit", "dit": {"width": 8, "depth": 1}},
    "diffusers": {"type": "diffusers", "attn_resolutions": [4]},
    "stock": {"_target_": Stock},
}


def denoiser(kind, **more):
    if kind == "stock":
        torch.manual_seed(0)
        return EDM({"net": {**NETS[kind], **more}}).net
    return small_method(EDM, net={**NETS[kind], **more}).net


def call(net, x, sigma):
    return net(x, sigma)


def point_and_direction():
    return (torch.randn(3, 1, 8, 8), torch.tensor([0.4, 0.9, 3.0])), (torch.randn(3, 1, 8, 8), torch.ones(3))


@pytest.mark.parametrize("kind", NETS)
@pytest.mark.parametrize("training", [True, False])
def test_tangent_matches_central_differences_under_the_dropout_mask_of_the_next_pass(kind, training):
    net = denoiser(kind, dropout=0.3).train(training)
    at, along = point_and_direction()
    tangent = tangent_of(call, net, at, along)

    def moved(step):
        with torch.random.fork_rng():
            return net(*(value + step * change for value, change in zip(at, along, strict=True))).detach()

    expected = (moved(1e-3) - moved(-1e-3)) / 2e-3
    assert not tangent.requires_grad
    assert (tangent - expected).norm() < 2e-3 * expected.norm()


def test_unet_needs_no_help_with_torchs_own_jvp():
    net = denoiser("unet")
    at, along = point_and_direction()
    with torch.no_grad():
        torch.testing.assert_close(torch.func.jvp(net, at, along)[1], tangent_of(call, net, at, along))


def test_half_weights_and_autocast_leave_the_tangent_in_float32():
    net = denoiser("unet").bfloat16()
    at, along = point_and_direction()
    with torch.autocast("cpu", torch.bfloat16):
        tangent = tangent_of(call, net, at, along)
    assert net.backbone.stem.weight.dtype == torch.bfloat16
    assert torch.equal(tangent, tangent_of(call, net.float(), at, along))


def test_tangent_passes_straight_through_quantisation():
    net = denoiser("unet")
    at, along = point_and_direction()
    exact = tangent_of(call, net, at, along)
    apply_qat(net)
    assert 0 < (tangent_of(call, net, at, along) - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("method_class", [MeanFlow, SCM])
def test_recomputed_blocks_give_the_same_gradients(method_class):
    gradients = []
    for recompute in (False, True):
        method = small_method(method_class, net={"dropout": 0.3})
        apply_recompute(method.net, recompute)
        method.training_step(image_batch(), 5000)[0]["total_loss"].backward()
        gradients.append([parameter.grad for parameter in method.net.parameters()])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_operation_without_a_forward_derivative_is_named():
    with pytest.raises(UsageError, match=r"forward derivative.*cdist"):
        tangent_of(lambda net, x: torch.cdist(x, x, p=3), nn.Identity(), [torch.randn(3, 2)], [torch.ones(3, 2)])
