"""The base class of callbacks that report every so many steps."""

from milepost.core.training.config import PositiveInt
from milepost.core.training.hooks.callback import Callback
from milepost.core.training.hooks.settings import checked, trainer_setting


class PeriodicCallback(Callback):
    """Watches, and reports every `every_n` steps and at the last. The default is `trainer.logging_iter`, else 100."""

    steers = False

    @checked
    def __init__(self, every_n: PositiveInt | None = None) -> None:
        self._every_n = every_n

    @property
    def every_n(self) -> int:
        return self._every_n or trainer_setting(self.config, "logging_iter") or 100

    def _due(self, iteration: int) -> bool:
        return iteration % self.every_n == 0 or iteration == trainer_setting(self.config, "max_iter")
