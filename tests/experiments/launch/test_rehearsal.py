import pytest
import torch

import milepost
from tests.support.toys import Regression, regression_data


@pytest.fixture
def switches(tmp_path, monkeypatch):
    """A method, and whether each of its forward passes was deterministic. The switch is the whole process's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    seen = []

    class Noting(Regression):
        def training_step(self, data_batch, iteration):
            seen.append(torch.are_deterministic_algorithms_enabled())
            return super().training_step(data_batch, iteration)

    yield Noting, seen
    torch.use_deterministic_algorithms(False)


def test_a_rehearsal_does_not_compute_before_the_deterministic_switch_is_on(switches):
    method, seen = switches
    ex = milepost.Experiment("own", method)

    @ex.main
    def main():
        ex.train(regression_data(), regression_data(4))

    stop = {"_target_": "milepost.EarlyStopping", "monitor": "val/total_loss"}
    ex.run(config_updates={"trainer": {"max_iter": 1, "deterministic": True, "callbacks": {"stop": stop}}})
    assert seen == [True] * 4


def test_nor_does_a_pass_before_training(switches):
    method, seen = switches
    milepost.Trainer({"trainer": {"deterministic": True}}).validate(method(), regression_data(4))
    assert seen == [True]
