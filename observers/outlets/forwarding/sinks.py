"""W&B and TensorBoard behind one small interface. Each library is imported on use."""

import html
import io
import math
import os
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from PIL import Image

from milepost.core.store.labels import Labels
from milepost.core.store.media import Bins
from milepost.core.store.records import AttemptRecord, Position
from milepost.observers.outlets.bucket.client import BucketError
from milepost.observers.outlets.forwarding.event_files import event_files
from milepost.observers.outlets.forwarding.feed import Held, Picture, Row
from milepost.observers.outlets.forwarding.wandb_log import last_row

_ATTEMPT_KEY = "milepost/attempt"
_STEP_KEY = "milepost/step"
_DOUBTFUL_STEPS = 4  # The guard may yet abandon the newest steps, and W&B cannot forget a spike.
_Item = TypeVar("_Item")


class Source(NamedTuple):
    """The attempt that is forwarded. A callback that is called by hand has only a folder."""

    path: Path
    uid: str | None = None
    attempt: AttemptRecord | None = None
    labels: Labels = Labels()


class Sink(Protocol):
    @property
    def holds(self) -> Held | None:
        """How far the outlet has an attempt's branch. None asks for all of it."""

    def write(self, row: Row) -> None:
        """Rows come in the order of their steps. A step may come in several."""

    def caught_up(self, *, keep_earlier: bool) -> None:
        """The past has been written, and may take the place of what earlier attempts wrote."""

    def turn_to(self, source: Source) -> None:
        """The guard has gone back, and the rows that come now are those of the launch's next attempt."""

    def flush(self) -> None: ...
    def close(self, *, failed: bool) -> None: ...


class WandbSink:
    """Only appends: `resume_from`, which cuts a history short, is a preview that an account may not have.

    Each row says which attempt sent it and at which step, so the last one tells the next attempt what is missing.
    """

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self._wandb = wandb
        self._attempt = source.attempt
        self._pending: dict[int, dict[int, list[Row]]] = {}  # By their step, and by where they are drawn.
        self._reached = 0  # A medium may come after the points of later steps.
        arguments = _init_arguments(source, options)
        settings = wandb.Settings(**{"console": "off", "quiet": True, **arguments.pop("settings", {})})
        self._run = wandb.init(**arguments, settings=settings)
        # W&B drops points whose own step goes back, as ours does after a kill, so ours is an axis of its own.
        self._run.define_metric("*", step_metric="iteration")
        self._run.define_metric("milepost/*", hidden=True)

        if self._run.offline:
            logs = Path(arguments["dir"]).glob(f"wandb/*run-*/run-{self._run.id}.wandb")
            last_rows = [last_row(path) for path in logs]
            # Each offline folder would number its rows from 0, and synced together they would collide.
            following = 1 + max((row.get("_step", -1) for row in last_rows), default=-1)
            self._run.log({}, step=following, commit=False)
        else:
            summary = self._run.summary  # A resumed run gets it from the server.
            last_rows = [{key: summary.get(key) for key in (_ATTEMPT_KEY, _STEP_KEY, "iteration", "_timestamp")}]
        self.holds = max((_held_by(row) for row in last_rows if row.get("iteration") is not None), default=None)

    def write(self, row: Row) -> None:
        # A step is sent once it is whole, so that W&B has all or nothing of the step that `holds` names.
        self._send_pending(until=row.step - _DOUBTFUL_STEPS)
        self._pending.setdefault(row.step, {}).setdefault(row.at, []).append(row)

    def caught_up(self, *, keep_earlier: bool) -> None:
        self._send_pending()

    def turn_to(self, source: Source) -> None:
        """W&B's run stays open, since it would take a finish for the end of training."""
        self._attempt = source.attempt
        self._pending.clear()
        self._reached = 0

    def flush(self) -> None:
        """W&B's own process sends all the time."""

    def close(self, *, failed: bool) -> None:
        self._send_pending()
        self._run.finish(exit_code=int(failed))

    def _send_pending(self, until: float = math.inf) -> None:
        for step in sorted(step for step in self._pending if step <= until):
            for rows in self._pending.pop(step).values():
                self._run.log(self._merged(rows))

    def _merged(self, rows: list[Row]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        media: dict[str, list[Picture | Bins | str]] = defaultdict(list)
        for row in rows:
            values.update(row.scalars)
            for name, items in row.media.items():
                media[name] += items
        for name, items in media.items():
            if len(items) > 1 and all(isinstance(item, Picture) for item in items):
                values[name] = [self._converted(item) for item in items]
            else:
                values.update((tag, self._converted(item)) for tag, item in _tagged(name, items))
        values["iteration"] = rows[0].at
        if self._attempt is not None:
            self._reached = max(self._reached, rows[0].step)
            values[_ATTEMPT_KEY] = self._attempt.number
            values[_STEP_KEY] = self._reached
            self.holds = Held(Position(self._attempt.number, self._reached), time.time())
        return values

    def _converted(self, item: Picture | Bins | str) -> Any:
        if isinstance(item, Picture):
            return self._wandb.Image(Image.open(io.BytesIO(item.content)), caption=item.caption)
        if isinstance(item, Bins):
            stride = math.ceil(len(item.counts) / self._wandb.Histogram.MAX_LENGTH)
            starts = np.arange(0, len(item.counts), stride)
            joined = np.add.reduceat(item.counts, starts), np.append(item.edges[starts], item.edges[-1])
            return self._wandb.Histogram(np_histogram=joined)
        return self._wandb.Html(f"<pre>{html.escape(item)}</pre>")  # W&B has no panel for a plain text.


def _init_arguments(source: Source, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the user gave overrules what the run says. Labels are cut to what W&B takes."""
    labels = source.labels
    arguments: dict[str, Any] = {
        "name": source.path.name,
        "dir": str(source.path),
        "tags": [tag[:64] for tag in labels.tags] or None,
        "notes": labels.notes,
        "group": labels.group and labels.group[:128],
        "project": labels.project and re.sub(r"[/\\#?%:]", "-", labels.project[:128]),
    }
    if source.attempt is not None:
        arguments.update(id=source.uid, resume="allow")
    arguments.update((key, value) for key, value in options.items() if value is not None)
    if source.attempt is not None:
        arguments["config"] = {**source.attempt.config, **arguments.get("config", {})}
    return arguments


def _held_by(row: Mapping[str, Any]) -> Held:
    if row.get(_ATTEMPT_KEY) is None:  # Milepost 0.1 sent it.
        return Held(Position(0, int(row["iteration"])))
    return Held(Position(int(row[_ATTEMPT_KEY]), int(row[_STEP_KEY])), row.get("_timestamp") or math.inf)


def _tagged(name: str, items: Sequence[_Item]) -> Iterator[tuple[str, _Item]]:
    """An outlet shows one item for a name and a step, so the others get `name/1`, `name/2` and so on."""
    for number, item in enumerate(items):
        tag = f"{name}/{number}" if number else name
        yield tag, item


class TensorBoardSink:
    """Each attempt writes the whole branch into a file of its own, and then empties those of the other attempts.

    Markers alone cannot drop a tail: TensorBoard's default loader ignores them, and drops a metric's later points
    only when it reads an earlier one. torch's `SummaryWriter` would bring torch into the forwarding process.
    """

    holds = None

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        self._log_dir = options.get("log_dir")
        self._begin_file(source)

    def _begin_file(self, source: Source) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event = event_pb2.Event
        started = time.time()
        self._files = event_files(self._log_dir, source.path, source.uid or uuid.uuid4().hex, started)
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
        for name, items in row.media.items():
            for tag, item in _tagged(name, items):
                add(tag=tag, **_summary_fields(item))
        self._add(event)

    def caught_up(self, *, keep_earlier: bool) -> None:
        self._files.publish()
        if not keep_earlier:
            # Not removed: a Python loader that is reading one would never move on, and a bucket would bring it back.
            self._files.empty_earlier()

    def turn_to(self, source: Source) -> None:
        with suppress(BucketError):  # What has not arrived is about to be replaced.
            self._files.close()
        self._begin_file(source)

    def flush(self) -> None:
        self._files.flush()

    def close(self, *, failed: bool) -> None:
        self._files.close()

    def _add(self, event: Any) -> None:
        self._records.write(event.SerializeToString())


def _summary_fields(item: Picture | Bins | str) -> dict[str, Any]:
    if isinstance(item, Picture):
        return {"image": {"width": item.width, "height": item.height, "encoded_image_string": item.content}}
    if isinstance(item, str):
        tensor = {"dtype": "DT_STRING", "string_val": [item.encode()]}
        return {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
    # TensorBoard drops the empty bins at both ends, and takes the outer edges of the rest from `min` and `max`.
    filled = np.flatnonzero(item.counts)
    if not len(filled):
        filled = np.arange(len(item.counts))
    histogram = {
        "min": float(item.edges[filled[0]]),
        "max": float(item.edges[filled[-1] + 1]),
        "num": float(item.counts.sum()),
        "bucket_limit": item.edges[1:].tolist(),
        "bucket": item.counts.tolist(),
    }
    return {"histo": histogram}


SINKS: dict[str, Callable[[Source, Mapping[str, Any]], Sink]] = {"wandb": WandbSink, "tensorboard": TensorBoardSink}
