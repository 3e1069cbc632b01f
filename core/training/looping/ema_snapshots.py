"""Storing the power EMAs every few steps, from which any other can be reconstructed afterwards."""

from milepost.core.checkpoint.state import capture, parameter_paths
from milepost.core.errors import UsageError
from milepost.core.run.attempt import Attempt
from milepost.core.training.callbacks.ema import EMACallback
from milepost.core.training.config import TrainerConfig
from milepost.core.training.hooks.callback_dict import CallbackDict
from milepost.core.training.method import Method


class EMASnapshots:
    """Decides when a snapshot is taken and what it holds. The attempt writes it, as it does a checkpoint."""

    def __init__(self, config: TrainerConfig, callbacks: CallbackDict) -> None:
        self._every = config.ema_snapshot_iter
        self._averages = [one for one in callbacks.values() if isinstance(one, EMACallback) and one.type == "power"]
        if self._every and not self._averages:
            raise UsageError(
                f"trainer.ema_snapshot_iter={self._every}, but only power EMAs are of use as snapshots, and there is "
                "none. Set trainer.callbacks.ema.type=power, or trainer.ema_snapshot_iter=None",
                keys=["trainer.ema_snapshot_iter"],
            )

    def after_step(self, attempt: Attempt, model: Method, step: int, last: int) -> None:
        if not self._every or (step % self._every and step != last):
            return
        averages = [one for one in self._averages if one.ema_name in model.model_dict]
        modules = {one.ema_name: model.model_dict[one.ema_name] for one in averages}
        meta = {
            "averages": {one.ema_name: {"gamma": one.gamma, "n": one._count(model, step)} for one in averages},
            "parameters": list(dict.fromkeys(path[-1] for path in parameter_paths(modules))),
        }
        attempt.save_snapshot(capture({"model": modules}), meta)
