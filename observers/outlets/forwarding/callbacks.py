"""The callbacks that send a run's points and media to W&B or TensorBoard."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from milepost.core.run.attempt_files import AttemptView
from milepost.core.training.hooks.callback import Callback
from milepost.observers.outlets.forwarding.feed import Row
from milepost.observers.outlets.forwarding.outlet import Forwarding, to_tensorboard, to_wandb
from milepost.observers.outlets.forwarding.sinks import SINKS, Sink, Source


class _Forwarding(Callback):
    """With a trainer, a process of its own forwards the branch. Called by hand, it forwards each step's losses."""

    steers = False
    _keeps_generators = True
    _first_rank_only = True

    def __init__(self, forwarding: Forwarding) -> None:
        self._forwarding = forwarding
        self._own_sink: Sink | None = None
        self._completed = False

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        attempt = self._recorded_attempt()
        if attempt is not None:
            self._forwarding.start(attempt.folder)

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        if self.trainer is None and loss_dict:
            if self._own_sink is None:
                self._own_sink = SINKS[self._forwarding.sink](Source(Path.cwd()), self._forwarding.options)
                self._own_sink.caught_up(keep_earlier=True)
            losses = {}
            for key, loss in loss_dict.items():
                losses[f"loss/{key}"] = loss.item() if hasattr(loss, "item") else loss
            self._own_sink.write(Row(iteration, iteration, time.time(), losses))
            self._own_sink.flush()

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._completed = True

    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        if self._own_sink is not None:
            self._own_sink.close(failed=False)
        attempt = self._recorded_attempt()
        if attempt is not None:
            with suppress(OSError):
                attempt.flush()
            self._forwarding.finish(completed=self._completed)
        self._own_sink = None

    def _recorded_attempt(self) -> AttemptView | None:
        """None without a trainer, in a replay, and under `-u`."""
        if self.trainer is None or self.trainer.attempt is None:
            return None
        return self.trainer.attempt.view


class WandbCallback(_Forwarding):
    """Forwards the run to one W&B run for all attempts, with the step as the axis `iteration`.

    It needs the `wandb` extra. `project`, `entity`, `group` and `mode` go to `wandb.init`, and `mode` defaults to
    `WANDB_MODE`.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
    ) -> None:
        arguments = {"project": project, "entity": entity, "group": group, "mode": mode}
        super().__init__(to_wandb(arguments, type(self).__name__))


class TensorBoardCallback(_Forwarding):
    """Forwards the run to TensorBoard. It needs the `tensorboard` extra.

    Args:
        log_dir: A folder or `s3://BUCKET/PREFIX`. Events go to `<log_dir>/<run>`, or by default to `tensorboard` in the
            run's folder.
    """

    def __init__(self, log_dir: str | Path | None = None) -> None:
        super().__init__(to_tensorboard(log_dir, type(self).__name__))
