"""The callbacks that send a run's points and sample images to W&B or TensorBoard."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from milepost.core.errors import notice, require_extra
from milepost.core.run.run_writer import RunWriter
from milepost.core.training.callback import Callback
from milepost.observers.forwarding import process
from milepost.observers.forwarding.sinks import SINKS, Sink, Source

EXIT_SECONDS = 30


class _Forwarding(Callback):
    """With a trainer, a process of its own forwards every point. Called by hand, it forwards each step's losses."""

    steers = False
    _first_rank_only = True

    def __init__(self, sink: str, options: dict[str, Any]) -> None:
        require_extra(sink, extra=sink, purpose=type(self).__name__)
        self._sink_name, self._options = sink, options
        self._process: subprocess.Popen[bytes] | None = None
        self._own_sink: Sink | None = None
        self._completed = False

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        writer = self.trainer and self.trainer._writer
        if isinstance(writer, RunWriter) and writer.attempt is not None:  # Not a replay, and not `-u`.
            order = {"sink": self._sink_name, "folder": str(writer.path), "attempt": writer.attempt.number}
            # In a session of its own, a Ctrl-C does not keep it from sending the last points.
            command = [sys.executable, "-P", "-m", process.__name__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
            self._tell(json.dumps({**order, "options": self._options}))

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        if self.trainer is None and loss_dict:
            if self._own_sink is None:
                self._own_sink = SINKS[self._sink_name](Source(Path.cwd(), None, {}, None), self._options)
            losses = {f"loss/{key}": loss.item() if hasattr(loss, "item") else loss for key, loss in loss_dict.items()}
            self._own_sink.scalars(iteration, time.time(), losses)

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._completed = True

    def on_app_end(self, model: Any, iteration: int = 0) -> None:
        if self._own_sink is not None:
            self._own_sink.close(failed=False)
        if self._process is not None and self.trainer is not None:
            with suppress(OSError):
                self.trainer._writer.flush()
            self._tell(process.DONE if self._completed else "stopped")
            try:
                self._process.communicate(timeout=EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                notice(f"{self._sink_name} is still being sent points, by process {self._process.pid}")
            if self._process.returncode:
                notice(f"warning: forwarding to {self._sink_name} failed. The run folder has every point.")
        self._process = self._own_sink = None

    def _tell(self, line: str) -> None:
        if self._process is not None and self._process.stdin is not None:
            with suppress(BrokenPipeError):
                self._process.stdin.write(f"{line}\n".encode())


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
    """Writes events to `<log_dir>/<run>`, or by default to `tensorboard` in the run folder."""

    def __init__(self, log_dir: str | None = None) -> None:
        super().__init__("tensorboard", {"log_dir": log_dir})
