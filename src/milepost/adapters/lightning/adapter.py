"""Wraps a trainer's `fit`, `validate` and `test` on the instance, since no hook comes before or after all of one."""

from collections.abc import Callable
from typing import Any

from milepost.adapters.attachment import Attachment
from milepost.adapters.lightning.curves import Curves
from milepost.adapters.lightning.fitting import Fitting
from milepost.adapters.lightning.packages import callbacks_of_kind
from milepost.adapters.lightning.pickling import Wraps
from milepost.adapters.lightning.settings import is_rehearsal, refuse_inexact
from milepost.core.errors import UsageError
from milepost.core.notices import logger

_WRAPS = "_milepost"


def attach_to(trainer: Any, attachment: Attachment) -> None:
    refuse_inexact(trainer)
    guard = attachment.launch.guard
    if guard is not None and "other_data" in (guard.on_nan, guard.on_spike):
        raise UsageError(
            "Lightning ties validation and schedulers to the count of batches, so the guard cannot give a step "
            '"other_data". Choose "skip", which leaves the batch without effect too'
        )
    if _WRAPS in vars(trainer):
        vars(trainer)[_WRAPS].close()
    wraps = vars(trainer)[_WRAPS] = Wraps()
    Adapter(trainer, attachment, wraps)


class Adapter:
    """Its wrappers stay on until `wraps` is closed."""

    def __init__(self, trainer: Any, attachment: Attachment, wraps: Wraps) -> None:
        self._trainer = trainer
        self._attachment = attachment
        self._curves = Curves(trainer, attachment, wraps)
        wraps.wrap(trainer, "fit", self._fit)
        wraps.wrap(trainer, "validate", self._evaluate)
        wraps.wrap(trainer, "test", self._evaluate)

    def _fit(self, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if is_rehearsal(self._trainer):
            logger.info("this fit() is only a trial, by fast_dev_run or a Tuner, and is no part of the run")
            with Wraps() as wraps, self._curves.deaf():
                self._curves.listen_to_module(wraps)
                return plain(*arguments, **options)
        refuse_inexact(self._trainer)
        self._curves.listen_to_loggers()
        with Wraps() as wraps:
            self._curves.listen_to_module(wraps)
            fitting = Fitting(self._trainer, self._attachment, wraps)
            try:
                output = plain(*arguments, **options)
            except BaseException as error:
                if isinstance(fitting.failure, KeyboardInterrupt):
                    self._attachment.end(fitting.failure)
                else:
                    self._attachment.end(error)
                raise
            self._attachment.end(None)
        return output

    def _evaluate(self, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._curves.listen_to_loggers()
        with Wraps() as wraps, self._curves.as_scores():
            self._curves.listen_to_module(wraps)
            wraps.wrap(self._trainer.strategy, "load_checkpoint", self._note_weights)
            return plain(*arguments, **options)

    def _note_weights(self, plain: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> Any:
        """The scores of `ckpt_path="best"` belong to the step that saved it."""
        checkpoint = plain(path, *arguments, **options)
        trainer = self._trainer
        attempt = self._attachment.attempt
        is_best = any(path == one.best_model_path for one in callbacks_of_kind(trainer, "ModelCheckpoint"))
        self._attachment.scored_step = None
        if attempt is not None and is_best and trainer.lightning_module.automatic_optimization:
            self._attachment.scored_step = max(attempt.loop.step - trainer.global_step + checkpoint["global_step"], 0)
        return checkpoint
