"""What `milepost.start` returns."""

import atexit
import sys
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from milepost.core.errors import UsageError
from milepost.core.run.attempt import Attempt
from milepost.core.run.loop_exit import how_left
from milepost.core.run.signals import Stopped
from milepost.core.run.step_loop import StepLoop
from milepost.core.store.files import StrPath


class ActiveRun:
    """A run that this process is training. Use it in a `with` block, and `log` and `save` within `steps`.

    `log(values)` records a dict of numbers, NumPy scalars or one-element tensors at the current step.
    """

    log: Callable[[Mapping[str, Any]], None]

    def __init__(self, attempt: Attempt, path: Path) -> None:
        self._attempt = attempt
        self._path = path
        self.log = attempt.log  # Not a method of its own, whose call every step would pay for.
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        atexit.unregister(self._close_at_exit)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        atexit.unregister(self._close_at_exit)
        self._attempt.close(error)

    def _close_at_exit(self) -> None:
        """Without a `with` block, the save in flight and the last points would end with their threads."""
        is_prompt = hasattr(sys, "ps1")  # A prompt outlives its errors.
        if hasattr(sys, "last_value") and not is_prompt:
            self._attempt.close(sys.last_value)
        elif self._attempt.stop_signal is not None:
            self._attempt.close(Stopped(self._attempt.stop_signal))
        else:
            self._attempt.close(SystemExit())

    def __repr__(self) -> str:
        return f"ActiveRun({self.name!r}, step={self.step})"

    @property
    def name(self) -> str:
        return self._attempt.name

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._path

    @property
    def step(self) -> int:
        """The step in progress, or else the last one done."""
        return self._attempt.loop.step

    @property
    def resumed(self) -> bool:
        """Whether the state was restored from a checkpoint."""
        return self._attempt.resumed

    @property
    def result(self) -> Any:
        """Plain data to set, which is stored when the run completes."""
        return self._attempt.result

    @result.setter
    def result(self, value: Any) -> None:
        self._attempt.result = value

    def steps(self, last: int) -> Iterator[int]:
        """The steps that remain up to and including `last`. Saves and stop signals take effect between them."""
        if isinstance(last, bool) or not isinstance(last, Real) or last % 1 or last < 0:
            raise UsageError(f"steps() takes the number of the last step, not {last!r}")
        self._attempt.loop.require_open()
        return _RemainingSteps(self._attempt.loop, int(last))

    def save(self) -> None:
        """Copy the state for a checkpoint of this step, which is then written in the background."""
        self._attempt.loop.save()

    def wait(self) -> None:
        """Return once every save so far, and every point logged, is durable."""
        self._attempt.wait()

    def add_artifact(self, name: str, content: bytes | StrPath) -> None:
        """Store bytes, or a copy of the file at a path, with the current step."""
        self._attempt.add_artifact(name, content)


class _RemainingSteps:
    """Gives each `for` loop a generator of its own, which that loop drops as it ends.

    A single one would stay alive, and never hear of a `break`, in `bar = tqdm(run.steps(n))`.
    """

    def __init__(self, loop: StepLoop, last: int) -> None:
        self._loop = loop
        self._last = last
        self._for_next = _each_step(loop, last)

    def __iter__(self) -> Iterator[int]:
        return _each_step(self._loop, self._last)

    def __next__(self) -> int:
        return next(self._for_next)


def _each_step(loop: StepLoop, last: int) -> Iterator[int]:
    try:
        last = loop.begin_loop(last)
        while loop.step < last:
            step = loop.begin_step()
            yield step
            loop.end_step()
    except GeneratorExit:
        if loop.is_in(step):  # Otherwise a later loop has taken over, or the run is closed.
            loop.leave_step(how_left(sys._getframe().f_back))
        raise
    except BaseException:
        loop.abandon_loop()
        raise
    loop.end_loop()
