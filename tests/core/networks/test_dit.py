import pytest
import torch

import milepost
from milepost.core.errors import UsageError
from milepost.core.methods.dmd2 import DMD2
from milepost.core.methods.edm import EDM
from milepost.core.networks.config import NetConfig
from milepost.core.networks.denoiser import build_denoiser
from milepost.core.networks.tangents import tangent_of
from tests.support.denoisers import record_calls, scramble

SMALL_DIT = {"type": "dit", "dit": {"width": 8, "depth": 2, "heads": 2}}


def dit(**config):
    torch.manual_seed(0)
    return build_denoiser(NetConfig(**{**SMALL_DIT, **config}))


def test_new_blocks_are_the_identity_and_the_output_is_zero():
    net, x = dit(), torch.randn(3, 1, 8, 8)
    calls = record_calls(net.backbone.blocks[0])
    torch.testing.assert_close(net(x, 0.5, torch.arange(3)), x / 2)  # c_skip is ½ at σ = σ_data.
    [((tokens, _), output)] = calls
    assert tokens.shape == (3, 16, 8) and torch.equal(output, tokens)


def test_without_attention_a_pixel_reaches_exactly_its_own_patch():
    net = scramble(dit(img_resolution=9, img_channels=3, dit={"patch_size": 3, "width": 8}))
    for block in net.backbone.blocks:
        torch.nn.init.zeros_(block.out.weight)
    x = torch.randn(1, 3, 9, 9)
    moved = x.clone()
    moved[0, 1, 4, 8] += 1
    expected = torch.zeros(1, 3, 9, 9, dtype=torch.bool)
    expected[..., 3:6, 6:9] = True
    assert torch.equal(net(moved, 1.0) != net(x, 1.0), expected)


@pytest.mark.parametrize("classes", [0, 10])
def test_every_weight_learns_and_the_span_starts_without_effect(classes):
    net, x, labels = scramble(dit(num_classes=classes)), torch.randn(4, 1, 8, 8), torch.arange(4)
    before = net(x, 1.0, labels)
    net.backbone.add_span_input()
    after = net(x, 1.0, labels, span=0.5)
    after.square().sum().backward()
    assert torch.equal(after, before)
    assert [name for name, one in net.named_parameters() if not one.grad.any()] == []
    assert torch.equal(net(x, 1.0, None), net(x, 1.0, torch.full((4,), -1)))


def test_jvp_without_gradients_matches_central_differences():
    net = dit()
    net.backbone.add_span_input()
    scramble(net)
    point = (torch.randn(2, 1, 8, 8), torch.tensor([0.7, 2.0]), torch.tensor([0.2, 0.6]))
    direction = tuple(map(torch.randn_like, point))

    def denoise(net, x, sigma, span):
        return net(x, sigma, torch.arange(2), span=span)

    slope = tangent_of(denoise, net, point, direction)
    with torch.no_grad():
        above, below = (
            denoise(net, *(p + h * d for p, d in zip(point, direction, strict=True))) for h in (1e-3, -1e-3)
        )
    torch.testing.assert_close(slope, (above - below) / 2e-3, atol=1e-3, rtol=0)
    net.to(torch.bfloat16)
    torch.testing.assert_close(tangent_of(denoise, net, point, direction), slope, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    "precision",
    [
        "pure_bf16",
        *(pytest.param(one, marks=pytest.mark.soak) for one in ("fp32", "amp_bf16", "amp_fp16", "pure_fp16")),
    ],
)
def test_dmd2_learns_the_same_with_recompute(tmp_path, precision):
    images = [{"real": torch.rand(1, 8, 8), "condition": index} for index in range(4)]
    weights = []
    for recompute in (False, True):
        torch.manual_seed(0)
        method = scramble(DMD2({"net": {**SMALL_DIT, "dropout": 0.1}, "student_update_freq": 2}))
        config = {
            "name": f"recompute-{recompute}",
            "trainer": {"max_iter": 2},
            "dataloader_train": {"batch_size": 4},
            "strategy": {"precision": precision, "recompute": recompute},
        }
        milepost.Trainer(config, root=tmp_path, callbacks=[milepost.GradClipCallback(1.0)]).run(method, images)
        weights.append(method.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert 0 < milepost.open(tmp_path)["recompute-True"].curve("grad_norm/net").values[0] < torch.inf


@pytest.mark.parametrize("key", ["patch_size", "heads"])
def test_sizes_that_do_not_divide_are_refused(key):
    with pytest.raises(UsageError, match=f"multiple of dit.{key}=3"):
        EDM({"net": {"type": "dit", "dit": {key: 3}}})
