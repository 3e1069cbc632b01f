import pytest
import torch
from torch import nn

import milepost
from milepost.core.errors import UsageError
from milepost.core.run.batches.batches import Batches
from tests.support.compare import assert_same_run
from tests.support.toys import Regression, regression_data, train

KEY = "model.net_optimizer"


class Signs(torch.optim.Optimizer):
    """Two groups with different rates, and a state."""

    def __init__(self, params, lr=0.02, memory: float = 0.5):
        first, *rest = params
        super().__init__([{"params": [first]}, {"params": rest, "lr": lr / 4}], {"lr": lr, "memory": memory})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for one in group["params"]:
                mean = self.state[one].setdefault("mean", torch.zeros_like(one))
                one.sub_(mean.lerp_(one.grad, 1 - group["memory"]).sign(), alpha=group["lr"])


class Wrapped(torch.optim.RMSprop):
    def __init__(self, params, **options):
        super().__init__(params, **options)


class Matrices(Regression):
    def __init__(self, config=None):
        super().__init__(config)
        self.net = nn.Sequential(nn.Linear(3, 8, bias=False), nn.Tanh(), nn.Linear(8, 1, bias=False))


@pytest.mark.parametrize(
    ("target", "given", "passed"),
    [
        (torch.optim.RMSprop, {"alpha": 0.8, "betas": [0.5, 0.5]}, {"alpha": 0.8}),
        (torch.optim.Adafactor, {"eps": [None, 0.01], "lr": 0.1}, {"eps": (None, 0.01), "lr": 0.1}),
        (torch.optim.Muon, {}, {}),
        (Signs, {"memory": "9e-1", "weight_decay": 1.0}, {"memory": 0.9}),
        (Wrapped, {"momentum": 0.9, "betas": [0.5, 0.5], "centered": True}, {"momentum": 0.9, "centered": True}),
    ],
)
def test_any_optimizer_follows_plain_pytorch_with_its_own_defaults_also_across_a_resume(
    tmp_path, target, given, passed
):
    config = {"net_optimizer": {"_target_": target, "warmup_iter": 4, **given}}
    train(tmp_path, model=Matrices(config), max_iter=3)
    model = Matrices(config)
    train(tmp_path, model=model)

    plain = Matrices()
    optimizer = target(plain.parameters(), **passed)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / 4, 1))
    for step, batch in zip(range(6), Batches(regression_data(), 8), strict=False):
        optimizer.zero_grad()
        plain.training_step(batch, step)[0]["total_loss"].backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(model.net.state_dict(), plain.net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("group", "says"),
    [
        ({"_target_": "torch.optim.RMSprop", "alpah": 0.9}, rf"unknown key '{KEY}.alpah'. Did you mean 'alpha'"),
        ({"_target_": "torch.optim.RMSprop", "alpha": "much"}, rf"{KEY}.alpha='much'"),
        ({"_target_": Wrapped, "alpah": 0.9}, "Wrapped cannot be built.*'alpah'"),
        ({"_target_": "torch.optim.RMSProp"}, "Did you mean 'RMSprop'"),
        ({"_target_": "torch.nn.Linear"}, "not a subclass of torch.optim.Optimizer"),
        ({"_target_": "torch.optim.LBFGS"}, "LBFGS needs a closure"),
        ({"_target_": "torch.optim.Muon"}, f"{KEY}: Muon cannot be built.*2D"),
        ({"alpha": 0.9}, f"unknown key '{KEY}.alpha'"),
    ],
)
def test_what_cannot_work_is_refused_before_there_is_a_run(tmp_path, group, says):
    with pytest.raises(UsageError, match=says):
        train(tmp_path, model=Regression({"net_optimizer": group}))
    assert not (tmp_path / "a").exists()


def test_the_schedule_moves_the_other_groups_if_the_first_stands_still(tmp_path):
    class FirstStill(torch.optim.SGD):
        def __init__(self, params):
            super().__init__([{"params": params[:1], "lr": 0}, {"params": params[1:]}], lr=0.1)

    model = Regression({"net_optimizer": {"_target_": FirstStill, "warmup_iter": 4}})
    train(tmp_path, model=model, max_iter=2)
    assert [group["lr"] for group in model.optimizer_dict["net"].param_groups] == [0, 0.05]


def launch(*words):
    """The optimizer that a script with these words trains with."""
    ex = milepost.Experiment("own", Regression, dict.fromkeys(["train_profiler", "gpu_stats", "ema"]))
    ex.add_config(trainer={"max_iter": 2})
    ex.add_named_config("cfg", {"model": {"net_optimizer": {"type": "adamw", "betas": [0.5, 0.6], "eps": 1e-4}}})
    trainers = []

    @ex.main
    def main():
        trainers.append(ex.train(regression_data(64)))

    ex.run_commandline(["script", "--debug", "with", *words])
    return trainers[0].model.optimizer_dict["net"]


def settings(optimizer, *keys):
    return (type(optimizer).__name__, *(optimizer.param_groups[0][key] for key in keys))


def updates(optimizer):
    return int(next(iter(optimizer.state.values()))["step"])


def test_a_script_resumes_with_the_same_optimizer_and_forks_to_and_from_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ("cfg", f"{KEY}._target_=torch.optim.RMSprop", f"{KEY}.alpha=0.8", "strategy.precision=pure_bf16")
    launch("name=a", *words)
    resumed = launch("resume=a", "trainer.max_iter=4")
    assert settings(resumed, "lr", "eps", "momentum", "alpha") == ("RMSprop", 0.01, 1e-4, 0, 0.8)
    launch("name=unbroken", *words, "trainer.max_iter=4")
    runs = milepost.open("runs")
    assert_same_run(runs["a"], runs["unbroken"])

    same = launch("fork=a@2", "name=same", f"{KEY}.alpha=0.7")
    assert settings(same, "alpha") == ("RMSprop", 0.7) and updates(same) == 4
    assert updates(launch("fork=a@2", "name=more_state", f"{KEY}.momentum=0.5")) == 2
    built_in = launch("fork=a@2", "name=adam", f"{KEY}.type=adam")
    assert settings(built_in, "betas") == ("Adam", (0.5, 0.6)) and updates(built_in) == 2
    back = launch("fork=adam@4", "name=back", f"{KEY}._target_=torch.optim.RMSprop", "trainer.max_iter=5")
    assert settings(back, "lr", "eps", "momentum", "alpha") == ("RMSprop", 0.001, 1e-4, 0, 0.99)

    with pytest.raises(UsageError, match=r"alpah' \(in the command line\)"):
        launch("name=typo", *words, f"{KEY}.alpah=1")
