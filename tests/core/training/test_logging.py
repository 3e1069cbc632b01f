import copy
import dataclasses
import gc
import math
import weakref

import numpy as np
import pytest
import torch

import milepost
from milepost.core.errors import UsageError
from milepost.core.run.opening.claim import claim
from milepost.observers.outlets.mirrors import NO_MIRRORS
from tests.support.compare import assert_same_run
from tests.support.counting import Scripted, StopAt, loader, numbers, points
from tests.support.toys import train

REDUCTIONS = {"mean": np.mean, "sum": np.sum, "min": np.min, "max": np.max, "last": lambda values: values[-1]}


def count(root, model, name="a", **settings):
    """Twelve samples, four at a time: an epoch is three steps."""
    return train(root, name, model=model, **{"data": numbers(12), "batch_size": 4, **settings})


def unrecorded(root, model, max_iter):
    config = {"trainer": {"max_iter": max_iter, "validation_iter": None}, "dataloader_train": {"batch_size": 4}}
    trainer = milepost.Trainer(config, root=root)
    with claim(dataclasses.replace(trainer.launch_for(model), recorded=False), NO_MIRRORS) as claimed:
        trainer.train_in(claimed, model, numbers(12), None)
    return trainer


def log_every_way(model, x, step):
    for kind in REDUCTIONS:
        model.log(kind, x[0] / 7, on_step=True, on_epoch=True, reduce_fx=kind)


def test_defaults_are_per_step_in_training_and_per_epoch_in_validation(tmp_path):
    def training(model, x, step):
        model.log("plain", step)
        model.log("both", step, on_epoch=True)
        model.log_dict({"epoch": step, "twice": 2 * step}, False, True)

    model = Scripted(training, lambda model, x, step: model.log("val", x.mean() + step))
    run = count(tmp_path, model, max_iter=7, validation=loader(10, 4), validation_iter=4)
    assert points(run, "plain") == points(run, "both_step") == [(step, step) for step in range(1, 8)]
    assert points(run, "epoch") == points(run, "both_epoch") == [(3, 2), (6, 5)]
    assert points(run, "twice") == [(3, 4), (6, 10)]
    assert points(run, "val") == [(4, 8.5), (7, 11.5)]
    assert "both" not in run.metrics


def test_micro_batches_and_splits_reduce_to_one_point_per_step_and_epoch(tmp_path):
    model = Scripted(log_every_way)
    model.split_batch = lambda batch: [(batch[0],), (batch[0] + 100,)]
    run = count(tmp_path, model, batch_size=2, grad_accum_rounds=2)
    logged = np.array(model.seen)[:, 0] / 7
    for kind, reduce in REDUCTIONS.items():
        for level, steps in (("step", [1, 2, 3, 4, 5, 6]), ("epoch", [3, 6])):
            curve = run.curve(f"{kind}_{level}")
            assert curve.steps.tolist() == steps
            assert curve.values == pytest.approx([reduce(part) for part in np.split(logged, len(steps))], rel=1e-14)


def test_a_mean_is_weighted_by_the_batch_size_given_and_an_empty_batch_counts_for_nothing(tmp_path):
    def training(model, x, step):
        for value, size in ((math.nan, 0), (1, 1), (math.nan, 0), (5, torch.tensor(3))):
            model.log("mean", value, batch_size=size)
            model.log("sum", 2, batch_size=size, reduce_fx=torch.sum)

    run = count(tmp_path, Scripted(training), max_iter=1)
    assert points(run, "mean") == [(1, 4)]
    assert points(run, "sum") == [(1, 8)]


@pytest.mark.parametrize("kind", ["mean", "sum", "min", "max"])
def test_a_nan_is_not_hidden(tmp_path, kind):
    model = Scripted(lambda model, x, step: [model.log("x", one, reduce_fx=kind) for one in (1.0, math.nan, 2.0)])
    assert math.isnan(count(tmp_path, model, max_iter=1).curve("x").values[0])


def test_every_kind_of_number_is_kept_in_float64(tmp_path):
    values = {"int": 3, "bool": True, "numpy": np.float32(0.5), "double": torch.tensor([[0.1]], dtype=torch.float64)}
    values |= {"half": torch.tensor(1.5, dtype=torch.bfloat16), "long": torch.tensor(2**40 + 1)}
    run = count(tmp_path, Scripted(lambda model, x, step: model.log_dict(values)), max_iter=1)
    assert [run.curve(name).values[0] for name in values] == [3, 1, 0.5, 0.1, 1.5, 2**40 + 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.log("x", torch.ones(2)), r"'x'.*shape \(2,\)"),
        (lambda model: model.log("x", {"a": {1}}), "'x/a'.*set"),
        (lambda model: model.log(["x"], 1), "metric name"),
        (lambda model: model.log("x", 1, reduce_fx="median"), "mean, sum, min, max, last"),
        (lambda model: model.log("x", 1, batch_size=-1), "batch_size=-1"),
        (lambda model: model.log("x", 1, on_step=False), "on_step=False and on_epoch=False in training_step"),
        (lambda model: [model.log("x", 1, reduce_fx=kind) for kind in (min, max)], "'min' and with 'max'"),
        (lambda model: model.log_dict([1]), "not a list"),
    ],
)
def test_a_bad_call_is_named(tmp_path, call, message):
    with pytest.raises(UsageError, match=message):
        count(tmp_path, Scripted(lambda model, x, step: call(model)))


class Edges(milepost.Callback):
    def on_train_begin(self, model, iteration=0):
        self.log("began_at", iteration)

    def on_train_epoch_begin(self, model, iteration=0):
        self.log("mixed", 100)

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        self.log("mixed", iteration, on_step=False, on_epoch=True)

    def on_train_epoch_end(self, model, iteration=0):
        self.log("echo", self.trainer.callback_metrics["max_epoch"])


def test_epochs_that_stops_cut_anywhere_give_the_same_curves(tmp_path):
    def launch(name, stop=None):
        model = Scripted(log_every_way, lambda model, x, step: model.log("val", x.mean() + model.weight))
        watching = {"validation": loader(7, 5), "validation_iter": 2}
        return count(tmp_path, model, name, callbacks=[Edges(), StopAt(stop)], **watching)

    for stop in (1, 2, 3, 5):
        with pytest.raises(SystemExit):
            launch("stopped", stop)
    run = launch("stopped")
    assert_same_run(run, launch("unbroken"))
    assert points(run, "echo") == points(run, "max_epoch") != []


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_value_keeps_no_graph_alive(tmp_path, device):
    leaves, alive = [], []

    def training(model, x, step):
        gc.collect()
        alive.extend(leaf() is not None for leaf in leaves)
        leaf = torch.ones((), device=device, requires_grad=True)
        leaves.append(weakref.ref(leaf))
        model.log("x", leaf * leaf, on_epoch=True)

    unrecorded(tmp_path, Scripted(training), max_iter=2)
    assert alive == [False]


def test_no_step_reads_a_tensor_that_is_on_another_device(tmp_path):
    """A tensor on the meta device has no data, so any read raises."""

    def training(model, x, step):
        for kind in REDUCTIONS:
            for value in (1.0, torch.ones(1, device="meta"), torch.ones((), device="meta", dtype=torch.half), 2.0):
                model.log(kind, value, on_epoch=True, prog_bar=True, reduce_fx=kind)
            for value in (1.0, torch.ones((), device="meta")):
                model.log(kind, value, on_epoch=True, reduce_fx=kind, batch_size=torch.ones((), device="meta"))

    trainer = unrecorded(tmp_path, Scripted(training), max_iter=4)
    values = [trainer.callback_metrics[f"{kind}_{level}"] for kind in REDUCTIONS for level in ("step", "epoch")]
    assert {(value.device.type, value.dtype) for value in values} == {("meta", torch.float64)}


@pytest.mark.parametrize("name", ["step", "eta", "loss/total_loss"])
def test_a_name_that_the_progress_bar_has_already_warns(tmp_path, capsys, name):
    model = Scripted(lambda model, x, step: model.log_dict({name: 1, "mine": 0.25}, prog_bar=True))
    with pytest.warns(UserWarning, match=f"{name!r}.*another name"):
        count(tmp_path, model, callbacks=[milepost.ProgressCallback()])
    assert "mine=0.25" in capsys.readouterr().out


def test_one_name_in_training_and_validation_gets_one_warning(tmp_path, capsys):
    def log(model, x, step):
        model.log("acc", 1)

    count(tmp_path, Scripted(log, log), validation=loader(4, 4), validation_iter=2)
    assert capsys.readouterr().err.count("'acc' is logged per step and per evaluation") == 1


def test_a_copy_of_a_trained_method_belongs_to_no_trainer(tmp_path):
    model = Scripted()
    count(tmp_path, model)
    with pytest.raises(UsageError, match="outside any hook or step"):
        model.log("x", 1)
    assert copy.deepcopy(model).log("x", 1) is None


def test_a_value_that_is_logged_again_in_a_later_step_is_reduced_with_the_first(tmp_path):
    def training(model, x, step):
        model.log("mean", torch.tensor(1.0))
        if step == 2:
            model.log("mean", 5.0, batch_size=12)  # The first counts for its batch of 4.
            model.log("mean", 9.0)

    assert points(count(tmp_path, Scripted(training), max_iter=3), "mean") == [(1, 1), (2, 5), (3, 1)]


def test_nested_dicts_get_slashed_names(tmp_path):
    def training(model, x, step):
        model.log("top", {1: step, "k": {"5": 2 * step}})
        model.log_dict({"mean": {"step": step}}, on_step=False, on_epoch=True)

    run = count(tmp_path, Scripted(training), max_iter=3)
    assert [points(run, name)[-1] for name in ("top/1", "top/k/5", "mean/step")] == [(3, 3), (3, 6), (3, 2)]
