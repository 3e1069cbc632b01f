import pytest
import torch

import milepost
from milepost.analysis.scoring.posthoc_ema import PosthocEMA
from milepost.core.checkpoint.weights import read_weights
from milepost.core.errors import MilepostError, NotFoundError
from milepost.core.store.folder import RunFolder
from tests.support.averaging import power_ema, two_emas
from tests.support.toys import Regression, train


def rms(a, b):
    return torch.cat([(a[key] - b[key]).flatten() for key in a]).double().square().mean().sqrt().item()


def gain(root, step=None):
    """How many times closer to the EMA of run `tracked` the reconstruction is than the nearest stored EMA."""
    folder, averages = RunFolder(root / "a"), PosthocEMA(RunFolder(root / "a"), step)
    [checkpoint] = [one for one in RunFolder(root / "tracked").checkpoints() if one.step == averages.step]
    truth = read_weights(checkpoint.path, "ema")
    stored = [read_weights(one.path, name) for one in folder.ema_snapshots() for name in ("ema", "short")]
    return min(rms(one, truth) for one in stored) / rms(averages.weights(0.075), truth)


class EveryOther(Regression):
    def __init__(self):
        super().__init__()
        self.critic = torch.nn.Linear(1, 1)

    def optimizer_configs(self):
        return dict.fromkeys(("net", "critic"), self.config.net_optimizer)

    def updated_modules(self, iteration):
        return ("critic",) if iteration % 2 else ("net",)

    def training_step(self, data_batch, iteration):
        losses, output = super().training_step(data_batch, iteration)
        return {"total_loss": losses["total_loss"] + self.critic.weight.square().sum()}, output


@pytest.mark.parametrize(
    ("method", "ema", "settings"),
    [
        (Regression, {}, {}),
        (Regression, {"start_iter": 130}, {}),
        (Regression, {}, {"resume_iter": 300}),
        (EveryOther, {"only_on_net_update": True}, {"resume_iter": 40}),
    ],
)
def test_from_twenty_snapshots_it_is_ten_times_closer_than_the_nearest_stored(tmp_path, method, ema, settings):
    settings = {"max_iter": 200, "save_ckpt_iter": 160, **settings}
    train(tmp_path, model=method(), callbacks=two_emas(**ema), ema_snapshot_iter=10, **settings)
    train(tmp_path, "tracked", model=method(), callbacks={"ema": power_ema("ema", 0.075, **ema)}, **settings)
    assert len(RunFolder(tmp_path / "a").ema_snapshots()) == 20
    assert gain(tmp_path) > 10
    assert gain(tmp_path, 160) > 10


def test_buffers_are_copied_and_tied_weights_are_counted_once(tmp_path):
    def tied():
        model = Regression()
        shared = torch.nn.Linear(3, 3)
        model.net = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(3), shared, model.net)
        return model

    train(tmp_path, model=tied(), callbacks=two_emas(), max_iter=40, ema_snapshot_iter=2)
    run = train(tmp_path, "tracked", model=tied(), callbacks={"ema": power_ema("ema", 0.075)}, max_iter=40)
    weights, truth = PosthocEMA(RunFolder(tmp_path / "a")).weights(0.075), read_weights(run.checkpoints[-1].path, "ema")
    assert all(torch.equal(weights[key], truth[key]) for key in ("1.running_mean", "1.num_batches_tracked"))
    assert gain(tmp_path) > 10


def test_an_ema_with_another_past_is_left_out(tmp_path, capsys):
    late = {"late": power_ema("late", 0.2, start_iter=30)}
    for name, emas in {"a": two_emas(), "b": {**two_emas(), **late}}.items():
        train(tmp_path, name, callbacks=emas, max_iter=40, ema_snapshot_iter=4)
    assert rms(*(PosthocEMA(RunFolder(tmp_path / name)).weights(0.15) for name in "ab")) == 0
    assert "passing over snapshots of late" in capsys.readouterr().err


def test_a_poor_fit_is_announced(tmp_path, capsys):
    train(tmp_path, callbacks=two_emas(), ema_snapshot_iter=6)
    averages = PosthocEMA(RunFolder(tmp_path / "a"))
    averages.write(0.1, tmp_path / "x.h5")
    assert "poorly" not in capsys.readouterr().err
    averages.write(0.25, tmp_path / "x.h5")
    assert "fit sigma_rel=0.25 poorly" in capsys.readouterr().err


def test_a_diverged_run_is_refused_from_there_on(tmp_path):
    class Diverges(milepost.Callback):
        def on_training_step_begin(self, model, iteration=0):
            if iteration == 5:
                model.net[0].weight.data.fill_(torch.nan)

    train(tmp_path, callbacks=[milepost.EMACallback(type="power"), Diverges()], ema_snapshot_iter=2)
    with pytest.raises(MilepostError, match="not finite by step 6"):
        PosthocEMA(RunFolder(tmp_path / "a")).weights(0.1)
    assert all(one.isfinite().all() for one in PosthocEMA(RunFolder(tmp_path / "a"), 4).weights(0.1).values())
    with pytest.raises(NotFoundError, match="The nearest: 2, 4, 6"):
        PosthocEMA(RunFolder(tmp_path / "a"), 3)
