"""The callbacks that send a run's points and sample images to W&B or TensorBoard."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Literal

from milepost.core.errors import require_extra
from milepost.core.notices import logger
from milepost.core.run.attempt_files import AttemptView
from milepost.core.training.hooks.callback import Callback
from milepost.observers.outlets.forwarding import process
from milepost.observers.outlets.forwarding.event_files import place_of
from milepost.observers.outlets.forwarding.feed import Row
from milepost.observers.outlets.forwarding.sinks import SINKS, Sink, Source

EXIT_SECONDS = 30


class _Forwarding(Callback):
    """With a trainer, a process of its own forwards the branch. Called by hand, it forwards each step's losses."""

    steers = False
    _keeps_generators = True
    _first_rank_only = True

    def __init__(self, sink: str, options: dict[str, Any]) -> None:
        require_extra(sink, extra=sink, purpose=type(self).__name__)
        self._sink_name = sink
        self._options = options
        self._process: subprocess.Popen[bytes] | None = None
        self._own_sink: Sink | None = None
        self._completed = False

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        attempt = self._recorded_attempt()
        if attempt is not None:
            order = {
                "sink": self._sink_name,
                "options": self._options,
                "folder": str(attempt.folder.path),
                "attempt": attempt.number,
            }
            self._process = _start([sys.executable, "-P", "-m", process.__name__, json.dumps(order)])

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        if self.trainer is None and loss_dict:
            if self._own_sink is None:
                self._own_sink = SINKS[self._sink_name](Source(Path.cwd()), self._options)
                self._own_sink.caught_up(keep_earlier=True)
            losses = {f"loss/{key}": loss.item() if hasattr(loss, "item") else loss for key, loss in loss_dict.items()}
            self._own_sink.write(Row(iteration, iteration, time.time(), losses))
            self._own_sink.flush()

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._completed = True

    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        if self._own_sink is not None:
            self._own_sink.close(failed=False)
        attempt = self._recorded_attempt()
        if self._process is not None and attempt is not None:
            with suppress(OSError):
                attempt.flush()
            self._finish(self._process)
        self._process = None
        self._own_sink = None

    def _recorded_attempt(self) -> AttemptView | None:
        """None without a trainer, in a replay, and under `-u`."""
        if self.trainer is None or self.trainer.attempt is None:
            return None
        return self.trainer.attempt.view

    def _finish(self, forwarder: "subprocess.Popen[bytes]") -> None:
        outcome = f"{process.DONE if self._completed else 'stopped'}\n".encode()
        deadline = time.monotonic() + EXIT_SECONDS
        try:
            forwarder.communicate(outcome, timeout=EXIT_SECONDS)
            if forwarder.returncode:
                # W&B's own process dies of SIGTERM, whatever it inherits. A second forwarder sends what is missing.
                forwarder = _start(forwarder.args)
                forwarder.communicate(outcome, timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            logger.info(f"{self._sink_name} is still being sent points, by process {forwarder.pid}")
        if forwarder.returncode:
            logger.warning(f"forwarding to {self._sink_name} failed. The run folder has every point.")


def _start(command: Any) -> "subprocess.Popen[bytes]":
    with ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            # The process inherits the mask, which protects it until it has got far enough to ignore them.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, process.JOB_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        # In a session of its own, it also outlives a SIGKILL of the trainer's process group.
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


class WandbCallback(_Forwarding):
    """One W&B run for all attempts, with the step as the axis `iteration`. `mode` defaults to `WANDB_MODE`."""

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
    ) -> None:
        super().__init__("wandb", {"project": project, "entity": entity, "group": group, "mode": mode})


class TensorBoardCallback(_Forwarding):
    """Writes events to `<log_dir>/<run>`, or by default to `tensorboard` in the run folder.

    `log_dir` is a folder, or s3://BUCKET/PREFIX.
    """

    def __init__(self, log_dir: str | Path | None = None) -> None:
        if log_dir:
            log_dir = str(place_of(log_dir))  # A bad one is refused now, and no key reaches the process's arguments.
        super().__init__("tensorboard", {"log_dir": log_dir})
