"""The bridge between a Sacred run and a run folder, in both directions."""

import datetime
import operator
from contextlib import suppress
from typing import Any

import numpy as np
from sacred.metrics_logger import MetricsLogger, ScalarMetricLogEntry
from sacred.observers import RunObserver
from sacred.run import Run

from milepost.core.errors import UsageError, notice
from milepost.core.run.capture import clean
from milepost.core.run.run_writer import RunWriter
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal_reader import JournalFollower
from milepost.core.store.plain import MAX_DEPTH, to_plain


class SacredBridge(RunObserver):
    """`log_scalar`, `info`, artifacts and resources go into the run; its points and artifacts go to other observers."""

    def __init__(self, run: Run, writer: RunWriter) -> None:
        self._run, self._writer = run, writer
        self._others = [observer for observer in run.observers if observer is not self]
        self._follower: JournalFollower | None = None
        self._from_sacred: set[str] = set()
        self._artifacts_sent = 0
        self._refused: set[str] = set()
        if writer.folder.exists():
            run.info.update({**writer.folder.attempts()[-1].info, **run.info})
        run.observers = [self, *self._others]
        run._metrics = _Metrics(self, writer, forward=bool(self._others))
        # Sacred's own capture serves the other observers. Its default, by file descriptor, can fail a finished run.
        run.capture_mode = run.capture_mode or ("sys" if self._others else "no")
        run.captured_out_filter = run.captured_out_filter or clean

    def call(self) -> None:
        """Execute the Sacred run, and keep its result and its last `info`."""
        try:
            self._writer.result = self._storable(self._run(), "the result")
        finally:
            self._store_info()

    def started_event(self, *unused: Any, **details: Any) -> str | None:
        return None if self._others else self._writer.name  # `_run._id`, unless another observer has one to give.

    def heartbeat_event(self, info: dict[str, Any], captured_out: str, beat_time: Any, result: Any) -> None:
        self._store_info()
        if self._others and self._writer.attempt is not None:
            folder = RunFolder(self._writer.path)
            artifacts = [one for one in folder.all_artifacts() if one.attempt == self._writer.attempt.number]
            for artifact in artifacts[self._artifacts_sent :]:
                if artifact.kind == "artifact" and artifact.name not in self._from_sacred:
                    details = {"metadata": artifact.metadata, "content_type": artifact.content_type}
                    path = str(folder.inside(artifact.file))
                    for observer in self._others:
                        self._run._safe_call(observer, "artifact_event", name=artifact.name, filename=path, **details)
            self._artifacts_sent = len(artifacts)

    def artifact_event(self, name: str, filename: str, metadata: Any = None, content_type: str | None = None) -> None:
        self._from_sacred.add(name)
        self._writer.add_artifact(name, filename, metadata=metadata, content_type=content_type)

    def resource_event(self, filename: str) -> None:
        self._writer.add_artifact(filename, filename, kind="resource")

    def _store_info(self) -> None:
        with suppress(RuntimeError):  # The training thread changed it just now; the next heartbeat has it.
            kept: dict[str, Any] = {}
            for key, value in dict(self._run.info).items():
                kept.update(self._storable({key: value}, f"the run's info[{key!r}]") or {})
            if (info := self._storable(kept, "the run's info")) is not None:
                self._writer.update(info=info)

    def _storable(self, value: Any, what: str) -> Any:
        """Plain data, or None with one warning: a run does not fail over what it merely reports."""
        try:
            return to_plain(_without_tables(value, what), what)
        except UsageError as error:
            if what not in self._refused:
                self._refused.add(what)
                notice(f"warning: {error}, so it is not stored")
            return None

    def new_points(self) -> list[ScalarMetricLogEntry]:
        """What the journal has gained, apart from the points that came through `log_scalar`."""
        if not self._others or self._writer.attempt is None:
            return []
        self._writer.flush()
        if self._follower is None:
            self._follower = JournalFollower(self._writer.folder.attempt_path(self._writer.attempt.number))
        return [
            ScalarMetricLogEntry(
                name, step, datetime.datetime.fromtimestamp(time, datetime.UTC).replace(tzinfo=None), value
            )
            for batch in self._follower.poll()
            for name, points in batch.items()
            if points.at is None
            for step, value, time in zip(*(column.tolist() for column in points[:3]), strict=True)
        ]


def _without_tables(value: Any, what: str, depth: int = 0) -> Any:
    """Sacred stores pandas' tables in full. Their text, which any other object is stored as, leaves most rows out."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{what} is nested deeper than {MAX_DEPTH} levels")
    if isinstance(value, dict):
        return {key: _without_tables(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_tables(item, what, depth + 1) for item in value]
    if type(value).__module__.startswith("pandas") and type(value).__name__ in ("DataFrame", "Series"):
        return (value if value.index.is_unique else value.reset_index(drop=True)).to_dict()
    return value


class _Metrics(MetricsLogger):
    """Writes each `log_scalar` to the journal at once, where Sacred would hold it until the next heartbeat."""

    def __init__(self, bridge: SacredBridge, writer: RunWriter, *, forward: bool) -> None:
        super().__init__()
        self._bridge, self._writer, self._forward = bridge, writer, forward

    def log_scalar_metric(self, metric_name: str, value: Any, step: Any = None) -> None:
        try:
            at = (
                None
                if step is None
                else operator.index(int(step) if isinstance(step, float | np.floating) and not step % 1 else step)
            )
        except TypeError:
            raise UsageError(f"cannot log {metric_name!r} at step {step!r}, which is not a whole number") from None
        point = self._writer.log_at(metric_name, value, at)
        if self._forward:
            super().log_scalar_metric(metric_name, *point)

    def get_last_metrics(self) -> list[ScalarMetricLogEntry]:
        return [*super().get_last_metrics(), *self._bridge.new_points()]
