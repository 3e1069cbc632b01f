"""What `milepost.start` returns."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from milepost.core.run.saving_writer import SavingWriter


class ActiveRun:
    """A run that this process is training. Use it in a `with` block, and `log` and `save` within `steps`.

    `log(values)` records a dict of numbers, NumPy scalars or one-element tensors at the current step.
    """

    log: Callable[[Mapping[str, Any]], None]

    def __init__(self, writer: SavingWriter) -> None:
        self._writer = writer
        self.log = writer.log  # Not a method of its own, whose call every step would pay for.
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        atexit.unregister(self._close_at_exit)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        atexit.unregister(self._close_at_exit)
        self._writer.__exit__(kind, error, trace)

    def _close_at_exit(self) -> None:
        """Without a `with` block, the save in flight and the last points would end with their threads."""
        if os.getpid() == self._pid:
            uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)  # A prompt outlives errors.
            error = uncaught or self._writer.stopped or SystemExit()
            self._writer.__exit__(type(error), error, error.__traceback__)

    def __repr__(self) -> str:
        return f"ActiveRun({self.name!r}, step={self.step})"

    @property
    def name(self) -> str:
        return self._writer.name

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._writer.path

    @property
    def step(self) -> int:
        """The step in progress, or else the last one done."""
        return self._writer.step

    @property
    def resumed(self) -> bool:
        """Whether the state was restored from a checkpoint."""
        return self._writer.resumed

    @property
    def result(self) -> Any:
        """Plain data to set, which is stored when the run completes."""
        return self._writer.result

    @result.setter
    def result(self, value: Any) -> None:
        self._writer.result = value

    def steps(self, last: int) -> Iterator[int]:
        """The steps that remain up to and including `last`. Saves and stop signals take effect between them."""
        return self._writer.steps(last)

    def save(self) -> None:
        """Copy the state for a checkpoint of this step, which is then written in the background."""
        self._writer.save()

    def wait(self) -> None:
        """Return once every save so far, and every point logged, is durable."""
        self._writer.wait()

    def add_artifact(self, name: str, content: bytes | str | os.PathLike[str]) -> None:
        """Store bytes, or a copy of the file at a path, with the current step."""
        self._writer.add_artifact(name, content)
