"""Completing a run once a metric has stopped improving."""

import math
from typing import Any, Literal

from milepost.core.errors import NotFoundError, suggest
from milepost.core.notices import logger
from milepost.core.training.config import NonNegativeFloat, PositiveInt
from milepost.core.training.evaluation import as_loaders
from milepost.core.training.hooks.settings import ConfiguredCallback, checked


class EarlyStopping(ConfiguredCallback):
    """Completes the run when a metric no longer improves.

    It counts validations, so changing `trainer.validation_iter` on resume changes when it stops.

    Args:
        monitor: The metric. With several validation loaders, its name ends in `/dataloader_idx_<i>`.
        mode: "min" if less is better, or "max".
        patience: How many validations in a row without an improvement stop the run.
        min_delta: An improvement must beat the best by more than this.
        check_finite: NaN or infinity stops the run at once. With False it counts as no improvement.
    """

    _joins_sanity = False

    @checked
    def __init__(
        self,
        monitor: str,
        mode: Literal["min", "max"] = "min",
        patience: PositiveInt = 3,
        min_delta: NonNegativeFloat = 0.0,
        check_finite: bool = True,
    ) -> None:
        self.monitor = monitor
        self.mode = mode
        self.patience = patience
        self.min_delta = min_delta
        self.check_finite = check_finite
        self.best: float | None = None
        self.waited = 0
        self._counted_every: int | None = None
        self._last_loader: int | None = None  # None outside training, where a validation does not count.

    def on_dataloader_init_end(
        self, model: Any, dataloader_train: Any, dataloader_val: Any, iteration: int = 0
    ) -> None:
        self._last_loader = max(len(as_loaders(dataloader_val, 1)) - 1, 0)

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        every = self._settings.validation_iter
        if every is None:
            logger.warning("trainer.validation_iter=None, so EarlyStopping will never stop this run")
        elif self._counted_every not in (None, every):
            logger.warning(
                f"trainer.validation_iter was {self._counted_every} and is now {every}. "
                "EarlyStopping counts validations, so this changes when the run stops."
            )

    def on_validation_end(self, model: Any, iteration: int = 0, idx: int = 0) -> None:
        if self.trainer is None or idx != self._last_loader:
            return
        metrics = self.trainer.callback_metrics
        if self.monitor not in metrics:
            # Names that start alike come first, or the suggestion for `val_loss` would be a training loss.
            alike = [name for name in metrics if name[:3] == self.monitor[:3]]
            raise NotFoundError(
                f"EarlyStopping: no metric {self.monitor!r} was logged by step {iteration}."
                f"{suggest(self.monitor, alike or metrics)} If a callback logs it, list that one first.",
                keys=["trainer.callbacks.*.monitor"],
            )
        every = self._settings.validation_iter
        if not every or iteration % every:
            return  # The extra validation at `max_iter`. Counting it would set an extended run apart from a longer one.
        self._counted_every = every
        reason = self._count(float(metrics[self.monitor]))
        if reason is not None:
            logger.info(f"stopping early at step {iteration}: {self.monitor} {reason}")
            self.trainer.should_stop = True

    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        self._last_loader = None

    def state_dict(self) -> dict[str, Any]:
        goal = {"monitor": self.monitor, "mode": self.mode}
        return {**goal, "best": self.best, "waited": self.waited, "validation_iter": self._counted_every}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        same_goal = (state_dict["monitor"], state_dict["mode"]) == (self.monitor, self.mode)  # A fork may change it.
        if same_goal:
            self.best = state_dict["best"]
            self.waited = state_dict["waited"]
        else:
            self.best = None
            self.waited = 0
        self._counted_every = state_dict["validation_iter"]

    def _count(self, value: float) -> str | None:
        """Take in one validation's value, and return the reason to stop if there is one."""
        sign = 1 if self.mode == "max" else -1
        has_improved = self.best is None or sign * (value - self.best) > self.min_delta
        if math.isfinite(value) and has_improved:
            self.best = value
            self.waited = 0
            return None
        self.waited += 1
        if self.check_finite and not math.isfinite(value):
            return f"is {value}"
        if self.waited >= self.patience:
            return f"has not improved in {self.waited} validations"
        return None
