"""Hearing all that Lightning logs.

A logger of ours would not do. Under `logger=False` it would become `trainer.logger`, and move the checkpoints' folder;
beside others, it would miss `self.logger.log_metrics`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from milepost.adapters.attachment import Attachment
from milepost.adapters.lightning.muting import mute
from milepost.adapters.lightning.pickling import Wraps
from milepost.core.media.medium import gather_into, media_in, split_media
from milepost.core.store.orders import scratch_folder


class Curves:
    def __init__(self, trainer: Any, attachment: Attachment, wraps: Wraps) -> None:
        self._trainer = trainer
        self._attachment = attachment
        self._wraps = wraps
        self._loggers: list[Any] = []
        self._is_deaf = False
        self._scores: dict[str, Any] | None = None
        self._last_heard: tuple[Any, list[Any]] = None, []  # Metrics, and the loggers that have been given them.
        self._step_with_epoch: tuple[Any, int] | None = None  # With its attempt's loop.
        # All of `self.log` goes through this method, which returns at once if there is no logger.
        wraps.wrap(trainer._logger_connector, "log_metrics", self._hear_connector)
        self.listen_to_loggers()

    def listen_to_loggers(self) -> None:
        """The script may have set others since."""
        for logger in self._trainer.loggers:
            if not any(logger is one for one in self._loggers):
                self._loggers.append(logger)
                if scratch_folder() is not None:
                    mute(logger, self._wraps)
                self._wraps.wrap(logger, "log_metrics", partial(self._hear_logger, logger))
                # With those, TensorBoard's logger logs placeholders, such as an `hp_metric` of -1.
                self._wraps.wrap(logger, "log_hyperparams", self._pass_over)

    def listen_to_module(self, wraps: Wraps) -> None:
        """For one call of the trainer. Lightning's own `self.log` would refuse media."""

        def hand_log_to_callbacks(plain: Callable[[], None]) -> None:
            wraps.wrap(self._trainer.lightning_module, "log", self._hear_module)
            plain()

        wraps.wrap(self._trainer._callback_connector, "_attach_model_logging_functions", hand_log_to_callbacks)

    @contextmanager
    def deaf(self) -> Iterator[None]:
        was_deaf = self._is_deaf
        self._is_deaf = True
        try:
            yield
        finally:
            self._is_deaf = was_deaf

    @contextmanager
    def as_scores(self) -> Iterator[None]:
        """Outside training there are no steps, so each name gets one point: its last value in this block."""
        scores = self._scores = {}
        try:
            yield
        finally:
            self._scores = None
        if scores:
            self._attachment.log_numbers(scores)

    @torch._disable_dynamo
    def _hear_module(self, plain: Callable[..., None], name: str, value: Any, *arguments: Any, **options: Any) -> None:
        if not media_in(value):
            plain(name, value, *arguments, **options)
            is_guarded = self._attachment.guarded in (name, f"{name}_step") and self._is_training_batch
            if is_guarded and isinstance(value, torch.Tensor | float):
                self._attachment.watch(value)
        elif not self._is_deaf and not self._trainer.sanity_checking:
            self._record({name: value})

    def _hear_connector(self, plain: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None) -> None:
        if metrics and not self._is_deaf:
            self._record(self._with_epoch(metrics))
            if self._scores is None and not self._is_training_batch:
                self._attachment.save_if_best(metrics)
        self._pass_over(plain, metrics, step)  # It hands them on to the loggers.

    def _hear_logger(self, logger: Any, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        metrics = arguments[0] if arguments else options.get("metrics", {})
        numbers, media = split_media(metrics)
        if media and arguments:  # No logger knows them.
            arguments = numbers, *arguments[1:]
        elif media:
            options["metrics"] = numbers
        if self._is_deaf:
            return plain(*arguments, **options)
        last, served = self._last_heard
        # A callback gives the same metrics to each logger in turn.
        if last is not None and last == metrics.keys() and not any(logger is one for one in served):
            served.append(logger)
        else:
            self._last_heard = set(metrics), [logger]
            self._record(metrics)
        return self._pass_over(plain, *arguments, **options)  # One logger may hand on to another.

    def _pass_over(self, plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self.deaf():
            return plain(*arguments, **options)

    @property
    def _is_training_batch(self) -> bool:
        attempt = self._attachment.attempt
        return attempt is not None and attempt.loop.in_step and self._trainer.training

    def _with_epoch(self, metrics: Mapping[str, Any]) -> Mapping[str, Any]:
        """Lightning adds it to every row. A step needs it once."""
        attempt = self._attachment.attempt
        if attempt is None or not attempt.loop.in_step or (attempt.loop, attempt.loop.step) == self._step_with_epoch:
            return metrics
        self._step_with_epoch = attempt.loop, attempt.loop.step
        return {"epoch": float(self._trainer.current_epoch), **metrics}

    def _record(self, metrics: Mapping[str, Any]) -> None:
        if self._scores is None:
            self._attachment.log_numbers(metrics)
        else:
            gather_into(self._scores, metrics)
