"""What `milepost.start` returns."""

import os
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

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._writer.__exit__(kind, error, trace)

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
