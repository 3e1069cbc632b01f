"""What a `state_dict` leaves out, and `Values`: a run that is cut twice must end as one that is not."""

import collections
import contextlib
import copy
import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import milepost
from milepost.core.errors import StateError
from tests.support.compare import curves, leaves

SCENES = []


def scene(build):
    """`build()` gives the state, and a function of the step that gives a number to log."""
    SCENES.append(build)
    return build


def net(*layers):
    return nn.Sequential(*layers or (nn.Linear(3, 5), nn.Dropout(0.3)), nn.Linear(5, 1))


def fit(model, optimizer, x=None):
    loss = (model(torch.randn(4, 3) if x is None else x) - 1).square().mean()
    model.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def usual(model, optimizer=None, at_3=lambda: None, **more):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.1)

    def step(number):
        if number == 3:
            at_3()
        return fit(model, optimizer)

    return {"model": model, "optimizer": optimizer, **more}, step


@scene
def thawed_and_frozen_layers():
    model = net()
    model[0].requires_grad_(False)
    return usual(model, at_3=lambda: (model[0].requires_grad_(True), model[2].bias.requires_grad_(False)))


@scene
def a_layer_in_eval_mode():
    model = net()
    return usual(model, at_3=model[1].eval)


@scene
def an_added_parameter_group():
    model = net()
    optimizer = torch.optim.Adam(model[2].parameters(), 0.1)
    return usual(model, optimizer, lambda: optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.5}))


@scene
def lazy_layers():
    return usual(net(nn.LazyLinear(5), nn.LazyBatchNorm1d()))


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(0, 3))
        self.register_buffer("first", None)
        self.noise = torch.Generator().manual_seed(5)

    def forward(self, x):
        self.rows = torch.cat([self.rows, x[:1]])
        if self.first is None:
            self.first = x[0].clone()
        return x + self.rows.sum(0) + self.first + torch.randn(3, generator=self.noise)


@scene
def buffers_that_grow_or_appear_and_a_layers_generator():
    return usual(net(Queue(), nn.Linear(3, 5)))


class Frugal(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("moment", torch.zeros_like(parameter, dtype=torch.bfloat16))
            parameter.sub_(moment.mul_(0.7).add_(parameter.grad), alpha=self.param_groups[0]["lr"])


class Sharing(torch.optim.Optimizer):
    """It shares its groups with the optimizer inside, and its `state_dict` knows nothing of that one."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.inner.step()


class Nesting(Sharing):
    def state_dict(self):
        return {"inside": self.inner.state_dict()}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inside"])


@scene
def narrow_moments_in_a_wrapper_that_leaves_them_out():
    model = net()
    return usual(model, Sharing(Frugal(model.parameters(), {"lr": 0.1})))


@scene
def narrow_moments_in_a_wrapper_with_its_own_keys():
    model = net()
    return usual(model, Nesting(Frugal(model.parameters(), {"lr": 0.1})))


@scene
def the_sums_of_metrics():
    metrics = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric(), "all": torchmetrics.CatMetric()})

    def step(number):
        metrics.update(torch.rand(()))
        return sum(value.sum() for value in metrics.compute().values())

    return {"metrics": metrics}, step


@scene
def generators_of_each_kind_and_their_children():
    state = {"new": np.random.default_rng(0), "old": np.random.RandomState(0), "python": random.Random(0)}
    return state, lambda number: state["new"].spawn(1)[0].random() + state["old"].randn() + state["python"].gauss()


class Jittered:
    def __init__(self):
        self.noise = np.random.default_rng(0)
        self.transforms = [abs, random.Random(0).gauss]

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return self.transforms[1](index + self.noise.random(), 1)


@scene
def a_data_set_with_its_own_generators():
    batches = milepost.Batches(Jittered(), 2)
    return {"data": batches}, lambda number: next(batches).sum()


@scene
def torchdatas_loader_with_its_own_generator():
    loader = StatefulDataLoader(torch.arange(8.0), 2, shuffle=True, generator=torch.Generator().manual_seed(1))
    batches = (batch for _ in range(9) for batch in loader)
    return {"data": loader}, lambda number: next(batches)[0] + torch.rand(())


class Walker:
    def __init__(self):
        self.place = 0.0
        self.move = lambda place: place + random.random()


@scene
def values_under_other_names():
    walker = Walker()
    recent = collections.deque(maxlen=3)
    table = np.zeros(4)
    scale = torch.ones((), requires_grad=True)
    optimizer = torch.optim.Adam([scale], 0.1)
    rows = torch.arange(12.0)
    held = milepost.Values(walker=walker, recent=recent, table=table, scale=scale, row=rows[:1], allow_pickle=True)

    def step(number):
        walker.place = walker.move(walker.place)
        recent.append(walker.place)
        table[number % 4] += held.row.item()
        held.row = rows[number : number + 1]
        scale.square().backward()
        optimizer.step()
        optimizer.zero_grad()
        return sum(recent) + table.sum() + scale + rows.sum()

    return {"held": held, "optimizer": optimizer}, step


@scene
def a_sum_of_losses_and_a_copy_of_the_best_model():
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    held = milepost.Values(total=0, best=None, allow_pickle=True)

    def step(number):
        held.total += fit(model, optimizer)
        if number % 4 == 1:
            held.best = copy.deepcopy(model)
        return held.total + held.best[0].bias[0]

    return {"model": model, "optimizer": optimizer, "held": held}, step


def launch(name, build, cut_at=None):
    random.seed(0)
    torch.manual_seed(0)
    state, step = build()
    with contextlib.suppress(ZeroDivisionError), milepost.start(name, state=state, save_every=2) as run:
        for number in run.steps(11):
            run.log({"x": step(number)})
            assert 1 / (number - (cut_at or 0))
    return milepost.open("runs")[name]


@pytest.mark.filterwarnings("ignore:.*set_vital")
@pytest.mark.parametrize("build", SCENES)
def test_it_is_restored(build, capsys):
    for cut_at in (2, 6, 8, None):
        run = launch("cut", build, cut_at)
    assert curves(run) == curves(launch("whole", build))
    assert [one.verdict for one in run.attempts[1:]] == ["verified"] * 3
    assert "warning" not in capsys.readouterr().err


def test_a_group_that_the_top_of_an_epoch_adds_is_added_once():
    def train(name, cut_at=None):
        torch.manual_seed(0)
        model = net()
        optimizer = torch.optim.Adam(model[2].parameters(), 0.1)
        state = {"model": model, "optimizer": optimizer}
        with contextlib.suppress(ZeroDivisionError), milepost.start(name, state=state, save_every=1) as run:
            for epoch in run.epochs(3):
                if epoch == 1:
                    optimizer.add_param_group({"params": model[0].parameters()})
                for x in run.batches(DataLoader(torch.ones(6, 3), 2)):
                    fit(model, optimizer, x)
                    assert 1 / (run.step - (cut_at or 0))
        return leaves([model.state_dict(), optimizer.state_dict()])

    assert [train("cut", cut_at) for cut_at in (4, 6, 9, None)][-1] == train("whole")


def test_a_buffer_of_another_shape_that_did_not_grow_is_refused():
    for width, expected in ((3, contextlib.nullcontext()), (4, pytest.raises(StateError, match="running_mean"))):
        with expected, milepost.start("a", state={"norm": nn.BatchNorm1d(width, affine=False)}) as run:
            list(run.steps(1))


def test_only_a_script_that_allows_it_pickles_or_unpickles():
    with pytest.raises(StateError, match=r"state\['held'\]\['walker'\].*allow_pickle"):
        milepost.start("a", state={"held": milepost.Values(walker=Walker())})
    with milepost.start("a", state={"held": milepost.Values(walker=Walker(), allow_pickle=True)}) as run:
        list(run.steps(1))
    assert type(milepost.load_checkpoint(milepost.open("runs")["a"].checkpoints[-1].path)["held"]["walker"]) is bytes
    with pytest.raises(StateError, match="'walker' as a pickle"):
        milepost.start("a", state={"held": milepost.Values(walker=None)})
