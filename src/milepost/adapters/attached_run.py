"""What `milepost.attach` returns."""

from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from milepost.adapters.attachment import Attachment
from milepost.core.errors import UsageError
from milepost.core.run.attempt import Attempt
from milepost.core.run.signals import is_calling_handlers
from milepost.core.store.files import StrPath
from milepost.core.store.orders import scratch_folder


class AttachedRun:
    """The run of a framework's trainer. It opens when training begins, and closes when that call returns.

    In a `with` block it stays open to the block's end, for a result or artifacts that come after training.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def __enter__(self) -> Self:
        self._attachment.is_held = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._attachment.is_held = False
        self._attachment.close(error)

    def close(self) -> None:
        """End the run before its `with` block does. Later calls do nothing."""
        self.__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"AttachedRun({self._attachment.launch.name!r})"

    @property
    def name(self) -> str:
        """The run's name. If you gave none, it is known once training has begun."""
        return self._attachment.launch.name or self._begun("name").name

    @property
    def path(self) -> Path:
        """The run's folder."""
        claimed = self._attachment.claimed
        if claimed is None or claimed.folder is None:
            return self._attachment.launch.root / self.name
        return claimed.folder.path

    @property
    def step(self) -> int:
        """The update in progress, or else the last one done."""
        return self._begun("step").loop.step

    @property
    def resumed(self) -> bool:
        """Whether the state was restored from a checkpoint."""
        return self._begun("resumed").resumed

    @property
    def replaying(self) -> bool:
        """Whether this step is only for comparing: under `check` or `replay`, or after a stop signal's save."""
        attempt = self._attachment.attempt
        is_past_stop = attempt is not None and attempt.loop.stopped_at is not None
        return is_past_stop or scratch_folder() is not None

    @property
    def result(self) -> Any:
        """Plain data to set, which is stored when the run completes."""
        return self._begun("result").result

    @result.setter
    def result(self, value: Any) -> None:
        self._open("result").result = value

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Record a dict of `values` at the current step, beside the framework's. With `step` they are drawn there."""
        self._attachment.log(values, step)

    def save(self) -> None:
        """Have the current step saved as it ends."""
        self._open("save()").loop.save_soon()

    def wait(self) -> None:
        """Return once every save so far, and every point logged, is durable."""
        attempt = self._attachment.attempt
        if attempt is not None and attempt.is_open:
            attempt.wait()

    def add_artifact(self, name: str, content: bytes | StrPath) -> None:
        """Store `content`, which is bytes or the path of a file to copy, under `name` with the current step."""
        self._open("add_artifact()").add_artifact(name, content)

    def alert(self, text: str, title: str | None = None, level: str = "warning") -> None:
        """Raise an alert with `text`, `title` and `level`, as the run of `start` does."""
        self._attachment.when_begun(lambda attempt: attempt.alert(text, title, level))

    def _begun(self, what: str) -> Attempt:
        attempt = self._attachment.attempt
        if attempt is None:
            raise UsageError(f"the run opens when training begins, so run.{what} must wait until then")
        return attempt

    def _open(self, what: str) -> Attempt:
        attempt = self._begun(what)
        if not attempt.is_open and not is_calling_handlers():
            raise UsageError(
                f"run {attempt.name!r} has closed with its training. "
                f"To use run.{what} afterwards, write `with milepost.attach(…) as run:`"
            )
        return attempt
