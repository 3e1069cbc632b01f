"""W&B and TensorBoard behind one small interface. Each library is imported on use."""

import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from PIL import Image


class Source(NamedTuple):
    """The run that is forwarded, and the step that its attempt continues from."""

    path: Path
    uid: str | None
    config: dict[str, Any]
    resumed_at: int | None


class Sink(Protocol):
    def scalars(self, step: int, time: float, values: Mapping[str, float]) -> None: ...
    def image(self, step: int, time: float, name: str, content: bytes) -> None: ...
    def flush(self) -> None: ...
    def close(self, *, failed: bool) -> None: ...


class WandbSink:
    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._image = wandb.Image
        own = {"name": source.path.name, "id": source.uid, "dir": str(source.path), "config": source.config}
        given = {key: value for key, value in options.items() if value is not None}
        settings = wandb.Settings(console="off", quiet=True)
        self._run = wandb.init(**{**own, "resume": "allow" if source.uid else None, "settings": settings, **given})
        # W&B drops points whose own step goes back, as ours does after a kill, so ours is an axis of its own.
        self._run.define_metric("*", step_metric="iteration")

    def scalars(self, step: int, time: float, values: Mapping[str, float]) -> None:
        self._run.log({**values, "iteration": step})

    def image(self, step: int, time: float, name: str, content: bytes) -> None:
        self._run.log({name: self._image(Image.open(io.BytesIO(content))), "iteration": step})

    def flush(self) -> None:
        """W&B's own process sends all the time."""

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class TensorBoardSink:
    """Writes events directly, since torch's `SummaryWriter` would bring torch into the forwarding process."""

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto import event_pb2, summary_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._summary = event_pb2.Event, summary_pb2.Summary
        log_dir = options.get("log_dir")
        folder = Path(log_dir).expanduser() / source.path.name if log_dir else source.path / "tensorboard"
        self._file = EventFileWriter(str(folder), max_queue_size=1000)
        if source.resumed_at is not None:  # This makes TensorBoard forget the abandoned tail.
            restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._file.add_event(self._event(step=source.resumed_at + 1, session_log=restart))

    def scalars(self, step: int, time: float, values: Mapping[str, float]) -> None:
        self._add(step, time, [{"tag": name, "simple_value": value} for name, value in values.items()])

    def image(self, step: int, time: float, name: str, content: bytes) -> None:
        width, height = Image.open(io.BytesIO(content)).size
        self._add(
            step, time, [{"tag": name, "image": {"width": width, "height": height, "encoded_image_string": content}}]
        )

    def flush(self) -> None:
        self._file.flush()

    def close(self, *, failed: bool) -> None:
        self._file.close()

    def _add(self, step: int, time: float, values: list[dict[str, Any]]) -> None:
        self._file.add_event(self._event(step=step, wall_time=time, summary=self._summary(value=values)))


SINKS: dict[str, Callable[[Source, Mapping[str, Any]], Sink]] = {"wandb": WandbSink, "tensorboard": TensorBoardSink}
