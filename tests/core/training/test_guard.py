"""The guard under the `Trainer`, and in the experiments."""

import numpy as np
import pytest
import torch

import milepost
from tests.support.compare import assert_same_run
from tests.support.toys import Regression, regression_data

LOSS = "loss/total_loss"


class Noting(milepost.Callback):
    steers = False

    def __init__(self):
        self.batches = {}

    def on_training_accum_step_begin(self, model, data_batch, iteration=0, accum_iter=0):
        self.batches[iteration, accum_iter] = data_batch[0]


def test_other_data_is_that_of_the_next_step(tmp_path):
    def train(name, data, **trainer):
        noting = Noting()
        config = {"name": name, "dataloader_train": {"batch_size": 4}}
        config["trainer"] = {"grad_accum_rounds": 2, "validation_iter": None, **trainer}
        milepost.Trainer(config, callbacks=[noting], root=tmp_path).run(Regression(), data)
        return list(noting.batches.values())

    data = regression_data(64)
    plain = train("plain", data, max_iter=8)
    data.tensors[0][(data.tensors[0] == plain[7][0]).all(1)] = torch.nan
    guarded = train("a", data, max_iter=7, guard=milepost.Guard(LOSS, on_nan="other_data"))
    assert torch.equal(torch.stack(guarded), torch.stack(plain[:6] + plain[8:]))
    run = milepost.open(tmp_path)["a"]
    assert [(one.step, one.decision) for one in run.incidents] == [(4, "other data")]
    assert np.isfinite(run.curve(LOSS).values).all()


@pytest.mark.soak
@pytest.mark.parametrize("script", ["consistency", "dmd2"])
def test_an_experiments_schedules_and_averages_go_back_too(launch, tmp_path, script):
    def train(name, *words, **env):
        settings = ["trainer.max_iter=30", "trainer.save_ckpt_iter=8", "trainer.validation_iter=15"]
        settings += ["trainer.callbacks.glitch._target_=tests.support.faults.Glitch"]
        launch(f"experiments/{script}.py", "with", "tiny", *settings, f"name={name}", *words, env=env).expect()
        return milepost.open(tmp_path / "runs")[name]

    clean = train("clean")
    struck = train("struck", f"trainer.guard.metric={LOSS}", GLITCHES="2 15 29")
    assert [one.kind for one in struck.incidents] == ["transient"] * 3
    assert_same_run(struck, clean)
    assert [one.inexact for one in struck.attempts if one.inexact] == []
