from math import inf, nan

import pytest

import milepost
from tests.support.compare import assert_same_run
from tests.support.toys import Regression, regression_data, train


class Scripted(Regression):
    """Its validation at step n scores `scores[n - 1]`."""

    def __init__(self, scores):
        super().__init__()
        self.scores = scores

    def validation_step(self, data_batch, iteration):
        self.log("score", self.scores[iteration - 1])


def run_with(root, scores, name="a", *, loaders=1, every=1, max_iter=None, monitor="score", **arguments):
    return train(
        root,
        name,
        model=Scripted(scores),
        callbacks={"stop": {"_target_": "milepost.EarlyStopping", "monitor": monitor, **arguments}},
        validation=[regression_data(8)] * loaders,
        validation_iter=every,
        max_iter=max_iter or len(scores),
    )


@pytest.mark.parametrize(
    ("scores", "arguments", "last"),
    [
        ([5, 4, 4, 6, 1, 1], {"patience": 2}, 4),
        ([5, 6, 4, 6, 3, 6], {"patience": 2}, 6),
        ([1, 2, 3, 2, 9, 9], {"patience": 1, "mode": "max"}, 4),
        ([5, 4.5, 4, 1, 1, 1], {"patience": 2, "min_delta": 1}, 3),
        ([5, 4.5, 3.75, 3.5, 3.5, 1], {"patience": 2, "min_delta": 1}, 5),
        ([5, nan, 4, 3, 2, 1], {}, 2),
        ([nan, 5, -inf, nan, 2, 1], {"patience": 2, "check_finite": False}, 4),
    ],
)
def test_it_stops_when_its_patience_is_spent(tmp_path, scores, arguments, last):
    run = run_with(tmp_path, scores, **arguments)
    assert (run.status, run.checkpoints[-1].step) == ("COMPLETED", last)
    assert run.curve("loss/total_loss").steps[-1] == last


@pytest.mark.parametrize("idx", [0, 2])
def test_a_validation_counts_once_however_many_loaders_it_has(tmp_path, idx):
    run = run_with(tmp_path, [3, 2, 2, 2, 2, 2], loaders=3, monitor=f"score/dataloader_idx_{idx}", patience=2)
    assert run.checkpoints[-1].step == 4


@pytest.mark.parametrize("pause", [4, 5])
def test_its_count_survives_a_resume_and_leaves_out_the_extra_validation_at_max_iter(tmp_path, pause):
    scores = [1] * 12
    run_with(tmp_path, scores, every=2, max_iter=pause)
    resumed, whole = run_with(tmp_path, scores, every=2), run_with(tmp_path, scores, "whole", every=2)
    assert resumed.checkpoints[-1].step == whole.checkpoints[-1].step == 8


def test_a_stopped_run_stays_stopped(tmp_path):
    scores = [2, 3, 1, 0, -1, -2]
    run_with(tmp_path, scores, patience=1, max_iter=4)
    again = run_with(tmp_path, scores, patience=1)
    assert again.checkpoints[-1].step == 2
    assert_same_run(again, run_with(tmp_path, scores, "once", patience=1))


def test_a_change_of_cadence_is_announced(tmp_path, capfd):
    run_with(tmp_path, [1] * 9, max_iter=2)
    assert run_with(tmp_path, [1] * 9, every=2).checkpoints[-1].step == 6
    assert "validation_iter was 1 and is now 2" in capfd.readouterr().err
    assert run_with(tmp_path, [1] * 9, "b", every=None).checkpoints[-1].step == 9
    assert "will never stop" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("monitor", "loaders", "nearest"),
    [("scroe", 1, "score"), ("score/dataloader_idx_2", 2, "score/dataloader_idx_"), ("score", 2, "score/dataloader")],
)
def test_an_unknown_metric_is_an_error_with_the_nearest_name(tmp_path, monitor, loaders, nearest):
    with pytest.raises(milepost.UsageError, match=f"no metric '{monitor}'.*Did you mean '{nearest}"):
        run_with(tmp_path, [1, 1], monitor=monitor, loaders=loaders)


def test_a_validation_after_training_does_not_count(tmp_path, capfd):
    config = {"trainer": {"max_iter": 1, "validation_iter": 1}, "dataloader_train": {"batch_size": 8}}
    trainer = milepost.Trainer(config, root=tmp_path, callbacks=[milepost.EarlyStopping("score", patience=1)])
    trainer.run(model := Scripted([1]), regression_data(), regression_data(8))
    assert trainer.validate(model, regression_data(8)) == [{"score": 1}]
    assert not trainer.should_stop
    assert "stopping early" not in capfd.readouterr().err


def test_the_best_of_another_metric_is_forgotten():
    before, after = milepost.EarlyStopping("loss"), milepost.EarlyStopping("accuracy", "max")
    before.best, before.waited = 2.3, 2
    after.load_state_dict(before.state_dict())
    assert (after.best, after.waited) == (None, 0)


@pytest.mark.parametrize("arguments", [{"mode": "up"}, {"patience": 0}, {"min_delta": -1}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(milepost.UsageError, match=next(iter(arguments))):
        milepost.EarlyStopping("score", **arguments)
