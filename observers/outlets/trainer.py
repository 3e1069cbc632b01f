"""`milepost.Trainer`: the core's trainer, which opens its run with the environment's mirrors."""

from typing import Any

from milepost.core.run.opening.claim import claim
from milepost.core.training.method import Method
from milepost.core.training.trainer import BaseTrainer
from milepost.observers.outlets.mirrors import choose_mirrors


class Trainer(BaseTrainer):
    """Trains a `Method` as a run, or resumes the run that `config["name"]` names. Callbacks see it as `self.trainer`.

    Args:
        config: The config, as a nested dict without the `model` group, which the method has.
        callbacks: Callback objects, which are called after those that the config names.
        root: The folder that holds the runs. The default is `MILEPOST_ROOT`, or else `./runs`.
        fork: Start the run from another run's checkpoint, such as `"a@500"`.

    Attributes:
        step: The step in progress, or else the last one done.
        epoch: The pass over the data in which that step began, from 0.
        model: The method that is trained.
        config: The typed config.
        device: The device that it trains on.
        callbacks: The `CallbackDict` of all callbacks, by name.
        callback_metrics: The latest value of each curve, under the curve's name.
        should_stop: Set it to complete the run after the current step.
        sanity_checking: Whether this is the sanity validation before the first step.
        updated_modules: The names of the modules that this step updates.
    """

    def run(self, model: Method, dataset: Any, validation: Any = None) -> None:
        """Train up to `trainer.max_iter` or `trainer.max_epochs`.

        Args:
            model: The method.
            dataset: A map-style data set, or `Batches`.
            validation: Data as `validate` takes it, for every `trainer.validation_iter` steps and the last.
        """
        with claim(self.launch_for(model), choose_mirrors()) as claimed:
            self.train_in(claimed, model, dataset, validation)
