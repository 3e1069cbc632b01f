"""Epochs in steps, and the last step that follows from them."""

import math
from dataclasses import dataclass

from milepost.core.training.config import Config


@dataclass(frozen=True)
class Epochs:
    """The stream has only full batches, so a step may hold the end of one epoch and the start of the next."""

    samples: int  # Of one epoch.
    global_batch: int

    def ends_with(self, step: int) -> bool:
        return step * self.global_batch % self.samples < self.global_batch

    def epoch_of(self, step: int) -> int:
        """The one in which this step began, from 0."""
        return max(step - 1, 0) * self.global_batch // self.samples

    def steps_for(self, count: int) -> int:
        return -(-count * self.samples // self.global_batch)


def epochs_of(config: Config, length: int) -> Epochs:
    """For a data set of so many samples. `limit_train_batches` shortens an epoch, and leaves the stream as it is."""
    limit = config.trainer.limit_train_batches
    batch = config.global_batch
    if limit is None:
        return Epochs(length, batch)
    if isinstance(limit, int):  # It counts the micro-batches of one rank.
        samples = limit * batch // config.trainer.grad_accum_rounds
    else:
        samples = share_of(math.ceil(length / batch), limit) * batch
    return Epochs(min(samples, length), batch)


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
