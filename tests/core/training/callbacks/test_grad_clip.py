import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from milepost.core.errors import MilepostError, UsageError
from milepost.core.training.callbacks.grad_clip import GradClipCallback
from tests.support.by_hand import logged_by


def with_gradients(value=None, dtype=torch.float32):
    module = nn.Linear(7, 5).to(dtype)
    for parameter in module.parameters():
        parameter.grad = torch.randn_like(parameter) if value is None else torch.full_like(parameter, value)
    return module


def norm_of(module):
    return nn.utils.get_total_norm([parameter.grad for parameter in module.parameters()])


def step(callbacks, trainer, iteration=1, **gradients):
    """One step that updates the named modules; returns the model and whether the update was skipped."""
    model = SimpleNamespace(**{"net": with_gradients(100.0)} | {k: with_gradients(v) for k, v in gradients.items()})
    norms, flags = {name: norm_of(getattr(model, name)) for name in gradients}, []
    trainer.grad_norms, trainer.skip_update = lambda: norms, flags.append
    for callback in callbacks:
        callback.trainer = trainer
        callback.on_optimizer_step_begin(model, iteration=iteration)
    return model, any(flags)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("share", [0.01, 0.99, 1.0, 1.01, 1.06, 50])
def test_clipping_gives_the_bits_of_torch(share, dtype):
    torch.manual_seed(0)
    net = with_gradients(dtype=dtype)
    twin, limit = copy.deepcopy(net), share * norm_of(net).item()
    twin.weight.grad, twin.bias.grad = net.weight.grad.clone(), net.bias.grad.clone()
    nn.utils.clip_grad_norm_(twin.parameters(), limit)
    GradClipCallback(limit).on_optimizer_step_begin(SimpleNamespace(net=net))
    assert torch.equal(net.weight.grad, twin.weight.grad)
    assert torch.equal(net.bias.grad, twin.bias.grad)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_alone_a_bad_gradient_makes_the_optimizer_skip(bad):
    net = with_gradients()
    net.bias.grad[0], before = bad, net.weight.detach().clone()
    GradClipCallback(None).on_optimizer_step_begin(SimpleNamespace(net=net))
    torch.optim.AdamW(net.parameters()).step()
    assert torch.equal(net.weight, before)


def test_only_the_chosen_module_is_clipped_and_only_when_it_steps():
    model, skipped = step([GradClipCallback(2)], SimpleNamespace(), net=5.0, critic=5.0)
    assert not skipped
    assert norm_of(model.net).item() == pytest.approx(2)
    assert model.critic.weight.grad.eq(5).all()
    model, _ = step([GradClipCallback(2)], SimpleNamespace(), critic=5.0)
    assert model.net.weight.grad.eq(100).all()


def test_one_of_several_callbacks_logs_the_skipped_steps():
    callbacks, trainer = [GradClipCallback(), GradClipCallback(model_key="critic")], SimpleNamespace()
    first, second = map(logged_by, callbacks)
    skips = [step(callbacks, trainer, net=1.0, critic=value)[1] for value in (1.0, math.nan, 1.0, math.inf)]
    assert skips == [False, True, False, True]
    assert (first, second) == ({"grad_clip/skipped_steps": [0, 1, 1, 2]}, {})


def test_a_streak_survives_the_steps_of_other_modules_and_a_resume():
    before, after = GradClipCallback(max_skips=3), GradClipCallback(max_skips=3)
    for value in (math.nan, math.nan, 1.0, math.nan, math.nan):
        step([before], SimpleNamespace(), net=value)
        step([before], SimpleNamespace(), critic=1.0)
    after.load_state_dict(before.state_dict())
    with pytest.raises(MilepostError, match="by step 11, 3 updates of 'net' in a row"):
        step([after], SimpleNamespace(), 11, net=math.nan)


def test_counting_in_tensors_finds_a_streak_that_ended_between_two_checks():
    callback, flags = GradClipCallback(max_skips=3), []

    def advance(iteration, value):
        model = SimpleNamespace(net=with_gradients(value))
        flags.append(bool(callback._step_on_device(model, {"net": norm_of(model.net)}, iteration)))

    for iteration, value in enumerate([math.nan, 1.0, 1.0, 1.0, math.nan, math.inf, math.nan, 1.0], start=1):
        advance(iteration, value)
    assert flags == [True, False, False, False, True, True, True, False]
    advance(9, 1.0)  # This check sends the counts on their way, and the next one reads them.
    with pytest.raises(MilepostError, match="by step 12"):
        advance(12, 1.0)
    assert callback.state_dict()["skipped_steps"] == 4


def test_an_unknown_model_key_names_the_nearest():
    model = SimpleNamespace(net=with_gradients(), fake_score=with_gradients())
    with pytest.raises(UsageError, match="Did you mean 'fake_score'"):
        GradClipCallback(model_key="fakescore").on_train_begin(model)


def test_two_callbacks_may_not_clip_one_module():
    model, first, second = SimpleNamespace(net=with_gradients()), GradClipCallback(1), GradClipCallback(2)
    first.trainer = second.trainer = SimpleNamespace()
    first.on_train_begin(model)
    with pytest.raises(UsageError, match="two GradClipCallbacks"):
        second.on_train_begin(model)
