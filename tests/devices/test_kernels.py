"""Which of torch's kernels a run gets."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import milepost
from milepost.core.networks.config import NetConfig
from milepost.core.networks.denoiser import build_denoiser
from milepost.core.run.determinism import deterministic_where_possible, insist_on_determinism
from tests.support.toys import Regression, train


def switches():
    return (
        torch.get_deterministic_debug_mode(),
        torch.backends.cudnn.benchmark,
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
    )


def without_a_deterministic_kernel(device):
    return torch.zeros(2, device=device).put_(torch.tensor([0, 0], device=device), torch.ones(2, device=device))


def test_a_trainer_is_deterministic_where_it_can_be_and_only_while_it_runs(tmp_path, monkeypatch, torch_settings):
    seen = set()

    class Careless(Regression):
        def training_step(self, data_batch, iteration):
            seen.add(switches())
            without_a_deterministic_kernel(data_batch[0].device)
            return super().training_step(data_batch, iteration)

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = switches()
    with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
        assert train(tmp_path, model=Careless()).status == "COMPLETED"
    assert (seen, switches()) == ({(1, False, False, False)}, before)

    seen.clear()
    train(tmp_path, "off", model=Careless(), deterministic=False)
    with milepost.start("own", root=tmp_path):
        seen.add(switches())
    assert seen == {before}

    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        train(tmp_path, "strict", model=Careless())


def test_a_chosen_operator_is_not_let_off_with_a_warning(device, torch_settings):
    kept = [insist_on_determinism(("put_",), device.type.upper())]
    try:
        assert without_a_deterministic_kernel(device).tolist() == [1, 0]
        with deterministic_where_possible():
            with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
                without_a_deterministic_kernel(device)
            assert torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        kept.pop()._destroy()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_has_the_same_gradients_every_time(device, dtype, torch_settings):
    """With few heads and a long sequence, CUDA's kernels would split the keys and add up in any order."""
    inputs = torch.randn(3, 1, 2, 4096 if device.type == "cuda" else 64, 64, dtype=dtype, device=device)
    inputs.requires_grad_()
    with deterministic_where_possible():
        first, *rest = (
            torch.autograd.grad(F.scaled_dot_product_attention(*inputs).square().sum(), inputs)[0] for _ in range(5)
        )
    assert all(torch.equal(first, one) for one in rest)


@pytest.mark.parametrize("kind", ["unet", "edm2"])
def test_the_networks_give_attention_what_its_fused_kernels_need(device, kind):
    strides = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.scaled_dot_product_attention:
                strides.extend(one.stride(-1) for one in args)
            return function(*args, **(kwargs or {}))

    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    if device.type == "cpu":  # The networks take their other branch on any device but that.
        device = torch.device("meta")
        backends.append(SDPBackend.MATH)
    net = build_denoiser(NetConfig(type=kind, attn_resolutions=[8, 4])).to(device)
    with Noting(), sdpa_kernel(backends):
        net(torch.zeros(2, *net.image_shape, device=device), 1.0)
    assert set(strides) == {1}
