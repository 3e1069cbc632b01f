import signal

import pytest

import milepost
from milepost.core.errors import StateError
from tests.support.compare import assert_same_run, curves, final_state
from tests.support.meddlers import Gambler
from tests.support.toys import regression_data, train

WEIGHTS = ("model", "optimizer", "scheduler", "data")


def test_kills_and_other_numbers_of_augmenting_workers_change_nothing(launch, tmp_path):
    script = "tests/support/augmented_training.py"
    launch(script, "unbroken", 0).expect()
    for workers, code in ((2, -signal.SIGKILL), (0, -signal.SIGKILL), (1, 0)):
        launch(script, "a", workers, 4, 9).expect(code)
    runs = milepost.open(tmp_path / "runs")
    assert [attempt.base and attempt.base.step for attempt in runs["a"].attempts] == [None, 2, 8]
    assert_same_run(runs["a"], runs["unbroken"])


@pytest.mark.parametrize(
    "watching",
    [
        {"validation_iter": 1, "validation": regression_data(8)},
        {"save_ckpt_iter": 1, "keep_last": 1, "logging_iter": 1},
        {"callbacks": [Gambler()], "save_ckpt_iter": 2, "validation_iter": 2},
        {"callbacks": [Gambler(fail_at=4)]},
    ],
    ids=["validation", "saving", "random numbers", "exception"],
)
def test_watching_changes_no_weight_whether_from_the_start_or_from_a_resume(tmp_path, watching):
    plain = train(tmp_path, "plain")
    train(tmp_path, "resumed", max_iter=3)
    for name in ("watched", "resumed"):
        run = train(tmp_path, name, **watching)
        assert final_state(run, *WEIGHTS) == final_state(plain, *WEIGHTS)
        assert curves(run, but=["val/"]) == curves(plain)


def test_the_same_callback_does_change_weights_once_it_may_steer(tmp_path):
    gambler = Gambler()
    gambler.steers = True
    assert final_state(train(tmp_path, callbacks=[gambler]), "model") != final_state(train(tmp_path, "b"), "model")


def test_a_steering_callback_cannot_come_with_a_resume(tmp_path):
    train(tmp_path, max_iter=3)
    with pytest.raises(StateError, match="'mine' steers training"):
        train(tmp_path, callbacks={"mine": milepost.Callback()})
