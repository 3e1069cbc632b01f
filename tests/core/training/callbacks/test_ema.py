import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from milepost.core.errors import StateError, UsageError
from milepost.core.training.callbacks.ema import EMACallback
from milepost.core.training.config import Config
from tests.support.by_hand import end_step, logged_by


def network(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)).to(dtype)


def started(dtype=torch.float32, **arguments):
    torch.manual_seed(0)
    model, callback = SimpleNamespace(net=network(dtype), ema=network(dtype)), EMACallback(**arguments)
    callback.on_model_init_end(model)
    return model, callback


def flat(module):
    return torch.cat([parameter.detach().double().flatten() for parameter in module.parameters()])


def train(model, callback, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in model.net.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
        end_step(callback, model, step)


def test_power_beta_has_the_reference_value_and_counts_resume_iter():
    model, callback = started(type="power")
    points, model.resume_iter = logged_by(callback), 7
    end_step(callback, model, 3)
    assert points == {"ema/ema_beta": [pytest.approx(0.15056980731, abs=1e-11)]}


@pytest.mark.parametrize(
    "config",
    [
        None,
        Config.model_validate({"trainer": {"batch_size_global": 256}}),
        SimpleNamespace(trainer=SimpleNamespace(batch_size_global=256)),
        SimpleNamespace(dataloader_train=SimpleNamespace(batch_size=256)),
        SimpleNamespace(dataloader_train=SimpleNamespace(batch_size=64), trainer=SimpleNamespace(grad_accum_rounds=4)),
    ],
)
def test_halflife_beta_uses_the_global_batch(config):
    callback = EMACallback(type="halflife", batch_size=256 if config is None else 3)
    callback.config = config
    assert callback.beta_at(100) == pytest.approx(0.87055056330, abs=1e-11)
    assert callback.beta_at(10**6) == 0.5 ** (256 / 500_000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("arguments", "beta"),
    [
        ({"beta": 0.999}, lambda n: 0.999),
        ({"type": "power", "gamma": 6.94}, lambda n: (1 - 1 / n) ** 7.94),
        ({"type": "halflife", "batch_size": 8}, lambda n: 0.5 ** (20 / n)),
    ],
)
def test_average_follows_a_float64_reference(dtype, arguments, beta):
    model, callback = started(dtype, **arguments)
    expected = flat(model.net)
    for n in range(1, 41):
        train(model, callback, [n])
        expected = beta(n) * expected + (1 - beta(n)) * flat(model.net)
    torch.testing.assert_close(flat(model.ema), expected, atol=2e-6, rtol=0)
    assert not model.ema.training
    assert {(p.dtype, p.requires_grad) for p in model.ema.parameters()} == {(torch.float32, False)}


def test_buffers_are_copied_even_when_replaced():
    model, callback = started()
    model.net(torch.randn(5, 4))
    model.net[1].running_var = torch.full((6,), 3.0)
    end_step(callback, model, 1)
    torch.testing.assert_close(dict(model.ema.named_buffers()), dict(model.net.named_buffers()), atol=0, rtol=0)


def test_nothing_happens_before_start_iter_and_then_the_net_is_copied():
    model, callback = started(start_iter=3, beta=0.5)
    points, first = logged_by(callback), flat(model.net)
    train(model, callback, [1, 2])
    assert torch.equal(flat(model.ema), first)
    train(model, callback, [3])
    assert torch.equal(flat(model.ema), flat(model.net))
    train(model, callback, [4])
    assert points == {"ema/ema_beta": [0.0, 0.5]}


@pytest.mark.parametrize("stop", [3, 4, 7])
def test_counting_only_net_updates_resumes_exactly(stop):
    def start():
        model, callback = started(type="power", gamma=1, start_iter=2, only_on_net_update=True)
        model.updated_modules = lambda iteration: ("critic",) if iteration % 2 else ("net",)
        return model, callback

    unbroken, callback = start()
    points = logged_by(callback)
    train(unbroken, callback, range(1, 11))
    assert points["ema/ema_beta"] == pytest.approx([0, 4 / 9, 9 / 16, 16 / 25])

    first, before = start()
    train(first, before, range(1, stop + 1))
    second, after = start()
    second.net.load_state_dict(first.net.state_dict())
    second.ema.load_state_dict(first.ema.state_dict())
    after.load_state_dict(before.state_dict())
    train(second, after, range(stop + 1, 11))
    assert torch.equal(flat(second.ema), flat(unbroken.ema))
    with pytest.raises(StateError, match="only_on_net_update"):
        after.load_state_dict({})


def test_each_callback_of_a_trainer_makes_its_own_average():
    model, trainer = nn.ModuleDict({"net": network()}), SimpleNamespace()
    fast, slow, twin = EMACallback(beta=0), EMACallback(beta=1, ema_name="slow"), EMACallback()
    fast.trainer = slow.trainer = twin.trainer = trainer
    fast.on_model_init_end(model)
    slow.on_model_init_end(model)
    first = flat(model.net)
    train(model, fast, [1])
    end_step(slow, model, 1)
    assert list(model) == ["net", "ema", "slow"]
    assert torch.equal(flat(model.ema), flat(model.net))
    assert torch.equal(flat(model.slow), first)
    slow.reset(model)
    assert torch.equal(flat(model.slow), flat(model.net))
    with pytest.raises(UsageError, match="two EMA callbacks"):
        twin.on_model_init_end(model)


def test_an_ema_of_none_is_left_alone():
    model, callback = SimpleNamespace(net=network(), ema=None), EMACallback()
    callback.trainer, points = SimpleNamespace(), logged_by(callback)
    callback.on_model_init_end(model)
    end_step(callback, model, 1)
    assert model.ema is None
    assert not points


def test_master_weights_are_averaged_in_place_of_the_parameters():
    model, callback = started(torch.bfloat16, beta=0.5)
    first = flat(model.net)
    model.master_weights = {"net": {name: p.detach().float() + 2e-4 for name, p in model.net.named_parameters()}}
    end_step(callback, model, 1)
    torch.testing.assert_close(flat(model.ema), first + 1e-4, atol=2e-7, rtol=0)


def test_a_compiled_net_gives_the_same_average():
    plain, callback = started(beta=0.5)
    compiled = copy.deepcopy(plain)
    compiled.net[0] = torch.compile(compiled.net[0], backend="eager")
    compiled.net = torch.compile(compiled.net, backend="eager")
    train(plain, callback, [1, 2])
    train(compiled, EMACallback(beta=0.5), [1, 2])
    assert torch.equal(flat(compiled.ema), flat(plain.ema))


def test_an_ema_of_another_shape_is_refused():
    with pytest.raises(UsageError, match="differ in weight"):
        EMACallback().on_model_init_end(SimpleNamespace(net=nn.Linear(1, 2), ema=nn.Linear(3, 2)))


@pytest.mark.parametrize(
    ("key", "value"),
    [("type", "linear"), ("beta", 1.5), ("beta", float("nan")), ("start_iter", -1), ("ema_name", "net")],
)
def test_impossible_arguments_are_named(key, value):
    with pytest.raises(UsageError, match=f"EMACallback: {key}={value!r}"):
        EMACallback(**{key: value})
