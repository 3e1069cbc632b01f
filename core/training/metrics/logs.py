"""`self.log`, as methods and callbacks see it."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from milepost.core.run.recording.values import uncompiled
from milepost.core.training.metrics.metric_log import MetricLog
from milepost.core.training.metrics.metric_objects import named_values


class Logs:
    """Gives a class `log` and `log_dict`. Without a trainer they do nothing, so the class also works alone."""

    _metric_log: MetricLog | None = None

    def log(
        self,
        name: str,
        value: Any,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        prog_bar: bool = False,
        reduce_fx: Any = "mean",
        batch_size: int | Tensor | None = None,
    ) -> None:
        """Record a value.

        Args:
            name: The curve. With both `on_step` and `on_epoch` there are two, `<name>_step` and `<name>_epoch`.
            value: A number, a one-element tensor on any device, or a torchmetrics object. An `Image`, a `Histogram` or
                a `Text` is stored at each call, and the other arguments do not apply to it.
            on_step: Record one point per step, reduced over its micro-batches and splits. The default in training.
            on_epoch: Record one point at the step that ends the epoch, or at the step of the validation. The default in
                validation and test.
            prog_bar: Also show the value on the progress bar.
            reduce_fx: "mean", "sum", "min", "max" or "last". `torch.max` and the like also work.
            batch_size: The value's weight in a mean. In evaluation the default is the length of the batch's first
                tensor, or 1 if it has none.
        """
        if is_dynamo_compiling():
            return uncompiled(self.log, name, value, on_step, on_epoch, prog_bar, reduce_fx, batch_size)
        log = self._metric_log
        if log is None:
            return
        if type(value) is not float and not isinstance(value, Tensor) and isinstance(value, Mapping):
            return self.log_dict({name: value}, on_step, on_epoch, prog_bar, reduce_fx, batch_size)
        if name == "loss/total_loss" and not on_epoch:
            warnings.warn(
                f"the trainer logs {name!r} and shows it on the progress bar itself, so this value is mixed with "
                "its own. Log it under another name.",
                stacklevel=2,
            )
        if on_step is None and on_epoch is None and batch_size is None and reduce_fx == "mean":
            log.log_plain(name, value, prog_bar)
        else:
            log.log(name, value, on_step, on_epoch, prog_bar, reduce_fx, batch_size)

    def log_dict(
        self,
        values: Any,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        prog_bar: bool = False,
        reduce_fx: Any = "mean",
        batch_size: int | Tensor | None = None,
    ) -> None:
        """Call `log` for each entry of `values`, a mapping or a `MetricCollection`.

        `on_step`, `on_epoch`, `prog_bar`, `reduce_fx` and `batch_size` apply to every entry.
        """
        if is_dynamo_compiling():
            return uncompiled(self.log_dict, values, on_step, on_epoch, prog_bar, reduce_fx, batch_size)
        for name, value in named_values(values):
            self.log(name, value, on_step, on_epoch, prog_bar, reduce_fx, batch_size)
