from types import SimpleNamespace

import pytest

from milepost.core.errors import UsageError
from milepost.core.training.callbacks.ct_schedule import CTScheduleCallback
from milepost.core.training.config import Config
from tests.support.by_hand import end_step, logged_by


@pytest.mark.parametrize(("n", "stage", "ratio"), [(0, 0, 0.5), (100_000, 2, 0.875), (200_000, 4, 0.96875)])
def test_reference_values(n, stage, ratio):
    model, callback = SimpleNamespace(resume_iter=n // 2), CTScheduleCallback()
    callback.config = SimpleNamespace(trainer=SimpleNamespace(batch_size_global=256))
    callback.on_train_begin(model, iteration=n // 2)
    assert (callback.stage, model.ratio) == (stage, ratio)


@pytest.mark.parametrize(("kimg", "batch", "steps"), [(12.8, 64, 200), (0.064, 64, 1), (16.1, 100, 161)])
def test_a_stage_starts_exactly_on_its_boundary(kimg, batch, steps):
    model, callback = SimpleNamespace(), CTScheduleCallback(kimg_per_stage=kimg, batch_size=batch)
    for n in range(1, 1000):
        end_step(callback, model, n)
        assert callback.stage == n // steps


def test_a_config_that_is_replaced_or_changed_by_hand_counts_from_the_next_hook():
    model, callback = SimpleNamespace(), CTScheduleCallback(kimg_per_stage=1, batch_size=1000)

    def stage_with(config):
        callback.config = config
        end_step(callback, model, 1)
        return callback.stage

    typed = [Config.model_validate({"dataloader_train": {"batch_size": size}}) for size in (2000, 3000)]
    foreign = SimpleNamespace(trainer=SimpleNamespace(batch_size_global=4000))
    assert [stage_with(config) for config in (None, *typed, None, foreign)] == [1, 2, 3, 1, 4]
    foreign.trainer.batch_size_global = 5000
    assert stage_with(foreign) == 5


def test_each_step_logs_the_values_it_uses():
    model, callback = SimpleNamespace(), CTScheduleCallback(kimg_per_stage=0.2, batch_size=100)
    points = logged_by(callback)
    callback.on_train_begin(model)
    for step in (1, 2, 3):
        callback.on_training_step_begin(model, iteration=step)
        end_step(callback, model, step)
    assert points == {
        "ct_schedule/stage": [0, 0, 1],
        "ct_schedule/ratio": [0.5, 0.5, 0.75],
        "ct_schedule/kimg": [0, 0.1, 0.2],
    }


@pytest.mark.parametrize("kimg", [0.001, 1e-310])
def test_a_huge_stage_gives_the_limit(kimg):
    model = SimpleNamespace()
    end_step(CTScheduleCallback(kimg_per_stage=kimg), model, 10**9)
    assert model.ratio == 0.999


@pytest.mark.parametrize("key", ["q", "ratio_limit", "kimg_per_stage", "batch_size"])
def test_impossible_arguments_are_named(key):
    with pytest.raises(UsageError, match=f"{key}=0"):
        CTScheduleCallback(**{key: 0})
