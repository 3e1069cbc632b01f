"""A fork applies what it has constructed differently, and only that."""

import math
import os
import random
import time
import uuid
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs

import milepost
from milepost.core.errors import UsageError
from milepost.core.rng import capture_rng
from milepost.core.run.saving.run_state import RunState
from milepost.core.run.saving.seeds import changed_seeds, mark, with_seeds
from tests.support.compare import assert_same_run, curves, leaves


def go(name, state, step, last=12, before_loop=None, **options):
    """`step(state)` trains one step, and gives what to log."""
    with milepost.start(name, state=state, save_every=4, **options) as run:
        if before_loop:
            before_loop(state)
        for _ in run.steps(last):
            run.log(step(state))
    return milepost.open("runs")[name]


def values(run, metric):
    return run.curve(metric).values.tolist()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.fixture(autouse=True)
def _unseeded():
    random.seed()
    np.random.seed()
    torch.seed()


class Plain:
    """Its state is its attributes."""

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, saved):
        vars(self).update(saved)


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def step(self):
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])


class Power:
    def __init__(self, exponent):
        self.exponent = exponent

    def __call__(self, step):
        return (1 + step) ** -self.exponent


def buffers(**tensors):
    module = nn.Linear(3, 3)
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


# Rates.

SCHEDULES = {
    "cosine": lambda o, n: lrs.CosineAnnealingLR(o, 8 * n),
    "floor": lambda o, n: lrs.CosineAnnealingLR(o, 16, eta_min=0.001 * n),
    "restarts": lambda o, n: lrs.CosineAnnealingWarmRestarts(o, 2 + n, T_mult=2),
    "milestones": lambda o, n: lrs.MultiStepLR(o, [2, 8 + n, 11][: n + 1]),
    "linear": lambda o, n: lrs.LinearLR(o, 0.1 * n, total_iters=6 * n),
    "one cycle": lambda o, n: lrs.OneCycleLR(o, o.defaults["lr"], 10 + 5 * n, max_momentum=0.9 + n / 100),
    "cyclic": lambda o, n: lrs.CyclicLR(o, o.defaults["lr"], n, 3 * n),
    "callable": lambda o, n: lrs.LambdaLR(o, Power(n)),
    "chained": lambda o, n: lrs.ChainedScheduler([lrs.ConstantLR(o, 1 - n / 10, 20), lrs.StepLR(o, 3)]),
    "sequence": lambda o, n: lrs.SequentialLR(o, [lrs.LinearLR(o, 0.1, 1, 3 * n), lrs.PolynomialLR(o, 9)], [3 * n]),
    "other part": lambda o, n: lrs.SequentialLR(
        o, [lrs.ConstantLR(o), lrs.PolynomialLR(o, 9) if n == 1 else lrs.ExponentialLR(o, 0.9)], [3]
    ),
}


def scheduled(schedule, n, lr=0.1, wrap=lambda one: one):
    optimizer = torch.optim.Adam(nn.Linear(2, 1).parameters(), lr=lr)
    return {"optimizer": optimizer, "scheduler": wrap(schedule(optimizer, n))}


def step_schedule(state):
    group = state["optimizer"].param_groups[0]
    seen = {"lr": float(group["lr"]), "beta": group["betas"][0]}
    state["optimizer"].step()
    state["scheduler"].step()
    return seen


@pytest.mark.parametrize(("n", "lr"), [(2, 0.1), (1, 0.03)], ids=["schedule", "rate"])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_fork_has_the_rates_of_a_fresh_run_under_a_wrapper(schedule, n, lr):
    go("a", scheduled(schedule, 1, wrap=Wrapped), step_schedule, last=8)
    fresh = scheduled(schedule, n, lr, Wrapped)
    wanted = [step_schedule(fresh) for _ in range(12)]
    for step in (0, 8):
        fork = go(f"b{step}", scheduled(schedule, n, lr, Wrapped), step_schedule, fork=f"a@{step}")
        for metric in ("lr", "beta"):
            assert values(fork, metric)[step:] == pytest.approx([one[metric] for one in wanted[step:]])


def test_tensor_rate_follows_a_new_schedule():
    go("a", scheduled(SCHEDULES["cosine"], 1, torch.tensor(0.1)), step_schedule, last=8)
    state = scheduled(SCHEDULES["cosine"], 2, torch.tensor(0.2))
    fork = go("b", state, step_schedule, fork="a")
    wanted = [0.1 * (1 + math.cos(math.pi * step / 16)) for step in range(8, 12)]
    assert values(fork, "lr")[8:] == pytest.approx(wanted, rel=1e-5)
    assert isinstance(state["optimizer"].param_groups[0]["lr"], torch.Tensor)


def test_new_rate_keeps_what_a_plateau_has_taken_off():
    def step(state):
        state["scheduler"].step(1.0)
        return {"lr": state["optimizer"].param_groups[0]["lr"]}

    def plateau(optimizer, patience):
        return lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)

    go("a", scheduled(plateau, 2), step, last=4)
    assert values(go("b", scheduled(plateau, 50, 0.4), step, fork="a"), "lr")[3:] == pytest.approx([0.05] + [0.2] * 8)


def test_optimizer_that_a_wrapper_leaves_out_gets_the_new_rate():
    class Outer(torch.optim.SGD):
        def __init__(self, lr):
            parameters = list(nn.Linear(2, 1).parameters())
            super().__init__(parameters, lr=1)
            self.inner = torch.optim.Adam(parameters, lr=lr)

    def step(state):
        return {"lr": state["optimizer"].inner.param_groups[0]["lr"]}

    go("a", {"optimizer": Outer(0.1)}, step, last=4)
    assert values(go("b", {"optimizer": Outer(0.2)}, step, fork="a"), "lr") == [0.1] * 4 + [0.2] * 8


def test_schedule_that_ends_before_the_fork_is_refused():
    def cycle(optimizer, steps):
        return lrs.OneCycleLR(optimizer, 0.1, steps)

    go("a", scheduled(cycle, 20), step_schedule)
    with pytest.raises(UsageError, match=r"schedule of state\['scheduler'\] does not reach its step 12"):
        go("b", scheduled(cycle, 6), step_schedule, fork="a")
    assert os.listdir("runs") == ["a"]


def test_changes_survive_set_up_that_runs_again_and_are_told_once(capsys):
    def set_up(state):
        state["values"].count += 1

    def launch(name, n, **options):
        state = scheduled(SCHEDULES["cosine"], n, n / 10) | {"values": milepost.Values(count=0, weight=n)}
        return go(name, state, step_schedule, before_loop=set_up, **options), state["values"]

    launch("a", 1, last=4)
    fork, held = launch("b", 2, fork="a")
    assert capsys.readouterr().err.count("T_max=16 of state['scheduler'] (was 8)") == 1
    assert (held.count, held.weight) == (1, 2)
    assert values(fork, "lr")[4:] == pytest.approx(values(launch("fresh", 2)[0], "lr")[4:])


def test_checkpoint_of_format_1_forks_with_a_new_rate(monkeypatch):
    real = RunState.capture

    def capture(self, *arguments):
        state = real(self, *arguments)
        del state["_milepost"]["constructed"], state["_milepost"]["extras"]
        state["_milepost"]["optimizers"] = {
            "optimizer": [{"lr": 0.01, "initial_lr": 0.1, "betas": (0.9, 0.999)}],
            "scheduler": [{"_milestones": [3]}],
            "scheduler.0": [{"start_factor": 0.1, "end_factor": 1, "total_iters": 3}],
            "scheduler.1": [{"total_iters": 9, "power": 1.0}],
        }
        return state

    with monkeypatch.context() as patch:
        patch.setattr(RunState, "capture", capture)
        parent = go("a", scheduled(SCHEDULES["sequence"], 1), step_schedule, last=8)
    before = values(parent, "lr")
    fork = go("b", scheduled(SCHEDULES["sequence"], 1, 0.3), step_schedule, last=8, fork="a@0")
    assert values(fork, "lr") == pytest.approx([3 * rate for rate in before])
    fork = go("c", scheduled(SCHEDULES["sequence"], 1, 0.3), step_schedule, last=8, fork="a@4")
    assert values(fork, "lr")[4:] == pytest.approx([3 * rate for rate in before[4:]])


# Other settings.


def tick(state):
    state["it"].count += 1
    return {"count": state["it"].count}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (0.9, 0.5 ** (1 / 77)),
        ("mean", "sum"),
        (None, 3.0),
        ((1, 2.0), (1, 3.0)),
        ([10], [10, 20, 30, 40, 50]),
        ({"a": 1}, {"a": 1, "b": 2}),
        ({1}, {2}),
        (np.float32(0.1), np.float32(0.2)),
        (torch.tensor(0.9), torch.tensor(0.999)),
        (torch.tensor([1.0, 5.0, 2.0]), torch.tensor([2.0, 0.5, 1.0])),
        (np.linspace(0, 1, 500), np.linspace(0, 2, 700)),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("kind", [Plain, milepost.Values])
def test_setting_that_never_moved_is_applied_and_progress_is_kept(kind, old, new, capsys):
    torch.manual_seed(0)
    go("a", {"it": kind(count=0, knob=old), "model": nn.Linear(2, 2)}, tick, last=4)
    torch.manual_seed(0)
    state = {"it": kind(count=0, knob=new), "model": nn.Linear(2, 2)}
    wanted = leaves(new)
    assert values(go("b", state, tick, fork="a"), "count") == list(range(1, 13))
    assert leaves(state["it"].knob) == wanted
    assert "this fork applies knob" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [0, 1])
def test_buffers_are_applied_unless_they_may_differ_by_chance(seed, capsys):
    def build(seed, n):
        torch.manual_seed(seed)
        model = buffers(features=torch.randn(4, 4), decay=torch.tensor(1 - 0.1**n), betas=torch.linspace(0, n, 9))
        return {"it": Plain(count=0), "model": model}

    parent = build(0, 1)
    go("a", parent, tick, last=4)
    fork = build(seed, 2)
    go("b", fork, tick, fork="a")
    applied = {"decay": torch.tensor(0.99)}
    if seed == 0:
        applied["betas"] = torch.linspace(0, 2, 9)
    assert leaves(fork["model"].state_dict()) == leaves(parent["model"].state_dict() | applied)
    assert ("warning: this fork does not apply features of state['model'], betas" in capsys.readouterr().err) == seed


def test_setting_that_has_moved_is_refused_by_name_and_leaves_no_run():
    go("a", {"it": milepost.Values(count=0.0)}, tick)
    with pytest.raises(UsageError, match=r"cannot apply count=5 of state\['it'\] \(was 0\).*as the parent did"):
        go("b", {"it": milepost.Values(count=5.0)}, tick, fork="a@4")
    assert os.listdir("runs") == ["a"]


def test_what_is_no_setting_is_neither_applied_nor_refused_nor_warned_of(capsys):
    def build(batch_size=2):
        torch.seed()
        data = milepost.Batches(torch.utils.data.TensorDataset(torch.randn(20, 2)), batch_size)
        model = nn.Linear(2, 1)
        it = milepost.Values(
            allow_pickle=True,
            count=0,
            start_time=time.time(),
            t0=time.time(),
            batch=next(data),
            shadow=[p.detach().clone() for p in model.parameters()],
            env=SimpleNamespace(name=uuid.uuid4()),
            rng=np.random.default_rng(),
        )
        return {"it": it, "model": model, "data": data}

    def step(state):
        state["it"].batch = next(state["data"])
        state["it"].shadow = [one + 1 for one in state["it"].shadow]
        return tick(state)

    parent = build()
    go("a", parent, step, last=4)
    go("a", build(), step, last=8)
    fork = build(batch_size=3)
    go("b", fork, step, last=4, fork="a@4")
    assert leaves(fork["it"].state_dict() | {"env": 0}) == leaves(parent["it"].state_dict() | {"env": 0})
    said = capsys.readouterr().err
    assert [word for word in ("warning", "applies", "seed") if word in said] == []


def test_resume_keeps_the_setting_and_a_fork_of_a_fork_compares_with_its_parent(capsys):
    def launch(name, knob, last, **options):
        it = Plain(count=0, knob=knob)
        go(name, {"it": it}, tick, last, **options)
        return it.knob

    launch("a", 1, 4)
    assert launch("a", 2, 8) == 1
    assert "warning: the checkpoint's settings replace knob=2" in capsys.readouterr().err
    assert launch("b", 2, 12, fork="a") == 2
    assert launch("c", 1, 16, fork="b") == 1


# Seeds.

SOURCES = ("torch", "numpy", "python", "own torch", "own numpy", "own python", "own legacy", "data")


def seeded(other=None, seed=1, drawn=1):
    seeds = dict.fromkeys(SOURCES, 0) | {other: seed}
    torch.manual_seed(seeds["torch"])
    np.random.seed(seeds["numpy"])
    random.seed(seeds["python"])
    holder = nn.Identity()
    holder.python = random.Random(seeds["own python"])
    holder.legacy = np.random.RandomState(seeds["own legacy"])
    state = {
        "generator": torch.Generator().manual_seed(seeds["own torch"]),
        "values": milepost.Values(rng=np.random.default_rng(seeds["own numpy"])),
        "holder": holder,
        "data": milepost.Batches(range(1000), 1, seeds["data"]),
    }
    torch.rand(drawn), np.random.rand(drawn), random.choices("ab", k=drawn), holder.legacy.rand(drawn)
    return state


def draw(state):
    numbers = (
        *(torch.rand(()), np.random.rand(), random.random(), torch.rand((), generator=state["generator"])),
        *(state["values"].rng.random(), state["holder"].python.random(), state["holder"].legacy.rand()),
        next(state["data"])[0],
    )
    return dict(zip(SOURCES, numbers, strict=True))


@pytest.mark.parametrize("source", SOURCES)
def test_new_seed_changes_its_own_stream_from_the_first_step_and_survives_a_resume(source, capsys):
    parent = go("a", seeded(), draw)
    fork = go("b", seeded(source), draw, fork="a@4")
    assert "this fork applies seed=1 of" in capsys.readouterr().err
    assert not set(values(fork, source)[4:]) & set(values(parent, source))
    assert curves(fork, but=[source]) == curves(parent, but=[source])
    for last in (4, 8, 12):
        resumed = go("c", seeded(source), draw, last, fork="a@4")
    assert_same_run(resumed, fork)
    assert values(go("d", seeded(source, 2), draw, fork="a@4"), source)[4] != values(fork, source)[4]
    assert_same_run(go("e", seeded(source), draw, fork="b@8"), fork)


def test_same_seed_with_a_bigger_set_up_is_its_parent(capsys):
    parent = go("a", seeded(), draw)
    assert_same_run(go("b", seeded(drawn=100_000), draw, fork="a@4"), parent)
    assert "seed" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", [random.Random, np.random.RandomState])
@pytest.mark.parametrize("drawn", [0, 1, 312, 50_000])
@pytest.mark.parametrize("seed", [0, 1337, 2**32 - 1])
def test_seed_is_read_from_a_twister_that_has_been_drawn_from(kind, drawn, seed):
    generator = kind(seed)
    for _ in range(drawn):
        generator.random()
    assert changed_seeds({"": mark(kind())}, {"": mark(generator)}, thorough=True) == {"": (None, seed)}


def test_ranks_get_other_streams_from_one_seed():
    rng = capture_rng()
    first, second = (with_seeds(rng, {"torch": 1}, 4, rank)["torch"] for rank in (0, 1))
    assert not torch.equal(first, second)
