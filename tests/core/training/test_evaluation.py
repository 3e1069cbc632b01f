from collections.abc import Sequence

import pytest
import torch
from torchmetrics import MeanMetric

import milepost
from milepost.core.errors import NotFoundError, UsageError
from tests.support.compare import assert_same_run, curves, leaves
from tests.support.counting import Scripted, loader, numbers, points
from tests.support.toys import Regression, regression_data

BEST = {"best_metric": "val/gap", "validation_iter": 1, "save_ckpt_iter": 1}
EMA = {"ema": {"_target_": "milepost.EMACallback", "beta": 0.5}}


def make_trainer(root, name="a", **settings):
    config = {"name": name, "trainer": {"max_iter": 6, **settings}, "dataloader_train": {"batch_size": 4}}
    return milepost.Trainer(config, root=root)


def best_at_two(training=None, **modules):
    return Scripted(
        training,
        validation=lambda model, x, step: model.log("val/gap", abs(model.weight - 2) + x.mean()),
        test=lambda model, x, step: model.log("test/weight", model.weight),
        **modules,
    )


@pytest.fixture
def trained(tmp_path):
    trainer = make_trainer(tmp_path, **BEST)
    trainer.run(best_at_two(), numbers(12), numbers(1))
    return trainer


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_each_loader_is_reduced_by_itself_and_weighted_by_batch_size(tmp_path, stage):
    def step(model, x, step):
        model.log("mean", x.mean())
        model.log("max", x.max(), reduce_fx="max")

    trainer, model = make_trainer(tmp_path), Scripted(None, step, step)
    evaluate = getattr(trainer, stage)
    for one in (loader(10, 4), [loader(10, 3)], numbers(10), list(loader(10, 4))):
        assert evaluate(model, one) == [{"mean": 4.5, "max": 9}]
    assert evaluate(model, [loader(10, 4), numbers(5)]) == [
        {"mean/dataloader_idx_0": 4.5, "max/dataloader_idx_0": 9},
        {"mean/dataloader_idx_1": 2, "max/dataloader_idx_1": 4},
    ]
    assert trainer.callback_metrics["mean/dataloader_idx_1"] == 2
    assert list(tmp_path.iterdir()) == []


def test_on_step_in_validation_keeps_the_last_batch_and_the_loader_ends_the_name(tmp_path):
    model = Scripted(validation=lambda model, x, step: model.log("x", x.mean(), on_step=True))
    make_trainer(tmp_path).run(model, numbers(12), [loader(10, 4), loader(2, 4)])
    run = milepost.open(tmp_path)["a"]
    assert points(run, "x_step/dataloader_idx_0") == [(6, 8.5)]
    assert points(run, "x_epoch/dataloader_idx_0") == [(6, 4.5)]


def test_returned_losses_are_those_of_the_whole_set_without_dropout(tmp_path):
    model, data = Regression(), regression_data(10)
    [result] = make_trainer(tmp_path).test(model, data)
    assert model.training
    x, y = data.tensors
    assert result == {"test/total_loss": pytest.approx((model.net.eval()(x) - y).square().mean().item())}


def test_a_step_that_stands_in_writes_to_curves_of_its_own(tmp_path):
    class OnlyTrains(Regression):
        def training_step(self, data_batch, iteration):
            self.log_dict({"mode": self.net.training, "train/one": 1})
            return super().training_step(data_batch, iteration)

    class Validates(Regression):
        def validation_step(self, data_batch, iteration):
            self.log_dict({"val/a": 1, "val_b": 2, "value": 3})

    make_trainer(tmp_path, max_iter=2).run(OnlyTrains(), regression_data(), regression_data(4))
    run = milepost.open(tmp_path)["a"]
    assert points(run, "mode") == [(1, 1), (2, 1)]
    assert points(run, "val/mode") + points(run, "val/one") == [(2, 0), (2, 1)]
    assert make_trainer(tmp_path).test(Validates(), numbers(1)) == [{"test/a": 1, "test_b": 2, "value": 3}]


def test_a_score_is_recorded_at_the_step_of_the_weights_it_was_made_with(trained, tmp_path):
    for checkpoint, weight in ((None, 6), ("best", 2), ("a@4", 4), ("best", 2)):
        assert trained.test(trained.model, numbers(3), checkpoint) == [{"test/weight": weight}]
        assert trained.model.weight == 6
    assert points(milepost.open(tmp_path)["a"], "test/weight") == [(2, 2), (4, 4), (6, 6)]


def test_a_later_pass_never_replaces_a_point_that_decides_what_is_best(trained, tmp_path, capsys):
    before = curves(milepost.open(tmp_path)["a"])
    assert trained.validate(trained.model, numbers(21), "best") == [{"val/gap": 10}]
    assert curves(milepost.open(tmp_path)["a"]) == before
    assert "keeps its own val/gap at step 2" in capsys.readouterr().err


def test_scores_of_other_weights_stay_out_of_the_run(trained, tmp_path):
    torch.save({"weight": torch.tensor([[9.0]])}, tmp_path / "other.pth")
    assert trained.test(trained.model, numbers(1), tmp_path / "other.pth") == [{"test/weight": 9}]
    assert trained.test(best_at_two(), numbers(1)) == [{"test/weight": 0}]
    assert "test/weight" not in milepost.open(tmp_path)["a"].metrics


def test_a_new_trainer_scores_a_path_a_reference_or_the_best(trained, tmp_path):
    path = milepost.open(tmp_path)["a"].checkpoints[3].path
    trainer, model = make_trainer(tmp_path), best_at_two(added_since=MeanMetric())
    for checkpoint, weight in ((path, 3), (str(path), 3), ("a", 6), ("a@5", 5), ("a@best", 2), ("best", 2), (None, 0)):
        assert trainer.test(model, numbers(1), checkpoint) == [{"test/weight": weight}]
    with pytest.raises(NotFoundError, match="no checkpoint at step 9"):
        trainer.test(model, numbers(1), "a@9")
    with pytest.raises(NotFoundError, match="no file"):
        trainer.test(model, numbers(1), tmp_path / "typo.h5")
    with pytest.raises(UsageError, match="RUN@best"):
        make_trainer(tmp_path, name=None).test(model, numbers(1), "best")


def test_a_checkpoint_brings_the_methods_own_buffers(tmp_path):
    def build():
        model = Scripted(lambda model, x, step: model.steps.add_(1), lambda model, x, step: model.log("n", model.steps))
        model.register_buffer("steps", torch.zeros(()))
        return model

    make_trainer(tmp_path).run(build(), numbers(12))
    assert make_trainer(tmp_path).validate(build(), numbers(1), "a") == [{"n": 6}]


def test_keep_best_follows_one_loaders_metric(tmp_path):
    settings = {**BEST, "best_metric": "val/gap/dataloader_idx_1", "keep_last": 1, "keep_first": False}
    make_trainer(tmp_path, **settings).run(best_at_two(), numbers(12), [numbers(1), numbers(3)])
    assert [checkpoint.step for checkpoint in milepost.open(tmp_path)["a"].checkpoints] == [2, 6]


def test_a_pass_before_training_changes_nothing(tmp_path):
    callbacks = {**EMA, "clip": {"_target_": "milepost.GradClipCallback"}}
    callbacks |= {name: {"_target_": f"milepost.{name}Callback"} for name in ("Progress", "TrainProfiler")}
    for name in ("plain", "scored"):
        trainer, model = make_trainer(tmp_path, name, callbacks=callbacks), Regression()
        if name == "scored":
            trainer.validate(model, regression_data(6))
            trainer.test(model, regression_data(6))
        trainer.run(model, regression_data())
    runs = milepost.open(tmp_path)
    assert_same_run(runs["scored"], runs["plain"])


def test_another_trainer_leaves_a_trained_model_and_its_ema_alone(tmp_path):
    model = Regression()
    make_trainer(tmp_path, callbacks=EMA).run(model, regression_data())
    before = leaves(model.state_dict())
    make_trainer(tmp_path, "b", callbacks=EMA, warm_start="a@0").validate(model, regression_data(4))
    assert leaves(model.state_dict()) == before


@pytest.mark.parametrize("data", [iter([]), {"a": loader(1, 1)}, "digits", 3, milepost.Batches(numbers(4), 2, 0)])
def test_what_is_no_loader_is_refused(tmp_path, data):
    with pytest.raises(UsageError, match=f"not a {type(data).__name__}"):
        make_trainer(tmp_path).validate(Scripted(), data)


def test_a_data_set_that_can_also_be_iterated_is_read_in_batches(tmp_path):
    class Table(Sequence):
        """Like a data set of Hugging Face."""

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return numbers(10)[index]

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    model = Scripted(validation=lambda model, x, step: model.log("largest", x.numel(), reduce_fx="max"))
    assert make_trainer(tmp_path).validate(model, Table()) == [{"largest": 4}]


@pytest.mark.parametrize(("metric", "warnings"), [("val/gapp", 1), ("val/gap", 0), ("x_epoch", 0)])
def test_a_best_metric_that_nothing_logs_is_named_at_the_first_validation(tmp_path, capsys, metric, warnings):
    model = best_at_two(training=lambda model, x, step: model.log("x", 1, on_epoch=True))
    make_trainer(tmp_path, **{**BEST, "best_metric": metric, "max_iter": 2}).run(model, numbers(12), numbers(1))
    said = capsys.readouterr().err
    assert said.count("trainer.best_metric") == warnings
    assert ("by step 1" in said and "Did you mean 'val/gap'" in said) == bool(warnings)


def test_a_module_that_acts_on_a_change_of_mode_is_told_that_training_goes_on(tmp_path):
    class Adapter(torch.nn.Module):
        """Like a LoRA layer, which does not learn while it is merged."""

        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    seen = []
    model = Scripted(*[lambda model, x, step: seen.append(model.adapter.merged)] * 2, adapter=Adapter())
    model.frozen = Adapter().eval()
    make_trainer(tmp_path, max_iter=2, validation_iter=1).run(model, numbers(12), numbers(1))
    assert seen == [False, True, False, True]
    assert model.frozen.merged and not model.frozen.training
