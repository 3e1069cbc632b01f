import numpy as np
import pytest
import torch
from numpy.linalg import norm

import milepost
from milepost.core.training.config import OptimizerConfig
from milepost.core.training.optimization.optimizers import build_optimizer
from tests.support.compare import assert_same_run
from tests.support.toys import Regression, train

SHAPES = {"conv.weight": (4, 3, 2), "conv.bias": (4,), "norm.weight": (4,), "head.weight": (2, 4)}
LR, DECAY, MOMENTUM, BETA1, BETA2, EPS, TRUST = 0.1, 0.05, 0.8, 0.7, 0.95, 1e-3, 0.02
SETTINGS = {"lr": LR, "weight_decay": DECAY, "momentum": MOMENTUM, "betas": (BETA1, BETA2), "eps": EPS}


def adam_direction(g, state):
    t = state["t"] = state.get("t", 0) + 1
    m = state["m"] = BETA1 * state.get("m", 0) + (1 - BETA1) * g
    v = state["v"] = BETA2 * state.get("v", 0) + (1 - BETA2) * g**2
    return (m / (1 - BETA1**t)) / (np.sqrt(v / (1 - BETA2**t)) + EPS)


def sgd(w, g, state, lr, excluded):
    state["v"] = MOMENTUM * state.get("v", 0) + g + DECAY * w
    return w - lr * state["v"]


def adam(w, g, state, lr, excluded):
    return w - lr * adam_direction(g + DECAY * w, state)


def adamw(w, g, state, lr, excluded):
    return w - lr * (adam_direction(g, state) + DECAY * w)


def lars(w, g, state, lr, excluded):
    update = g if excluded else TRUST * norm(w) / (norm(g) + DECAY * norm(w)) * (g + DECAY * w)
    state["v"] = MOMENTUM * state.get("v", 0) + lr * update
    return w - state["v"]


def lamb(w, g, state, lr, excluded):
    r = adam_direction(g, state)
    return w - lr * (r if excluded else norm(w) / norm(r + DECAY * w) * (r + DECAY * w))


def assert_follows(rule, excluded, **settings):
    rng = np.random.default_rng(0)
    expected = {name: rng.normal(size=shape) for name, shape in SHAPES.items()}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in expected.items()}
    config = OptimizerConfig(type=rule.__name__, trust_coefficient=TRUST, **SETTINGS, **settings)
    optimizer, states = build_optimizer(config, tensors), {name: {} for name in SHAPES}
    [group] = optimizer.param_groups
    for step in range(1, 7):
        group["lr"] = LR / step
        grads = {name: rng.normal(size=shape) for name, shape in SHAPES.items() if (name, step) != ("head.weight", 2)}
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[name]) if name in grads else None
        optimizer.step()
        for name, grad in grads.items():
            expected[name] = rule(expected[name], grad, states[name], LR / step, name in excluded)
            np.testing.assert_array_equal(tensors[name].grad, grad)
        for name, tensor in tensors.items():
            np.testing.assert_allclose(tensor.detach(), expected[name], rtol=1e-10, err_msg=f"{name}, step {step}")


@pytest.mark.parametrize("rule", [sgd, adam, adamw, lars, lamb])
def test_updates_follow_the_papers_rule(rule):
    assert_follows(rule, {"conv.bias", "norm.weight"})


@pytest.mark.parametrize("rule", [lars, lamb])
@pytest.mark.parametrize(
    ("exclude", "names"),
    [([], ()), ("head.*", {"head.weight"}), (["*.bias", "head.weight"], {"conv.bias", "head.weight"}), ("*", SHAPES)],
)
def test_patterns_replace_the_default_exclusions(rule, exclude, names):
    assert_follows(rule, names, exclude=exclude)


@pytest.mark.parametrize("kind", ["lars", "lamb"])
def test_a_zero_layer_moves_and_a_zero_gradient_moves_nothing(kind):
    zero, idle = torch.zeros(2, 2), torch.ones(2, 2)
    zero.grad, idle.grad = torch.ones(2, 2), torch.zeros(2, 2)
    build_optimizer(OptimizerConfig(type=kind, lr=0.1), {"zero": zero, "idle": idle}).step()
    torch.testing.assert_close(zero, torch.full((2, 2), -0.1))
    assert idle.equal(torch.ones(2, 2))


@pytest.mark.parametrize("kind", ["lars", "lamb"])
def test_a_step_reads_no_value_on_the_host(kind):
    tensors = {name: torch.empty(shape, device="meta") for name, shape in SHAPES.items()}  # Reading one would raise.
    for tensor in tensors.values():
        tensor.grad = torch.empty_like(tensor)
    optimizer = build_optimizer(OptimizerConfig(type=kind, **SETTINGS), tensors)
    optimizer.step()
    assert len(optimizer.state) == len(SHAPES)


def test_an_exclusion_that_would_do_nothing_is_refused(tmp_path):
    with pytest.raises(milepost.UsageError, match=r"'0.bais' matches no parameter.*'0.bias'"):
        train(tmp_path, model=Regression({"net_optimizer": {"type": "lars", "exclude": "0.bais"}}))
    with pytest.raises(milepost.UsageError, match="lars and lamb, not adamw"):
        Regression({"net_optimizer": {"type": "adamw", "exclude": "*.bias"}})


@pytest.mark.parametrize("kind", ["sgd", "adamw", "lars", "lamb"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind):
    config = {"net_optimizer": {"type": kind, **SETTINGS, "warmup_iter": 2, "decay": "cosine", "decay_iter": 8}}
    train(tmp_path, model=Regression(config), max_iter=3)
    resumed = train(tmp_path, model=Regression(config))
    assert resumed.attempts[1].base.step == 3
    assert_same_run(resumed, train(tmp_path, "whole", model=Regression(config)))


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_iter": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_iter": 2, "decay": "linear"}, [0.5, 1, 0.75, 0.5, 0.25, 0]),
        ({"warmup_iter": 3, "decay": "cosine"}, [1 / 3, 2 / 3, 1, 0.75, 0.25, 0]),
        ({"decay": "linear", "decay_iter": 4, "final_lr_ratio": 0.2}, [0.8, 0.6, 0.4, 0.2, 0.2, 0.2]),
    ],
)
def test_the_scheduled_rate_is_applied_and_logged(tmp_path, schedule, factors):
    class Slope(milepost.Method):
        def __init__(self, config):
            super().__init__(config)
            self.net = torch.nn.ParameterList([torch.zeros((), dtype=torch.float64)])

        def training_step(self, data_batch, iteration):
            return self.net[0] * 1

    model = Slope({"net_optimizer": {"type": "sgd", "momentum": 0, "lr": LR, **schedule}})
    run = train(tmp_path, model=model)
    assert run.curve("lr/net").values == pytest.approx([LR * factor for factor in factors])
    assert model.net[0].item() == pytest.approx(-LR * sum(factors))
