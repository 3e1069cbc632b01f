"""Epochs in steps, and the last step that follows from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from milepost.core.training.config import Config


@dataclass(frozen=True)
class Epochs:
    """The stream has only full batches, so a step may hold the end of one epoch and the start of the next."""

    samples: int  # Of one epoch.
    global_batch: int
    offset: int = 0  # Added to the samples seen, so that a fork with another batch size stays in its parent's epoch.

    def samples_by(self, step: int) -> int:
        return step * self.global_batch + self.offset

    def ends_with(self, step: int) -> bool:
        return self.samples_by(step) % self.samples < self.global_batch

    def epoch_of(self, step: int) -> int:
        """The one in which this step began, from 0."""
        return max(self.samples_by(max(step - 1, 0)), 0) // self.samples

    def steps_for(self, count: int) -> int:
        """The step in which `count` epochs end."""
        samples = count * self.samples - self.offset
        rounded_up = -(-samples // self.global_batch)
        return max(rounded_up, 0)


def epochs_of(config: Config, length: int, offset: int = 0) -> Epochs:
    """For a data set of so many samples. `limit_train_batches` shortens an epoch, and leaves the stream as it is."""
    trainer = config.trainer
    return _limited(length, config.global_batch, trainer.grad_accum_rounds, trainer.limit_train_batches, offset)


def offset_of_fork(config: Config, parent: Mapping[str, Any], length: int, step: int, offset: int) -> int:
    """With it a fork at `step` has done as many epochs as its parent, whatever its batch size and its limit."""
    trainer = parent["trainer"]
    rounds = trainer["grad_accum_rounds"]
    batch = trainer["batch_size_global"] or parent["dataloader_train"]["batch_size"] * rounds
    before = _limited(length, batch, rounds, trainer.get("limit_train_batches"), offset)
    now = epochs_of(config, length)
    return before.samples_by(step) * now.samples // before.samples - now.samples_by(step)


def _limited(length: int, batch: int, rounds: int, limit: int | float | None, offset: int) -> Epochs:
    if limit is None:
        samples = length
    elif isinstance(limit, int):  # It counts the micro-batches of one rank.
        samples = limit * batch // rounds
    else:
        samples = share_of(math.ceil(length / batch), limit) * batch
    return Epochs(min(samples, length), batch, offset)


def share_of(count: int, fraction: float) -> int:
    """Rounded down, but at least 1. In floats 0.29 of 100 is just under 29."""
    return max(int(count * fraction + 1e-9), 1)


def with_last_step(config: Config, epochs: Epochs) -> Config:
    """The config with the step in which `max_epochs` end as its `max_iter`, unless that comes earlier."""
    trainer = config.trainer
    if trainer.max_epochs is None:
        return config
    last = epochs.steps_for(trainer.max_epochs)
    if trainer.max_iter is not None:
        last = min(last, trainer.max_iter)
    return config.model_copy(update={"trainer": trainer.model_copy(update={"max_iter": last})})
