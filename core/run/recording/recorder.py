"""What every recorder does, and the one that discards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from milepost.core.media.media_writer import Logged
from milepost.core.run.recording.values import Scalar


class Recorder(Protocol):
    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        """Store one row. Unless it is `on_host`, some values are tensors on a GPU. `when` is now by default."""

    def record_drawn(
        self, step: int, at: int, names: Sequence[str], values: Sequence[Scalar], when: float | None = None
    ) -> None:
        """Store a row that belongs to `step`, and is drawn at `at`."""

    def record_at(self, step: int, name: str, value: float, at: int | None) -> int | None:
        """Store a point that is drawn at `at`, by default one past the metric's last. Returns where, if known."""

    def add_artifact(self, step: int, name: str, content: bytes | Path, **details: Any) -> None:
        """Store bytes, or a copy of a file."""

    def add_medium(self, logged: Logged) -> None:
        """Store an image, a histogram or a text, beside any others of its name and step."""


class DiscardingRecorder:
    """For a launch that records nothing, and for every rank but the first."""

    def record(
        self, step: int, names: Sequence[str], values: Sequence[Scalar], on_host: bool, when: float | None = None
    ) -> None:
        return None

    def record_drawn(
        self, step: int, at: int, names: Sequence[str], values: Sequence[Scalar], when: float | None = None
    ) -> None:
        return None

    def record_at(self, step: int, name: str, value: float, at: int | None) -> int | None:
        return at

    def add_artifact(self, step: int, name: str, content: bytes | Path, **details: Any) -> None:
        return None

    def add_medium(self, logged: Logged) -> None:
        return None
