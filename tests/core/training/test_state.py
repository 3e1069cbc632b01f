"""Forks whose method has other modules than their parent's."""

import pytest

import milepost
from milepost.core.data.digits import Digits
from milepost.core.methods.consistency import Consistency
from milepost.core.methods.dmd2 import DMD2
from tests.support.denoisers import SMALL_NET


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    return milepost.open(tmp_path / "runs")


def experiment(method):
    ex = milepost.Experiment("own", method, callbacks={"ema": None})
    ex.add_config(
        model={"net": SMALL_NET}, trainer={"max_iter": 1, "validation_iter": None}, dataloader_train={"batch_size": 2}
    )

    @ex.main
    def main():
        ex.train(Digits())

    return ex


def test_a_fork_in_pure_precision_may_drop_and_add_a_trained_module(runs):
    ex = experiment(DMD2)
    ex.run(config_updates={"name": "a", "strategy.precision": "pure_bf16"})
    forks = (("a", "b", 0, "pure_bf16"), ("b", "c", 0.1, "pure_fp16"))
    for steps, (parent, name, gan, precision) in enumerate(forks, 2):
        changes = {"model.gan_loss_weight_gen": gan, "strategy.precision": precision, "trainer.max_iter": steps}
        ex.run(config_updates={"fork": parent, "name": name, **changes})
        state = milepost.load_checkpoint(runs[name].checkpoints[-1].path)
        assert set(state["master_weights"]) == {"net", "fake_score", *(["discriminator"] if gan else [])}


def test_a_fork_is_not_distilled_from_an_untrained_teacher(runs):
    ex = experiment(Consistency)
    ex.run(config_updates={"name": "a"})
    with pytest.raises(milepost.UsageError, match=r"model\.teacher.*trainer\.warm_start"):
        ex.run(config_updates={"fork": "a", "name": "b", "model.mode": "distillation"})
    assert list(runs) == ["a"]
