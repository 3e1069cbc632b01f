"""Sparse embeddings, lazy layers and normalised weights, against plain PyTorch and across a resume."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import milepost
from milepost.core.errors import UsageError
from milepost.core.methods.dmd2 import DMD2
from milepost.core.methods.edm import EDM
from tests.support.by_hand import end_step
from tests.support.compare import assert_same_run
from tests.support.lookups import Lookup, plain_weights, tokens
from tests.support.toys import Regression, regression_data

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated", "ignore:Sparse invariant")


def train(root, name, model, data, callbacks, precision="fp32", fork=None, **settings):
    config = {
        "name": name,
        "trainer": {"max_iter": 4, **settings},
        "dataloader_train": {"batch_size": 4},
        "strategy": {"precision": precision},
    }
    milepost.Trainer(config, root=root, callbacks=callbacks, fork=fork).run(model, data)
    return milepost.open(root)[name]


@pytest.mark.parametrize(
    ("group", "plain", "limit", "precision"),
    [
        ({}, torch.optim.Adam, 0.05, "fp32"),
        ({}, torch.optim.Adam, None, "amp_fp16"),
        ({"type": "sgd", "momentum": 0.0}, torch.optim.SGD, 0.05, "amp_fp16"),
        ({"type": "sgd"}, lambda p, lr: torch.optim.SGD(p, lr, 0.9), 0.05, "fp32"),
        ({"_target_": "torch.optim.Adagrad"}, torch.optim.Adagrad, 0.05, "fp32"),
        ({"_target_": "torch.optim.SparseAdam"}, torch.optim.SparseAdam, 0.05, "fp32"),
        ({"_target_": "torch.optim.SparseAdam"}, torch.optim.SparseAdam, 0.05, "pure_bf16"),
    ],
)
def test_sparse_gradients_are_measured_clipped_and_resumed(tmp_path, group, plain, limit, precision):
    only_table = "_target_" in group

    def launch(name, steps):
        model = Lookup({"net_optimizer": {"lr": 0.05, **group}}, only_table)
        callbacks = [milepost.GradClipCallback(limit), milepost.LayerNormsProbe()]
        return model, train(tmp_path, name, model, tokens(), callbacks, precision, max_iter=steps, grad_accum_rounds=2)

    launch("a", 2)
    model, run = launch("a", 4)
    assert_same_run(run, launch("unbroken", 4)[1])
    expected, norms = plain_weights(plain, limit, only_table)
    tolerance = 1e-6 if precision == "fp32" else 0.02
    torch.testing.assert_close(model.net.float().state_dict(), expected, rtol=0, atol=tolerance)
    assert run.curve("grad_norm/net").values == pytest.approx(norms, rel=tolerance * 2) and min(norms) > 0.05


def test_momentum_is_dense_unless_an_older_run_has_saved_a_sparse_one(tmp_path, monkeypatch):
    def launch(name, steps, fork=None, **group):
        model = Lookup({"net_optimizer": {"type": "sgd", **group}})
        train(tmp_path, name, model, tokens(), [], fork=fork, max_iter=steps)
        return model.state_dict(), model.optimizer_dict["net"].state[model.net[0].weight]["momentum_buffer"].is_sparse

    with monkeypatch.context() as as_released:
        as_released.setattr("milepost.core.training.looping.updater.densify_gradients", lambda optimizer: None)
        launch("a", 2)
        unbroken, _ = launch("unbroken", 4)
    resumed, is_sparse = launch("a", 4)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert is_sparse
    assert not launch("decayed", 3, "a@2", weight_decay=0.1)[1]
    assert not launch("new", 1)[1]


def test_sparse_adam_names_the_dense_parameters(tmp_path):
    with pytest.raises(UsageError, match=r"net\.1\.weight.* are dense"):
        train(tmp_path, "a", Lookup({"net_optimizer": {"_target_": "torch.optim.SparseAdam"}}), tokens(), [])


FIRST_LAYERS = {
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(8)),
    "old weight norm": lambda: nn.utils.weight_norm(nn.Linear(3, 8)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(3, 8)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 8)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(3, 8)),
}


def regression_with(layer):
    model = Regression({"net_optimizer": {"lr": 0.05}})
    model.net[0] = FIRST_LAYERS[layer]()
    return model


class States(milepost.Callback):
    """The net's, as training begins and after each step."""

    def on_train_begin(self, model, iteration=0):
        self.all = [copy.deepcopy(model.net.state_dict())]

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        self.all.append(copy.deepcopy(model.net.state_dict()))


@pytest.mark.parametrize(
    ("layer", "precision"),
    [*((layer, "fp32") for layer in FIRST_LAYERS), ("lazy", "pure_bf16"), ("old weight norm", "pure_bf16")],
)
def test_an_ema_averages_any_layer_and_resumes_from_any_step(tmp_path, layer, precision):
    states = States()

    def launch(name, steps):
        model = regression_with(layer)
        callbacks = [milepost.EMACallback(beta=0.5), milepost.ParamCountCallback(), states]
        return model, train(tmp_path, name, model, regression_data(), callbacks, precision, max_iter=steps)

    for steps in (0, 2, 4):
        _, resumed = launch("a", steps)
    model, run = launch("unbroken", 4)
    assert_same_run(resumed, run)
    assert run.curve("param_count/net/total").values == [sum(one.numel() for one in model.net.parameters())]
    assert not any(value for key, value in states.all[0].items() if key.endswith("num_batches_tracked"))

    expected = dict(states.all[-1])
    for key, _ in model.net.named_parameters():
        expected[key] = (
            sum(share * state[key].float() for share, state in zip((1, 1, 2, 4, 8), states.all, strict=True)) / 16
        )
    plain = regression_with(layer).net.eval()
    plain.load_state_dict(expected)
    x = regression_data().tensors[0]
    torch.testing.assert_close(model.ema(x), plain(x), rtol=0, atol=1e-5 if precision == "fp32" else 0.03)


class Late(Regression):
    def __init__(self):
        super().__init__()
        self.net.add_module("late", nn.Sequential(nn.LazyLinear(1), nn.LazyBatchNorm1d()))

    def training_step(self, data_batch, iteration):
        layers = list(self.net)
        return nn.Sequential(*(layers if iteration > 2 else layers[:-1]))(data_batch[0]).sin().mean()


def test_a_lazy_layer_that_comes_late_joins_the_ema_or_is_refused_where_it_cannot(tmp_path):
    def launch(name, steps, precision="fp32"):
        model = Late()
        callbacks = [milepost.EMACallback(beta=0.0), milepost.ParamCountCallback(), milepost.GradClipCallback()]
        return model, train(tmp_path, name, model, regression_data(), callbacks, precision, max_iter=steps)

    for steps in (1, 3, 4):
        _, resumed = launch("a", steps)
    model, run = launch("unbroken", 4)
    assert_same_run(resumed, run)
    torch.testing.assert_close(model.ema.state_dict(), model.net.state_dict())
    with pytest.raises(UsageError, match=r"net\.late\.0.* not reached by a first step"):
        launch("halved", 4, "pure_bf16")


def test_lazy_layers_are_evaluated_before_any_run_and_averaged_by_hand(tmp_path):
    model = regression_with("lazy")
    trainer = milepost.Trainer(root=tmp_path, callbacks=[milepost.EMACallback()])
    assert trainer.validate(model, regression_data())[0]["val/total_loss"] > 0
    torch.testing.assert_close(model.ema.state_dict(), model.net.state_dict())

    holder = nn.ModuleDict({"net": nn.LazyLinear(2), "ema": nn.LazyLinear(2)})
    callback = milepost.EMACallback(beta=0.5)
    callback.on_model_init_end(holder)
    holder.net(torch.ones(3))
    end_step(callback, holder, 1)
    assert torch.equal(holder.ema.weight, holder.net.weight)


class OddNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyConv2d(4, 1), nn.LazyBatchNorm2d(), nn.utils.weight_norm(nn.Conv2d(4, 1, 1)))

    def forward(self, x, noise_level, labels):
        return self.layers(x)


def test_a_student_takes_the_weights_of_a_teacher_with_such_layers():
    config = {"net": {"_target_": OddNetwork, "img_resolution": 4}}
    weights = EDM(config).net.state_dict()
    student = DMD2(config)
    student.load_teacher(weights)
    for module in (student.net, student.teacher, student.fake_score):
        torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.soak
def test_two_ranks_train_them_as_one_process_does(launch_ranks):
    launch_ranks(2, "tests/support/ranked_layers.py").expect()


def test_a_frozen_batch_norm_in_eval_mode_keeps_its_statistics(tmp_path):
    for length in (2, 4):
        model = Regression()
        frozen = nn.BatchNorm1d(3).requires_grad_(False)
        trained = nn.BatchNorm1d(3)
        model.net = nn.Sequential(frozen, trained, model.net).eval()
        train(tmp_path, "a", model, regression_data(), [], max_iter=length)
        assert (frozen.num_batches_tracked, trained.num_batches_tracked) == (0, length)
