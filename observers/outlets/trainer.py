"""`milepost.Trainer`: the core's trainer, which opens its run with the environment's mirrors."""

from typing import Any

from milepost.core.run.opening.claim import claim
from milepost.core.training.method import Method
from milepost.core.training.trainer import BaseTrainer
from milepost.observers.outlets.mirrors import choose_mirrors


class Trainer(BaseTrainer):
    """Trains a `Method` as a run under `root`, or resumes the run that `config["name"]` names.

    `callbacks` are objects to call after those of the config. `fork="a@500"` starts the run from another's checkpoint.
    """

    def run(self, model: Method, dataset: Any, validation: Any = None) -> None:
        """Train up to `max_iter` or `max_epochs`, on a map-style data set or on `Batches`."""
        with claim(self.launch_for(model), choose_mirrors()) as claimed:
            self.train_in(claimed, model, dataset, validation)
