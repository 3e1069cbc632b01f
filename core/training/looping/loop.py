"""The training loop: steps, epochs and validations, from the restored step to the last."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from milepost.core.errors import suggest
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.attempt import Attempt
from milepost.core.training.config import TrainerConfig
from milepost.core.training.epochs import Epochs
from milepost.core.training.evaluation import Evaluator
from milepost.core.training.looping.ema_snapshots import EMASnapshots
from milepost.core.training.looping.step import TrainingStep
from milepost.core.training.metrics.levels import TRAINING
from milepost.core.training.state import LoopState


@dataclass
class TrainingLoop:
    """It is run once. When the guard goes back, the trainer makes another."""

    attempt: Attempt
    settings: TrainerConfig
    epochs: Epochs
    progress: LoopState
    training_step: TrainingStep
    evaluator: Evaluator
    validation: Sequence[Iterable[Any]]
    ema_snapshots: EMASnapshots
    ranks: Ranks
    has_checked_best_metric: bool = False

    def run(self) -> None:
        settings = self.settings
        loop = self.attempt.loop
        progress = self.progress
        training_step = self.training_step
        model = training_step.model
        log = training_step.log
        call = training_step.callbacks.call
        last_step = settings.last_step
        # Steps that run ahead of a stop signal's save would leave that hook other weights than the saved ones.
        may_look_ahead = not training_step.callbacks.listeners("on_exception")

        self._pick_up()
        if progress.should_stop:  # The run has stopped early, and a relaunch trains no further.
            last = loop.begin_loop(loop.step)
        else:
            last = loop.begin_loop(last_step)
        while loop.step < last:
            step = loop.begin_step()
            while step in loop.decisions.steps and loop.decisions.passes_over(step):
                training_step.batches.pass_over(settings.grad_accum_rounds)
            if self.epochs.ends_with(step - 1):
                call("on_train_epoch_begin", model, iteration=step)
            with log.within("training_step", TRAINING):
                training_step.run(step)
            log.close_step()
            self.ema_snapshots.after_step(self.attempt, model, step, last_step)
            if self.epochs.ends_with(step):
                log.show_epoch()
                call("on_train_epoch_end", model, iteration=step)
                log.close_epoch()
            if settings.validates_at(step):
                self._validate()
            if self.ranks.size > 1:  # One rank's wish stops all.
                progress.should_stop = bool(self.ranks.highest(progress.should_stop)[0])
            needs_this_state = progress.validation_due or progress.should_stop or settings.validates_at(step + 1)
            loop.may_look_ahead = may_look_ahead and not needs_this_state
            if progress.should_stop:
                loop.end_with_step()
            loop.end_step()  # Saves and stop signals take effect here.
            if progress.should_stop:
                break
        loop.end_loop()
        loop.ensure_saved()

    def _pick_up(self) -> None:
        """Before a resumed run's first step: the validation that a stop signal cut short."""
        loop = self.attempt.loop
        if self.progress.validation_due:
            loop.begin_loop(loop.step)  # An empty loop ends set-up, so that points belong to the restored step.
            loop.end_loop()
            self._validate()
            loop.save_again()
        settings = self.settings
        if self.attempt.resumed and loop.step >= settings.last_step:
            length = f"trainer.max_iter={settings.last_step}"
            if settings.max_epochs is not None and self.epochs.steps_for(settings.max_epochs) == settings.last_step:
                length = f"trainer.max_epochs={settings.max_epochs} ends at step {settings.last_step}"
            logger.info(f"no step is left to train: {length}, and the run is at step {loop.step}")

    def _validate(self) -> None:
        """A stop signal cuts validation short. It then counts as not begun, and the next attempt starts with it."""
        loop = self.attempt.loop
        callbacks = self.training_step.callbacks
        log = self.training_step.log
        self.training_step.updater.warn_of_untrained()  # A callback may have unfrozen some since the first step.
        callbacks_before = copy.deepcopy(callbacks.state_dict())
        metrics_before = copy.deepcopy(log.state_dict())
        should_stop_before = self.progress.should_stop
        results = self.evaluator.run(
            "validation", self.training_step.model, self.validation, loop.step, lambda: loop.stop_requested
        )
        self.progress.validation_due = results is None
        if results is None:
            callbacks.load_state_dict(callbacks_before)
            log.load_state_dict(metrics_before)
            self.progress.should_stop = should_stop_before
        elif not self.has_checked_best_metric:
            self.has_checked_best_metric = True
            self._check_best_metric()

    def _check_best_metric(self) -> None:
        """Only a warning: a later step may log the metric, or `milepost eval` attach it."""
        metric = self.settings.best_metric
        names = self.training_step.log.names()
        if metric is None or metric in names:
            return
        # Names that start alike come first, or the suggestion for `val_loss` would be a training loss.
        alike = [name for name in names if name[:3] == metric[:3]]
        logger.warning(
            f"trainer.best_metric={metric!r} has not been logged by step {self.attempt.loop.step}. Unless it comes "
            f"later, or from `milepost eval`, no checkpoint is the best.{suggest(metric, alike or names)}"
        )
