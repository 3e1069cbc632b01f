"""Where the time of a step goes."""

import time
from itertools import pairwise
from typing import Any

import torch

from milepost.core.training.config import PositiveInt
from milepost.core.training.hooks.periodic import PeriodicCallback
from milepost.core.training.hooks.settings import checked

_PHASES = ("data", "forward", "backward", "optimizer", "checkpoint_stall", "other")
_MOST_MARKS = 10_000


class TrainProfilerCallback(PeriodicCallback):
    """Logs mean seconds per step: `profiler/step`, and its parts under `profiler/<phase>`. `latest` holds them too.

    The phases are data, forward, backward, optimizer, checkpoint_stall, and other for the time between steps.
    Validation is left out. On a GPU the times are the device's, of the steps that it has finished by the report.

    Args:
        every_n: Log every so many steps. The default is `trainer.logging_iter`.
    """

    _keeps_generators = True
    _clock = staticmethod(time.perf_counter)
    _seconds: dict[str, float]
    _steps: int

    @checked
    def __init__(self, every_n: PositiveInt | None = None) -> None:
        super().__init__(every_n)
        self.latest: dict[str, float] = {}
        self._restart(None)

    def on_train_begin(self, model: Any, iteration: int = 0) -> None:
        if self.trainer is None:
            self._restart(next((parameter.device for parameter in model.net.parameters()), None))
            return
        self._restart(torch.device(self.trainer.device))
        self._stall = self.trainer.checkpoint_stall

    def on_training_step_begin(self, model: Any, iteration: int = 0) -> None:
        stall = 0.0 if self.trainer is None else self.trainer.checkpoint_stall
        waited = stall - self._stall
        self._stall = stall
        self._seconds["checkpoint_stall"] += waited
        phase = "other" if self._between_steps else None
        self._mark(phase, less=waited)

    def on_training_accum_step_begin(
        self, model: Any, data_batch: Any = None, iteration: int = 0, accum_iter: int = 0
    ) -> None:
        self._mark("data")

    def on_backward_begin(
        self,
        model: Any,
        data_batch: Any = None,
        output_batch: Any = None,
        loss_dict: Any = None,
        iteration: int = 0,
        accum_iter: int = 0,
    ) -> None:
        self._mark("forward")
        self._in_backward = True

    def on_after_backward(self, model: Any, iteration: int = 0, accum_iter: int = 0) -> None:
        self._mark("backward")

    def on_optimizer_step_begin(self, model: Any, iteration: int = 0) -> None:
        if self._in_backward:
            self._mark("backward")

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        self._mark("optimizer")
        self._between_steps = True
        due = self._due(iteration)
        if due or len(self._marks) > _MOST_MARKS:
            self._add_up()
        if due and self._steps:
            means = {phase: seconds / self._steps for phase, seconds in self._seconds.items()}
            self.latest = {f"profiler/{name}": mean for name, mean in {"step": sum(means.values()), **means}.items()}
            self.log_dict(self.latest)
            self._seconds = dict.fromkeys(_PHASES, 0.0)
            self._steps = 0

    def on_validation_begin(self, model: Any, iteration: int = 0, idx: int = 0) -> None:
        # The whole gap is dropped, because other callbacks evaluate before and after our own hooks.
        self._between_steps = False

    def _restart(self, device: torch.device | None) -> None:
        self._gpu = device if device is not None and device.type == "cuda" else None
        self._marks: list[tuple[Any, str | None, float]] = []
        self._seconds = dict.fromkeys(_PHASES, 0.0)
        self._steps = 0
        self._stall = 0.0
        self._in_backward = False
        self._between_steps = False

    def _mark(self, phase: str | None, less: float = 0.0) -> None:
        """Give the time since the last mark, but for `less` seconds, to `phase`."""
        if self._in_backward:  # Without a trainer, only the next hook tells that the backward pass is over.
            phase = "backward"
            self._in_backward = False
        if self._gpu is None:
            self._marks.append((self._clock(), phase, less))
        else:
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._gpu))
            self._marks.append((event, phase, less))

    def _add_up(self) -> None:
        """Count the steps that are over, also on the GPU. It lags behind, and a step must not wait for it."""
        ends = [number for number, (_, phase, _) in enumerate(self._marks) if phase == "optimizer" and number]
        while ends and self._gpu is not None and not self._marks[ends[-1]][0].query():
            ends.pop()
        if not ends:
            return
        self._steps += len(ends)
        for (start, _, _), (end, phase, less) in pairwise(self._marks[: ends[-1] + 1]):
            if phase is None:
                continue
            if self._gpu is None:
                seconds = end - start
            else:
                seconds = start.elapsed_time(end) / 1000
            self._seconds[phase] += max(seconds - less, 0.0)
        del self._marks[: ends[-1]]
