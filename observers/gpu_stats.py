"""The callback that logs the process's memory and its GPU every so many steps."""

from typing import Any

from milepost.core.ranks.group import place
from milepost.core.training.config import PositiveInt
from milepost.core.training.hooks.periodic import PeriodicCallback
from milepost.core.training.hooks.settings import checked
from milepost.observers.gauges import Gauges


class GPUStatsCallback(PeriodicCallback):
    """Logs process memory under `system/`; on a GPU also its memory, utilisation, temperature and power.

    The last three need the `gpu` extra. Peaks are those since the process began. `latest` holds the last readings.
    Among several ranks each curve is their mean, and has a `_min` and a `_max` beside it.

    Args:
        every_n: Log every so many steps. The default is `trainer.logging_iter`.
    """

    _keeps_generators = True

    @checked
    def __init__(self, every_n: PositiveInt | None = None) -> None:
        super().__init__(every_n)
        self.latest: dict[str, float] = {}
        self._gauges = Gauges()

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        if not self._due(iteration):
            return
        self.latest = self._gauges.of_process()
        device = next((parameter.device for parameter in model.net.parameters()), None)
        if device is not None and device.type == "cuda":
            self.latest |= self._gauges.of_gpu(device)
        self.log_dict(self.latest)
        _, ranks = place()
        if ranks > 1:
            for extreme in ("min", "max"):
                self.log_dict({f"{name}_{extreme}": value for name, value in self.latest.items()}, reduce_fx=extreme)
