"""W&B and TensorBoard behind one small interface. Each library is imported on use."""

import io
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from PIL import Image

from milepost.core.store.records import AttemptRecord, Position
from milepost.observers.outlets.forwarding.event_files import event_files
from milepost.observers.outlets.forwarding.feed import Row
from milepost.observers.outlets.forwarding.wandb_log import last_row

_ATTEMPT_KEY = "milepost/attempt"
_STEP_KEY = "milepost/step"


class Source(NamedTuple):
    """The attempt that is forwarded. A callback that is called by hand has only a folder."""

    path: Path
    uid: str | None = None
    attempt: AttemptRecord | None = None


class Sink(Protocol):
    @property
    def holds(self) -> Position | None:
        """How far the outlet has an attempt's branch. None asks for all of it."""

    def write(self, row: Row) -> None:
        """Rows come in the order of their steps. A step may come in several."""

    def caught_up(self, *, keep_earlier: bool) -> None:
        """The past has been written, and may take the place of what earlier attempts wrote."""

    def flush(self) -> None: ...
    def close(self, *, failed: bool) -> None: ...


class WandbSink:
    """Only appends: `resume_from`, which cuts a history short, is a preview that an account may not have.

    Each row says which attempt sent it and at which step, so the last one tells the next attempt what is missing.
    """

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._image = wandb.Image
        self._attempt = source.attempt
        self._pending: dict[int, list[Row]] = defaultdict(list)  # One step's, by where they are drawn.
        self._pending_step: int | None = None
        own: dict[str, Any] = {"name": source.path.name, "dir": str(source.path)}
        if source.attempt is not None:
            own.update(id=source.uid, resume="allow", config=source.attempt.config)
        given = {key: value for key, value in options.items() if value is not None}
        self._run = wandb.init(**own, **given, settings=wandb.Settings(console="off", quiet=True))
        # W&B drops points whose own step goes back, as ours does after a kill, so ours is an axis of its own.
        self._run.define_metric("*", step_metric="iteration")
        self._run.define_metric("milepost/*", hidden=True)

        if self._run.offline:
            last_rows = [last_row(path) for path in source.path.glob(f"wandb/*run-*/run-{source.uid}.wandb")]
            # Each offline folder would number its rows from 0, and synced together they would collide.
            following = 1 + max((row.get("_step", -1) for row in last_rows), default=-1)
            self._run.log({}, step=following, commit=False)
        else:
            summary = self._run.summary  # A resumed run gets it from the server.
            last_rows = [{key: summary.get(key) for key in (_ATTEMPT_KEY, _STEP_KEY, "iteration")}]
        self.holds = max((_position_of(row) for row in last_rows if row.get("iteration") is not None), default=None)

    def write(self, row: Row) -> None:
        # A step is sent once it is whole, so that W&B has all or nothing of the step that `holds` names.
        if row.step != self._pending_step:
            self._send_pending()
            self._pending_step = row.step
        self._pending[row.at].append(row)

    def caught_up(self, *, keep_earlier: bool) -> None:
        self._send_pending()

    def flush(self) -> None:
        """W&B's own process sends all the time."""

    def close(self, *, failed: bool) -> None:
        self._send_pending()
        self._run.finish(exit_code=int(failed))

    def _send_pending(self) -> None:
        for rows in self._pending.values():
            self._run.log(self._merged(rows))
        self._pending.clear()

    def _merged(self, rows: list[Row]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        images = defaultdict(list)
        for row in rows:
            values.update(row.scalars)
            for picture in row.pictures:
                images[picture.series].append(self._image(Image.open(io.BytesIO(picture.content))))
        for series, found in images.items():
            values[series] = found if len(found) > 1 else found[0]
        values["iteration"] = rows[0].at
        if self._attempt is not None:
            values[_ATTEMPT_KEY] = self._attempt.number
            values[_STEP_KEY] = rows[0].step
        return values


def _position_of(row: Mapping[str, Any]) -> Position:
    if row.get(_ATTEMPT_KEY) is None:  # Milepost 0.1 sent it.
        return Position(0, int(row["iteration"]))
    return Position(int(row[_ATTEMPT_KEY]), int(row[_STEP_KEY]))


class TensorBoardSink:
    """Each attempt writes the whole branch into a file of its own, and then empties those of the other attempts.

    Markers alone cannot drop a tail: TensorBoard's default loader ignores them, and drops a metric's later points
    only when it reads an earlier one. torch's `SummaryWriter` would bring torch into the forwarding process.
    """

    holds = None

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = event_pb2.Event
        started = time.time()
        self._files = event_files(options.get("log_dir"), source.path, source.uid or uuid.uuid4().hex, started)
        self._records = RecordWriter(self._files)
        self._add(self._event(wall_time=started, file_version="brain.Event:2"))
        if source.attempt is not None:
            # This makes the Python loader forget all that it has read. It takes the first of them for no restart.
            restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            for _ in range(2):
                self._add(self._event(wall_time=started, step=0, session_log=restart))

    def write(self, row: Row) -> None:
        event = self._event(step=row.at, wall_time=row.time)
        add = event.summary.value.add
        for name, value in row.scalars.items():
            add(tag=name, simple_value=value)
        for series, content, width, height in row.pictures:
            add(tag=series, image={"width": width, "height": height, "encoded_image_string": content})
        self._add(event)

    def caught_up(self, *, keep_earlier: bool) -> None:
        self._files.publish()
        if not keep_earlier:
            # Not removed: a Python loader that is reading one would never move on, and a bucket would bring it back.
            self._files.empty_earlier()

    def flush(self) -> None:
        self._files.flush()

    def close(self, *, failed: bool) -> None:
        self._files.close()

    def _add(self, event: Any) -> None:
        self._records.write(event.SerializeToString())


SINKS: dict[str, Callable[[Source, Mapping[str, Any]], Sink]] = {"wandb": WandbSink, "tensorboard": TensorBoardSink}
