import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from milepost.core.checkpoint.decode import load_checkpoint
from milepost.core.checkpoint.state import capture, parameter_paths, restore
from milepost.core.errors import StateError


def training(seed, kind=torch.optim.AdamW, dtype=torch.float32, width=8):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1)).to(dtype)
    optimizer = kind(net.parameters(), lr=0.01)
    return {
        "model": {"net": net},
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]),
        "noise": torch.Generator().manual_seed(seed),
        "scale": np.random.default_rng(seed),
    }


def train(objects, steps):
    net = objects["model"]["net"]
    for _ in range(steps):
        x = torch.randn(6, 4, generator=objects["noise"], dtype=net[0].weight.dtype)
        objects["optimizer"].zero_grad()
        (net(x) - objects["scale"].random()).square().mean().backward()
        objects["optimizer"].step()
        objects["scheduler"].step()
    return net.state_dict()


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adafactor])
def test_training_continues_bit_for_bit(save, kind, dtype):
    stopped, resumed = training(0, kind, dtype), training(1, kind, dtype)
    train(stopped, 3)
    restore(resumed, load_checkpoint(save(capture(stopped) | {"_milepost": {}})), "a")
    assert_equal(train(resumed, 4), train(training(0, kind, dtype), 7))


def test_every_misfit_is_named_in_one_error_and_nothing_changes():
    source, target = training(0, width=9), training(1)
    train(source, 1)
    saved = capture(source)
    weights = saved["model"]["net"]
    weights["stray"] = weights.pop("0.bias")
    weights["2.bias"] = weights["2.bias"].double()
    saved["other"] = saved.pop("scheduler")
    saved["scale"] = np.random.MT19937().state
    before = copy.deepcopy(target["model"]["net"].state_dict())
    with pytest.raises(StateError) as caught:
        restore(target, saved, "checkpoint a@1")
    for expected in [
        "checkpoint a@1",
        "missing from the checkpoint: 'scheduler'",
        "extra in the checkpoint: 'other'",
        "missing from the checkpoint: '0.bias'",
        "extra in the checkpoint: 'stray'",
        "'0.weight' has shape (9, 4) in the checkpoint, but (8, 4) here",
        "'2.bias' is float64",
        "'exp_avg' of parameter 0 has shape (9, 4)",
        "state['scale']",
    ]:
        assert expected in str(caught.value)
    assert_equal(target["model"]["net"].state_dict(), before)
    assert not target["optimizer"].state and target["noise"].initial_seed() == 1


def test_other_optimizers_and_schedulers_are_refused():
    a, b = nn.Linear(1, 1).parameters()
    saved = capture({"o": torch.optim.Adam([a, b])})
    for optimizer, expected in [
        (torch.optim.Adam([a]), "2 parameters"),
        (torch.optim.Adam([{"params": [a]}, {"params": [b]}]), "1 parameter groups"),
        (torch.optim.SGD([a, b]), "another kind"),
    ]:
        with pytest.raises(StateError, match=expected):
            restore({"o": optimizer}, saved, "a")
    saved = capture({"s": torch.optim.lr_scheduler.StepLR(optimizer, 1)})
    with pytest.raises(StateError, match="T_max"):
        restore({"s": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)}, saved, "a")


def test_tied_weights_refuse_two_values():
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    with pytest.raises(StateError, match="tied here"):
        restore({"net": tied}, capture({"net": untied}), "a")


def test_state_moves_between_plain_compiled_and_wrapped_modules(save):
    def build(outer, inner):
        net = outer(nn.Sequential(OrderedDict(module=inner(nn.Linear(2, 2)), norm=inner(nn.BatchNorm1d(2)))))
        return {"net": net}

    def compiled(module):
        return torch.compile(module, backend="eager")

    wrappers = [lambda m: m, compiled, nn.DataParallel, lambda m: compiled(nn.DataParallel(m))]
    plain = build(wrappers[0], wrappers[0])["net"]
    for outer in wrappers:
        for inner in wrappers:
            objects = build(outer, inner)
            restore(objects, load_checkpoint(save({"net": plain.state_dict()})), "a")
            assert_equal([p.cpu() for p in objects["net"].parameters()], list(plain.parameters()))
            captured = capture(objects)["net"]
            assert list(captured) == list(plain.state_dict()) and captured._metadata == plain.state_dict()._metadata
            assert parameter_paths(objects) == [("net", name) for name, _ in plain.named_parameters()]


def test_object_without_state_is_refused_by_name():
    with pytest.raises(StateError, match=r"state\['a'\]\['count'\] is a int"):
        capture({"a": {"count": 3}})


def test_the_scales_that_a_quantized_weight_lists_and_cannot_load_must_be_the_same():
    class Quantized(nn.Linear):
        def __init__(self, scale):
            super().__init__(2, 2)
            self.scale = torch.tensor(scale)

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}weight.absmax"] = self.scale

    first, second = nn.Sequential(Quantized(1.0)), nn.Sequential(Quantized(1.0))
    saved = capture({"model": first})
    restore({"model": second}, saved, "the checkpoint")
    assert torch.equal(second[0].weight, first[0].weight)
    with pytest.raises(StateError, match=r"0\.weight\.absmax differs"):
        restore({"model": nn.Sequential(Quantized(2.0))}, saved, "the checkpoint")
