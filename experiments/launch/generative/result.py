"""The result of a run that generates images: its last score, which it must not complete without."""

from functools import partial
from typing import Any

from milepost.core.errors import MilepostError
from milepost.core.run.opening.claim import Claim
from milepost.core.store.folder import RunFolder
from milepost.experiments.launch.generative.without_data import lacks_data
from milepost.observers.outlets.trainer import Trainer
from milepost.observers.samples import SampleQualityCallback


def final_score(trainer: Trainer, claimed: Claim, validation: Any, metric: str) -> float | None:
    """Scoring only watches, so training outlives its failure. The run then fails here, with all its steps saved."""
    scorers = {name: one for name, one in trainer.callbacks.items() if isinstance(one, SampleQualityCallback)}
    if not scorers or lacks_data(trainer.config):
        return None
    claimed.ranks.each(partial(_refuse_failure, trainer, list(scorers)))
    score: Any = trainer.callback_metrics.get(metric)
    is_due = trainer.step > 0 and trainer.config.trainer.validates_at(trainer.step)
    if is_due and not any(one.scores for one in scorers.values()):
        # This attempt had no step left, and the one before it may have failed to score.
        score = claimed.ranks.once(partial(_point_at, claimed.folder, metric, trainer.step))
        if score is None:
            score = trainer.validate(trainer.model, validation)[0].get(metric)
            claimed.ranks.each(partial(_refuse_failure, trainer, list(scorers)))
    return None if score is None else float(score)


def _refuse_failure(trainer: Trainer, scorers: list[str]) -> None:
    for name, why in trainer.callbacks.failures.items():
        if name in scorers:
            raise MilepostError(
                f"training has reached step {trainer.step}, but there is no result, because the callback {name!r} "
                f"failed: {why}. Mend that and resume the run, which then scores its last step"
            )


def _point_at(folder: RunFolder | None, metric: str, step: int) -> float | None:
    if folder is None:
        return None
    points = folder.curve(metric)
    if len(points.steps) and points.steps[-1] == step:
        return float(points.values[-1])
    return None
