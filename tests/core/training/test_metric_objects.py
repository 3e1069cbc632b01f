import numpy as np
import pytest
import torch
from sklearn.metrics import precision_score, recall_score, roc_auc_score
from torchmetrics import CatMetric, MaxMetric, MeanMetric, MetricCollection, SpearmanCorrCoef, SumMetric
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

import milepost
from milepost.core.errors import UsageError
from tests.support.compare import assert_same_run
from tests.support.counting import Scripted, StopAt, loader, numbers, points
from tests.support.toys import train


def count(root, model, name="a", **settings):
    """Eighteen samples, six at a time: an epoch is three steps."""
    return train(root, name, model=model, data=numbers(18), batch_size=6, **settings)


def scored(x, step):
    """Scores that change with the step, and labels."""
    return torch.sin(x * 1.7 + step).abs().float(), (x % 2).long()


def collection():
    return MetricCollection({"p": BinaryPrecision(), "r": BinaryRecall(), "auc": BinaryAUROC()}, prefix="m/")


def test_an_object_gives_the_batch_value_per_step_and_its_own_result_per_epoch(tmp_path):
    def training(model, x, step):
        model.top(x.float() / step)
        model.log("top", model.top, on_epoch=True)

    model = Scripted(training, top=MaxMetric())
    run = count(tmp_path, model)
    tops = np.max(model.seen, axis=1) / np.arange(1, 7)
    assert run.curve("top_step").values == pytest.approx(tops)
    assert points(run, "top_epoch") == [(3, pytest.approx(max(tops[:3]))), (6, pytest.approx(max(tops[3:])))]


@pytest.mark.filterwarnings("ignore:No negative samples")
@pytest.mark.parametrize("call", ["forward", "update"])
def test_a_collection_agrees_with_scikit_learn_though_validation_shares_it(tmp_path, call):
    def step_of_both(model, x, step):
        getattr(model.metrics, call)(*scored(x, step))
        model.log_dict(model.metrics, on_step=False, on_epoch=True)

    model = Scripted(step_of_both, step_of_both, metrics=collection())
    run = count(tmp_path, model, validation=[loader(10, 4), loader(14, 4)], validation_iter=2)

    def check(suffix, step, parts):
        scores, labels = (torch.cat(column).numpy() for column in zip(*parts, strict=True))
        expected = precision_score(labels, scores > 0.5), recall_score(labels, scores > 0.5)
        found = [dict(points(run, f"m/{name}{suffix}"))[step] for name in ("p", "r", "auc")]
        assert found == pytest.approx([*expected, roc_auc_score(labels, scores)])

    for end in (3, 6):
        check("", end, [scored(torch.tensor(model.seen[step - 1]), step) for step in range(end - 2, end + 1)])
    for step in (2, 4, 6):
        for idx, size in enumerate((10, 14)):
            check(f"/dataloader_idx_{idx}", step, [scored(torch.arange(size), step)])


class Total(milepost.Callback):
    def __init__(self):
        self.total = SumMetric()

    def on_training_step_end(self, model, data_batch, output_batch, loss_dict, iteration=0):
        self.total.update(iteration)
        self.log("total", self.total, on_step=False, on_epoch=True)

    def on_train_epoch_end(self, model, iteration=0):
        self.log("by_hand", self.total.compute())


def test_a_callbacks_object_is_reset_only_after_the_hook_that_ends_the_epoch(tmp_path):
    run = count(tmp_path, Scripted(), callbacks=[Total()])
    assert points(run, "total") == points(run, "by_hand") == [(3, 6), (6, 15)]


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef` will save")
def test_objects_of_every_kind_survive_stops_in_training_and_in_validation(tmp_path):
    def training(model, x, step):
        scores, labels = scored(x, step)
        model.metrics.update(scores, labels)
        model.log_dict(model.metrics, on_step=False, on_epoch=True)
        model.rank(scores + model.net.weight[0], x.float())  # Its list state has a graph.
        model.log("rank", model.rank, on_epoch=True)
        model.composed.update(scores)
        model.log("composed", model.composed, on_step=False, on_epoch=True)
        model.record.update(10 / step)
        model.log("record", model.record.compute())  # The trainer never resets this one.

    def validation(model, x, step):
        model.held_out.update(x + step)
        model.log("held_out", model.held_out)

    def launch(name, *stop):
        objects = {"metrics": collection(), "rank": SpearmanCorrCoef(), "composed": MeanMetric() * 2}
        model = Scripted(training, validation, record=MaxMetric(), held_out=MeanMetric(), **objects)
        watching = {"validation": [loader(4, 4), loader(10, 4)], "validation_iter": 2}
        return count(tmp_path, model, name, max_iter=7, callbacks=[Total(), StopAt(*stop)], **watching)

    for stop in ((1,), (2, 1), (3,), (4, 1), (5,)):
        with pytest.raises(SystemExit):
            launch("stopped", *stop)
    run = launch("stopped")
    assert_same_run(run, launch("unbroken"))
    assert run.curve("record").values.tolist() == [10] * 7
    assert points(run, "held_out/dataloader_idx_1") == [(step, step + 4.5) for step in (2, 4, 6, 7)]


def test_an_object_that_is_logged_per_step_only_does_not_grow_past_its_epoch(tmp_path):
    def training(model, x, step):
        model.kept(x[:1])
        model.log("x", model.kept)

    model = Scripted(training, kept=CatMetric())
    count(tmp_path, model, max_iter=5)
    assert model.kept.compute().tolist() == [model.seen[3][0], model.seen[4][0]]


def test_half_precision_parameters_leave_an_objects_sums_in_float32(tmp_path):
    def training(model, x, step):
        model.total.update(257)  # bfloat16 has no such number.
        model.log("total", model.total, on_step=False, on_epoch=True)

    config = {"name": "a", "trainer": {"max_iter": 3}, "dataloader_train": {"batch_size": 6}}
    trainer = milepost.Trainer({**config, "strategy": {"precision": "pure_bf16"}}, root=tmp_path)
    trainer.run(Scripted(training, total=SumMetric()), numbers(18))
    assert trainer.callback_metrics["total"] == 771


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.log("x", SumMetric(), on_step=False, on_epoch=True), "attribute of the method"),
        (lambda model: (model.one.update(1), model.log("x", model.one)), "call the metric on the batch"),
        (lambda model: [model.log("x", one, False, True) for one in (model.one, model.other)], "two metric objects"),
    ],
)
def test_a_misused_object_is_named(tmp_path, call, message):
    with pytest.raises(UsageError, match=message):
        count(tmp_path, Scripted(lambda model, x, step: call(model), one=SumMetric(), other=SumMetric()))
