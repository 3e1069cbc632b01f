"""Learning rates as a function of the step."""

import math
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from milepost.core.notices import logger
from milepost.core.training.config import OptimizerConfig
from milepost.core.training.targets import spelling


def lr_factor(config: OptimizerConfig, step: int, end: int) -> float:
    """A linear rise to 1 at `warmup_iter`, then the decay, which reaches `final_lr_ratio` at step `end`."""
    if step < config.warmup_iter:
        return step / config.warmup_iter
    if config.decay == "constant":
        return 1.0
    progress = min((step - config.warmup_iter) / max(end - config.warmup_iter, 1), 1.0)
    if config.decay == "linear":
        remaining = 1 - progress
    else:
        remaining = (1 + math.cos(math.pi * progress)) / 2
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * remaining


class Schedule:
    """Sets an optimizer's rate. Without `decay_iter`, the decay ends at the `max_iter` that the run began with."""

    def __init__(self, optimizer: Optimizer, config: OptimizerConfig, max_iter: int) -> None:
        self.optimizer = optimizer
        self.config = config
        self.last_epoch = 0
        self.max_iter = max_iter
        self._saved_end: int | None = None
        # As constructed: a class may have a default of its own, and may make groups with different rates.
        self._rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._applied = max(self._rates)

    @property
    def end(self) -> int:
        return self.config.decay_iter or self._saved_end or self.max_iter

    @property
    def kind(self) -> str:
        """The optimizer's class. Other packages have classes with the names of torch's, and with another state."""
        cls = type(self.optimizer)
        if self.config.target is None or cls.__module__.startswith("torch.optim"):
            return cls.__name__
        return spelling(cls)

    def advance_to(self, step: int) -> None:
        self.last_epoch = step
        factor = lr_factor(self.config, step, self.end)
        lr = max(self._rates) * factor  # The first group's may be 0.
        if lr != self._applied:  # A rate that a callback has set stands for as long as the schedule is flat.
            self._applied = lr
            for index, group in enumerate(self.optimizer.param_groups):
                if index < len(self._rates):
                    group["lr"] = self._rates[index] * factor
                else:  # A callback has added this group.
                    group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        end = None if self.config.decay == "constant" else self.end
        return {"last_epoch": self.last_epoch, "lr": self._applied, "decay_iter": end, "optimizer": self.kind}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        self._applied = state_dict["lr"]
        self._saved_end = state_dict["decay_iter"]


def warn_if_spent(schedules: Mapping[str, Schedule], max_iter: int) -> None:
    """A run that is extended past the end of a decay would train on without moving."""
    for name, schedule in schedules.items():
        if schedule.config.decay != "constant" and not schedule.config.final_lr_ratio and schedule.end < max_iter:
            logger.warning(f"the learning rate of {name!r} is 0 from step {schedule.end} on. A fork can change that.")
