import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import milepost
from milepost.core.errors import UsageError
from tests.support.compare import assert_same_run
from tests.support.counting import Scripted, StopAt, loader, numbers, points
from tests.support.toys import Regression, regression_data, train


class EpochEnds(milepost.Callback):
    def on_train_epoch_end(self, model, iteration=0):
        self.log("epoch", self.trainer.epoch)


@pytest.mark.parametrize(
    ("settings", "ends", "last"),
    [
        ({}, [6, 11], 11),
        ({"max_iter": 8}, [6], 8),
        ({"max_iter": 80, "grad_accum_rounds": 2}, [3, 6], 6),
        ({"limit_train_batches": 4, "grad_accum_rounds": 2}, [2, 4], 4),
        ({"limit_train_batches": 1}, [1, 2], 2),
        ({"limit_train_batches": 0.5}, [3, 6], 6),
        ({"limit_train_batches": 1.0}, [6, 11], 11),
        ({"limit_train_batches": 100}, [6, 11], 11),
    ],
)
def test_two_epochs_of_44_samples_in_batches_of_8(tmp_path, settings, ends, last):
    settings = {"max_iter": None, "max_epochs": 2, "validation_iter": 500, **settings}
    run = train(tmp_path, data=regression_data(44), validation=regression_data(8), callbacks=[EpochEnds()], **settings)
    assert points(run, "epoch") == [(step, epoch) for epoch, step in enumerate(ends)]
    assert run.step == last and run.curve("val/total_loss").steps.tolist() == [last]


def test_epochs_are_not_held_to_the_default_length(tmp_path):
    assert milepost.Trainer({"trainer": {"max_epochs": 300}}, root=tmp_path).config.trainer.max_iter is None


@pytest.mark.parametrize(
    "wrong",
    [{"max_iter": None}, {"limit_train_batches": 0}, {"limit_val_batches": 1.5}, {"limit_test_batches": True}],
)
def test_a_senseless_length_is_refused_by_name(tmp_path, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        train(tmp_path, **wrong)


def test_short_epochs_resume_exactly_and_keep_their_length(tmp_path):
    def launch(name, *stop, **more):
        model = Regression({"net_optimizer": {"decay": "linear"}})
        settings = {"max_iter": None, "max_epochs": 3, "limit_train_batches": 3, **more}
        return train(tmp_path, name, model=model, callbacks=[EpochEnds(), StopAt(*stop)], **settings)

    with pytest.raises(SystemExit):
        launch("a", 4)
    with pytest.raises(UsageError, match="grad_accum_rounds=1, not 2"):
        launch("a", batch_size=4, grad_accum_rounds=2)
    run = launch("a")
    assert_same_run(run, launch("unbroken"))
    assert run.curve("lr/net").values == pytest.approx([1e-3 * (1 - step / 9) for step in range(1, 10)])


@pytest.mark.parametrize(
    ("change", "ends"),
    [({"batch_size": 16}, [5, 10, 13, 15]), ({"limit_train_batches": 2}, [5, 10, 12, 14])],
)
def test_a_fork_with_other_epochs_has_done_as_many_as_its_parent(tmp_path, change, ends):
    def launch(name, *stop, fork=None, batch_size=8, decay="constant", **more):
        config = {"name": name, "trainer": {"max_epochs": 4, **more}, "dataloader_train": {"batch_size": batch_size}}
        trainer = milepost.Trainer(config, root=tmp_path, fork=fork, callbacks=[EpochEnds(), StopAt(*stop)])
        trainer.run(Regression({"net_optimizer": {"decay": decay}}), regression_data(40))
        return milepost.open(tmp_path)[name]

    launch("a", max_epochs=2)
    with pytest.raises(SystemExit):
        launch("b", 11, fork="a@10", decay="linear", **change)
    run = launch("b", fork="a@10", decay="linear", **change)
    assert points(run, "epoch") == [(step, epoch) for epoch, step in enumerate(ends)]
    assert run.step == ends[-1] and run.curve("lr/net").values[-2:] == pytest.approx([1e-3 / ends[-1], 0])


def test_a_script_goes_by_the_length_that_was_given_last(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)

    def launch(*words):
        ex = milepost.Experiment("own", Regression, dict.fromkeys(["train_profiler", "gpu_stats", "ema"]))
        decay = {"net_optimizer": {"decay": "linear", "final_lr_ratio": 0.5}}
        ex.add_named_config("cfg", {"trainer": {"max_iter": 3}, "model": decay})

        @ex.main
        def main():
            ex.train(regression_data(128))

        ex.run_commandline(["script", "--debug", "with", "cfg", "name=a", *words])
        return milepost.open("runs")["a"]

    assert launch("trainer.max_epochs=2").step == 4
    assert launch("trainer.max_epochs=3").step == 6
    assert len(launch("trainer.max_epochs=2").attempts) == 2 and "was extended" in caplog.text
    assert launch("trainer.max_iter=7").step == 7
    run = launch("trainer.max_epochs=4")
    assert run.curve("lr/net").values == pytest.approx([0.875e-3, 0.75e-3, 0.625e-3, *[0.5e-3] * 5])


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield (torch.zeros(()),)


def test_evaluation_takes_a_count_or_a_fraction_of_each_loader(tmp_path):
    seen = []

    def note(model, x, step):
        seen.append(int(x[0]))

    model = Scripted(validation=note, test=note)
    settings = {"max_iter": 1, "limit_val_batches": 2, "limit_test_batches": 0.3}
    trainer = milepost.Trainer({"trainer": settings}, root=tmp_path)
    trainer.run(model, numbers(4), [loader(10, 2), DataLoader(Endless())])
    trainer.test(model, [loader(20, 2), loader(2, 1)])
    assert seen == [0, 2, 0, 0, 0, 2, 4, 0]
    with pytest.raises(UsageError, match=r"limit_test_batches=0.3 is a fraction, but the loader has no length"):
        trainer.test(model, DataLoader(Endless()))

    seen.clear()
    stopping = milepost.EarlyStopping("val/total_loss")
    train(tmp_path, model=model, validation=numbers(4), validation_iter=1, limit_val_batches=0, callbacks=[stopping])
    assert not seen


class Touchy(Regression):
    """Its validation draws numbers, logs, and changes a buffer that training reads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("validated", torch.zeros(()))
        self.net.append(nn.BatchNorm1d(1))
        self.iterations = []

    def training_step(self, data_batch, iteration):
        return super().training_step(data_batch, iteration)[0]["total_loss"] * (1 + self.validated)

    def validation_step(self, data_batch, iteration):
        self.iterations.append(iteration)
        self.validated += 1
        self.log("noise", torch.rand(()), prog_bar=True)
        return torch.tensor(float(iteration))


def test_a_sanity_validation_leaves_no_trace(tmp_path):
    def launch(name, model, **more):
        stopping = milepost.EarlyStopping("val/total_loss", patience=1)
        validation = regression_data(24)
        return train(
            tmp_path, name, model=model, validation=validation, validation_iter=2, callbacks=[stopping], **more
        )

    model = Touchy()
    assert_same_run(launch("a", model, num_sanity_val_steps=2), launch("plain", Touchy()))
    assert model.iterations == [0, 0, 2, 2, 2, 4, 4, 4]


class Collector(milepost.Callback):
    """As under Lightning: the step collects, and a hook reduces and clears."""

    def __init__(self):
        self.passes = 0
        self.heard = []

    def on_validation_end(self, model, iteration=0, idx=0):
        self.passes += 1
        self.heard.append((self.trainer.sanity_checking, self.trainer.callback_metrics["val/total_loss"]))
        self.log_dict({"collected": len(model.iterations), "passes": self.passes})
        self.trainer.add_artifact(f"{iteration}.txt", b"")
        self.trainer.should_stop = True
        model.iterations.clear()

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state_dict):
        self.passes = state_dict["passes"]


def test_a_sanity_validation_fires_the_hooks_and_drops_what_they_do(tmp_path):
    collector = Collector()
    settings = {"validation_iter": 2, "num_sanity_val_steps": 2}
    run = train(tmp_path, model=Touchy(), validation=regression_data(24), callbacks=[collector], **settings)
    assert collector.heard == [(True, 0), (False, 2)]
    assert points(run, "collected") == [(2, 3)] and points(run, "passes") == [(2, 1)]
    assert list(run.artifacts) == ["2.txt"]


def test_a_sanity_validation_fails_before_the_first_step(tmp_path):
    model = Scripted(validation=lambda model, x, step: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, model=model, data=numbers(8), validation=numbers(8), num_sanity_val_steps=-1)
    assert not model.seen

    watcher = Collector()  # This method has no `iterations` for it.
    watcher.steers = False
    with pytest.raises(AttributeError, match="iterations"):
        train(tmp_path, "b", validation=regression_data(8), callbacks=[watcher], num_sanity_val_steps=1)
