"""The bridge between a Sacred run and a run folder, in both directions."""

import operator
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from sacred.metrics_logger import MetricsLogger, ScalarMetricLogEntry
from sacred.observers import RunObserver
from sacred.run import Run

from milepost.core.errors import UsageError
from milepost.core.run.attempt_files import AttemptView
from milepost.core.run.capture import clean
from milepost.core.run.opening.claim import Claim
from milepost.core.run.recording.values import scalar
from milepost.core.store.artifacts import newest_versions
from milepost.core.store.media import newest_as_files
from milepost.core.store.names import artifact_file_name, check_metric_name
from milepost.observers.outlets.sacred.news import News
from milepost.observers.outlets.sacred.omissions import Omissions, has_device_tensor

# Stores a metric's value at a step, and returns the value and the step that other observers get.
_Log = Callable[[Any, Any, Any], tuple[Any, Any]]


class SacredBridge(RunObserver):
    """`log_scalar`, `info`, artifacts and resources go into the run; its points and artifacts go to other observers.

    The main function may call any of these before it has begun the attempt.
    """

    def __init__(self, run: Run, claimed: Claim, log: _Log | None = None) -> None:
        self._run = run
        self._claim = claimed
        self._others = [observer for observer in run.observers if observer is not self]
        self._from_sacred: set[str] = set()
        self._omissions = Omissions()
        self._stored_info: dict[str, Any] = {}
        self._is_info_behind = False  # Whether a heartbeat has left entries to the script's own thread.
        before = 0
        if claimed.folder is not None and claimed.folder.exists():
            newest = claimed.folder.attempts()[-1]
            before = newest.number
            self._stored_info = newest.info
            run.info.update({**self._stored_info, **run.info})
        self._news = News(first=before + (claimed.attempt is None))
        run.observers = [*self._others, self]  # Scripts reach for their own as `_run.observers[0]`.
        run._metrics = _Metrics(self, log or self._log_whole_step, forward=bool(self._others))
        # Sacred's own capture serves the other observers. Its default, by file descriptor, can fail a finished run.
        if not run.capture_mode:
            run.capture_mode = "sys" if self._others else "no"
        run.captured_out_filter = run.captured_out_filter or clean

    def call(self) -> None:
        """Execute the Sacred run, and keep its result and its last `info`."""
        try:
            result = self._run()
            if self._claim.attempt is not None:
                self._claim.attempt.result = self._omissions.plain(result, "the result")
        finally:
            self._store_info()

    def started_event(self, *unused: Any, **details: Any) -> str | None:
        return None if self._others else self._claim.name  # `_run._id`, unless another observer has one to give.

    def heartbeat_event(self, info: dict[str, Any], captured_out: str, beat_time: Any, result: Any) -> None:
        self._store_info(may_read_devices=False)
        view = self._view_for_others()
        if view is None:
            return
        with suppress(OSError):  # The training thread learns of it by itself.
            view.sync()
        new = newest_versions(self._news.artifacts(view))
        files = [one for one in new if one.kind == "artifact" and one.name not in self._from_sacred]
        # Not all media: Sacred's observers write their whole record again for each file.
        files += newest_as_files(one for one in new if one.is_medium)
        for artifact in files:
            name = artifact.name
            if artifact.is_medium:  # FileStorageObserver takes the name for a path.
                name = artifact_file_name(name.replace("/", "_"))
            details = {"metadata": artifact.metadata, "content_type": artifact.content_type}
            path = str(view.folder.inside(artifact.file))
            for observer in self._others:
                self._run._safe_call(observer, "artifact_event", name=name, filename=path, **details)

    # Sacred drops an observer at its first error, and with it every later file.
    def artifact_event(self, name: Any, filename: str, metadata: Any = None, content_type: Any = None) -> None:
        what = f"the artifact {name!r:.80}"
        with self._omissions.storing(what):
            self._from_sacred.add(str(name))
            if metadata is not None:
                metadata = self._omissions.entries(metadata, f"the metadata of {what}")
            kind = None if content_type is None else str(content_type)
            self._claim.add_artifact(str(name), os.fsdecode(filename), metadata=metadata, content_type=kind)

    def resource_event(self, filename: str) -> None:
        path = os.fsdecode(filename)
        with self._omissions.storing(f"the resource {path!r}"):
            self._claim.add_artifact(path, path, kind="resource")

    def catch_up_on_info(self) -> None:
        if self._is_info_behind:
            self._store_info()

    def _store_info(self, *, may_read_devices: bool = True) -> None:
        """A second thread that reads a GPU's tensor can abort on MPS, and can break a CUDA graph's capture."""
        if self._claim.attempt is None:
            return
        with self._omissions.storing("the run's info"):
            info = dict(self._run.info)
            unread = []
            if not may_read_devices:
                unread = [key for key, value in info.items() if has_device_tensor(value)]
            self._is_info_behind = bool(unread)
            info.update({key: self._stored_info.get(key) for key in unread})
            self._stored_info = self._omissions.entries(info, "the run's info")
            self._claim.attempt.store_info(self._stored_info)

    def _log_whole_step(self, name: str, value: Any, step: Any) -> tuple[float, int | None]:
        if isinstance(step, float | np.floating) and not step % 1:
            step = int(step)
        try:
            at = None if step is None else operator.index(step)
        except TypeError:
            raise UsageError(f"cannot log {name!r} at step {step!r}, which is not a whole number") from None
        number = float(scalar(name, value))
        if self._claim.attempt is not None:
            return number, self._claim.attempt.log_at(name, number, at)
        check_metric_name(name)  # Now, so that the error points to the call.
        self._claim.when_begun(lambda attempt: attempt.log_at(name, number, at))
        return number, at

    def _view_for_others(self) -> AttemptView | None:
        """None if nobody is to be told of the attempt's points and artifacts, or there is no attempt yet."""
        if not self._others or self._claim.attempt is None:
            return None
        return self._claim.attempt.view

    def new_points(self) -> list[ScalarMetricLogEntry]:
        """What the journal has gained, apart from the points that came through `log_scalar`."""
        view = self._view_for_others()
        if view is None:
            return []
        # An error would end Sacred's heartbeat for all observers. The training thread learns of it from the journal.
        with suppress(OSError):
            view.flush()
        return self._news.points(view)


class _Metrics(MetricsLogger):
    """Writes each `log_scalar` to the journal at once, where Sacred would hold it until the next heartbeat."""

    def __init__(self, bridge: SacredBridge, log: _Log, *, forward: bool) -> None:
        super().__init__()
        self._bridge = bridge
        self._log = log
        self._forward = forward

    def log_scalar_metric(self, metric_name: str, value: Any, step: Any = None) -> None:
        point = self._log(metric_name, value, step)
        self._bridge.catch_up_on_info()
        if self._forward:
            super().log_scalar_metric(metric_name, *point)

    def get_last_metrics(self) -> list[ScalarMetricLogEntry]:
        return [*super().get_last_metrics(), *self._bridge.new_points()]
