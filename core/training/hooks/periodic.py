"""The base class of callbacks that report every so many steps."""

from milepost.core.training.config import PositiveInt
from milepost.core.training.hooks.settings import ConfiguredCallback, checked


class PeriodicCallback(ConfiguredCallback):
    """Watches, and reports every `every_n` steps and at the last. The default is `trainer.logging_iter`, else 100."""

    steers = False

    @checked
    def __init__(self, every_n: PositiveInt | None = None) -> None:
        self._every_n = every_n

    @property
    def every_n(self) -> int:
        return self._every_n or self._settings.logging_iter or 100

    def _due(self, iteration: int) -> bool:
        return iteration % self.every_n == 0 or iteration == self._settings.max_iter
