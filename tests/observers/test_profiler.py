from types import SimpleNamespace

import pytest
from torch import nn

from milepost.observers.profiler import TrainProfilerCallback
from tests.support.by_hand import end_step, logged_by


def profile(trainer):
    """Four steps of two micro-batches, with a save after steps 1 and 2 and a validation after step 2."""
    model, callback, now = SimpleNamespace(net=nn.Linear(1, 1)), TrainProfilerCallback(every_n=2), 0.0
    callback.trainer, callback._clock, points = trainer, lambda: now, logged_by(callback)
    callback.on_train_begin(model)
    for step in (1, 2, 3, 4):
        callback.on_training_step_begin(model, step)
        for _ in range(2):
            now += 1
            callback.on_training_accum_step_begin(model, None, step)
            now += 2
            callback.on_backward_begin(model, None, None, None, step)
            now += 4
            if trainer:
                callback.on_after_backward(model, step)
        callback.on_optimizer_step_begin(model, step)
        now += 3
        end_step(callback, model, step)
        now += 0.5
        if step == 2:
            callback.on_validation_begin(model, step)
            now += 1000
        if trainer and step <= 2:
            now += 10 * step
            trainer.checkpoint_stall += 10 * step
    return points


def test_a_step_is_split_into_its_phases_without_validation():
    assert profile(SimpleNamespace(device="cpu", checkpoint_stall=0.0)) == {
        "profiler/data": [2, 2],
        "profiler/forward": [4, 4],
        "profiler/backward": [8, 8],
        "profiler/optimizer": [3, 3],
        "profiler/checkpoint_stall": [5, 10],
        "profiler/other": [0.25, 0.25],
        "profiler/step": [22.25, 27.25],
    }


def test_it_works_without_a_trainer():
    points = profile(None)
    assert points["profiler/forward"] == [4, 4]
    assert points["profiler/step"] == pytest.approx([17.25, 17.25])
