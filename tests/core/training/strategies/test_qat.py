import copy

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import milepost
from milepost.analysis.scoring.sampling import sample_checkpoint
from milepost.core.errors import UsageError
from milepost.core.methods.edm import EDM
from milepost.core.training.strategies.qat import apply_qat, unquantised
from milepost.observers.samples import draw_samples
from tests.support.compare import curves, final_state, leaves
from tests.support.denoisers import image_batch, small_method
from tests.support.toys import Regression, regression_data


class Operands(TorchFunctionMode):
    """The input and the weight that each matrix product or convolution really gets."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("linear", "conv")):
            self.seen.append((args[0].detach(), args[1].detach()))
        return func(*args, **(kwargs or {}))


def quantised(net):
    assert apply_qat(net)
    return net


def levels(rows):
    return max(len(row.unique()) for row in rows)


def by_group(weight):
    return [weight[:64, 0], weight[:64, 1], weight[64:, 0], weight[64:, 1]]


LAYERS = {
    "linear": (lambda: nn.Linear(2000, 4), (3, 2000), list),
    "conv1d": (lambda: nn.Conv1d(128, 4, 9, padding=4, padding_mode="circular"), (3, 128, 16), list),
    "conv2d": (lambda: nn.Conv2d(128, 4, 3), (3, 128, 4, 4), list),
    "transposed": (lambda: nn.ConvTranspose2d(128, 4, 4, groups=2), (3, 128, 4, 4), by_group),
}


@pytest.mark.parametrize(("build", "shape", "channels"), LAYERS.values(), ids=LAYERS)
def test_each_output_channel_and_each_sample_gets_its_own_256_levels(build, shape, channels):
    torch.manual_seed(0)
    layer, x = quantised(build()), torch.randn(shape)
    for index, row in enumerate([*channels(layer.weight.data), *x]):
        row.mul_(10.0 ** (index % 4))  # With one scale for all, the small rows would round to zero.
    with Operands() as operands:
        layer(x)
    [(given, weight)] = operands.seen
    assert levels(x) > 256 and levels(channels(layer.weight.data)) > 256
    assert 128 < levels(given) <= 256 and 128 < levels(channels(weight)) <= 255
    for rounded, exact in zip(channels(weight), channels(layer.weight.data), strict=True):
        assert (rounded - exact).abs().max() <= 0.501 * exact.abs().max() / 127
    assert all(len(row.unique()) > 128 for row in given)


def test_result_is_that_of_integer_arithmetic_and_gradients_pass_straight_through():
    torch.manual_seed(0)
    layer, x = quantised(nn.Linear(32, 5)), torch.randn(7, 32, requires_grad=True)
    weight, low, high = layer.weight.detach(), x.detach().amin(1, True), x.detach().amax(1, True)
    weight_step, step = weight.abs().amax(1, True) / 127, (high - low) / 255
    weight_codes, codes = (weight / weight_step).round().long(), (x.detach() / step).round().long()
    output = layer(input=x)
    torch.testing.assert_close(output, (codes @ weight_codes.T) * step * weight_step.T + layer.bias)
    output.sum().backward()
    torch.testing.assert_close(layer.weight.grad, (codes * step).sum(0).expand(5, 32))
    torch.testing.assert_close(x.grad, (weight_codes * weight_step).sum(0).expand(7, 32))


def test_state_is_untouched_and_a_copy_uses_its_own_weights():
    plain, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 8)
    net = quantised(quantised(copy.deepcopy(plain)))
    twin, output = copy.deepcopy(net), net(x)
    assert leaves(net.state_dict()) == leaves(plain.state_dict())
    nn.init.zeros_(net[0].weight)
    assert torch.equal(twin.eval()(x), output) and not torch.equal(plain(x), output)
    assert len(net[0]._forward_pre_hooks) == 1


def test_empty_zero_and_overflowed_inputs():
    layer = quantised(nn.Linear(3, 2))
    layer(torch.empty(0, 3)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.zeros(2, 3))
    assert torch.equal(layer(torch.zeros(3)), layer.bias)
    for bad in (torch.inf, -torch.inf, torch.nan):  # Hiding one would hide an overflow from the loss scaler.
        assert not layer(torch.tensor([1.0, bad, 2.0])).isfinite().any()


def test_transformer_stays_quantised_in_evaluation_and_the_rest_is_named():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    plain, x, padding = nn.TransformerEncoder(layer, 1), torch.randn(2, 3, 8), torch.zeros(2, 3, dtype=torch.bool)
    net = quantised(copy.deepcopy(plain))
    assert unquantised(net) == ["layers.0.self_attn", "layers.0.self_attn.out_proj"]
    with torch.no_grad():
        evaluated = net.eval()(x, src_key_padding_mask=padding)
    assert (evaluated - net.train()(x)).abs().max() < (evaluated - plain(x)).abs().max() / 2


def train(root, name, model, data, **strategy):
    settings = {"max_iter": 3, "callbacks": {"ema": {"_target_": "milepost.EMACallback", "beta": 0.5}}}
    config = {"name": name, "trainer": settings, "strategy": strategy, "dataloader_train": {"batch_size": 4}}
    trainer = milepost.Trainer(config, root=root)
    trainer.run(model, data)
    return milepost.open(root)[name], trainer.strategies


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16", "amp_fp16", "pure_bf16", "pure_fp16"])
def test_qat_changes_training_and_recompute_changes_no_bit_of_it(tmp_path, precision):
    def run(name, **strategy):
        return train(tmp_path, name, Regression(), regression_data(), precision=precision, **strategy)

    (plain, _), (alone, _), (both, applied) = run("a"), run("b", qat=True), run("c", recompute=True, qat=True)
    assert applied == ["qat", "recompute"] + [precision] * (precision != "fp32")
    assert curves(both) == curves(alone)
    assert final_state(both, "model") == final_state(alone, "model")
    losses, exact = (torch.tensor(one.curve("loss/total_loss").values) for one in (alone, plain))
    assert not torch.equal(losses, exact)
    torch.testing.assert_close(losses, exact, rtol=0.1, atol=0)


def test_a_net_with_nothing_to_quantise_is_refused(tmp_path):
    model = Regression()
    model.net = nn.PReLU()
    with pytest.raises(UsageError, match="no layer that can be quantised"):
        train(tmp_path, "a", model, regression_data(), qat=True)


@pytest.mark.parametrize("weights", ["net", "ema"])
def test_sampling_a_checkpoint_quantises_as_the_run_did(tmp_path, weights):
    method, batch = small_method(EDM), image_batch()
    data = [{key: value[index] for key, value in batch.items()} for index in range(len(batch["real"]))]
    run, _ = train(tmp_path, "a", method, data, qat=True)
    samples = sample_checkpoint(run.checkpoints[-1].path, 4, steps=2, weights=weights)
    plain = small_method(EDM).net
    plain.load_state_dict(method.model_dict[weights].state_dict())
    assert torch.equal(samples.images, draw_samples(method, method.model_dict[weights].eval(), 4, 0, 2)[0])
    assert not torch.equal(samples.images, draw_samples(method, plain.eval(), 4, 0, 2)[0])
