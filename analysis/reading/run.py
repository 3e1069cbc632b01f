"""One run as a reader sees it, wherever it is stored."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from milepost.analysis.reading.axes import Axis, axis_column, logged_names
from milepost.analysis.reading.curves import Curve
from milepost.analysis.reading.media import MediaItem, kind_shown
from milepost.core.errors import NotFoundError, suggest
from milepost.core.store import lineage
from milepost.core.store.journal.blocks import Floats, Integers
from milepost.core.store.records import Alert, AttemptRecord, Checkpoint, Incident, Parent, Position
from milepost.core.store.source import CurveReader, RunSource

if TYPE_CHECKING:
    import pandas as pd


class Artifacts(Mapping[str, bytes]):
    """A run's artifacts by name. Content is read when it is asked for."""

    def __init__(self, source: RunSource) -> None:
        self._source = source
        self._records = {record.name: record for record in source.artifacts() if record.kind == "artifact"}

    def __getitem__(self, name: str) -> bytes:
        if name not in self._records:
            hint = suggest(str(name), self._records)
            raise NotFoundError(f"run {self._source.name!r} has no artifact {name!r}.{hint}")
        return self._source.read_artifact(self._records[name])

    def __contains__(self, name: object) -> bool:
        return name in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __repr__(self) -> str:
        return f"Artifacts({list(self)})"


class PlacedCurves:
    """A run's curves and tails on one axis. For many names it is quicker than `Run`, but may miss later points."""

    def __init__(self, run: "Run", x: str = "step") -> None:
        self._reader = CurveReader(run._source)
        self.axis = Axis(self._reader, x)

    def curve(self, name: str) -> Curve:
        points = self._reader.curve(name)
        if not len(points.steps):
            self._require_metric(name)
        return Curve(name, points.drawn_at, points.values, points.times, self.axis.place_points(points), self.axis.x)

    def tails(self, name: str) -> list[Curve]:
        tails = []
        for number, points in self._reader.tails(name).items():
            places = self.axis.place_points(points, Position(number, lineage.OPEN_END))
            tails.append(Curve(name, points.drawn_at, points.values, points.times, places, self.axis.x, number))
        if not tails:
            self._require_metric(name)
        return tails

    @cached_property
    def _known(self) -> set[str]:
        return logged_names(self._reader.source)

    def _require_metric(self, name: str) -> None:
        if name not in self._known:
            hint = suggest(str(name), self._known)
            raise NotFoundError(f"run {self._reader.source.name!r} has no metric {name!r}.{hint}")


class Run:
    """A run's branch: its attempts joined, without abandoned tails. Each access shows the run as it is now."""

    def __init__(self, source: RunSource) -> None:
        self._source = source

    def __repr__(self) -> str:
        return f"Run({self.name!r})"

    @property
    def name(self) -> str:
        """The run's name."""
        return self._source.name

    @property
    def experiment(self) -> str:
        """The name of the experiment or the script that made the run."""
        return self._source.manifest().experiment

    @property
    def parent(self) -> Parent | None:
        """Where a fork branched off. The name is the one that the parent has now, if it is stored beside this run."""
        return self._source.parent()

    @property
    def inputs(self) -> dict[str, dict[str, str]]:
        """The source and digest of each checkpoint that the run was made from, by role, such as `teacher`."""
        return self._source.manifest().inputs

    @property
    def attempts(self) -> list[AttemptRecord]:
        """The launches of the run, oldest first."""
        return self._source.attempts()

    @property
    def config(self) -> dict[str, Any]:
        """The config of the newest attempt, without secrets."""
        return self.attempts[-1].config

    @property
    def tags(self) -> list[str]:
        """The tags, with those that `milepost tag` or Omniboard has added."""
        return list(self._source.label_log().labels.tags)

    @property
    def notes(self) -> str | None:
        """The run's notes, or None."""
        return self._source.label_log().labels.notes

    @property
    def group(self) -> str | None:
        """The run's group, or None."""
        return self._source.label_log().labels.group

    @property
    def project(self) -> str | None:
        """The run's project, or None."""
        return self._source.label_log().labels.project

    @property
    def status(self) -> str:
        """RUNNING, COMPLETED, INTERRUPTED, FAILED or DEAD (killed). A stock Sacred run can also be QUEUED."""
        return self.attempts[-1].status

    @property
    def result(self) -> Any:
        """The result that the newest attempt stored, or None."""
        return self.attempts[-1].result

    @property
    def step(self) -> int:
        """How far the newest attempt has got."""
        return self._source.step()

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The checkpoints of the branch, oldest first."""
        return self._source.checkpoints()

    @property
    def artifacts(self) -> Mapping[str, bytes]:
        """A mapping from the artifacts' names to their bytes."""
        return Artifacts(self._source)

    @property
    def alerts(self) -> list[Alert]:
        """The alerts, oldest first. Those of abandoned tails are among them: a resume does not raise them again."""
        return [alert for attempt in self.attempts for alert in attempt.alerts]

    @property
    def incidents(self) -> list[Incident]:
        """What made the guard go back, by step."""
        return [incident for attempt in self.attempts[-1:] for incident in attempt.incidents]

    @property
    def media_names(self) -> dict[str, str]:
        """Each name's kind, that of its newest item: "image", "histogram" or "text"."""
        return {name: kind_shown(series[-1]) for name, series in self._source.media().items()}

    def media(self, name: str) -> list[MediaItem]:
        """The media that were logged under `name`, oldest first, without those of abandoned tails."""
        media = self._source.media()
        if name not in media and not any(one.is_medium and one.name == name for one in self._source.all_artifacts()):
            raise NotFoundError(f"run {self.name!r} has no media named {name!r}.{suggest(str(name), media)}")
        return [MediaItem(self._source, artifact) for artifact in media.get(name, ())]

    @property
    def metrics(self) -> list[str]:
        """The names of the curves."""
        return self._source.metric_names()

    def curve(self, name: str, x: str = "step", max_points: int | None = None) -> Curve:
        """A metric's points across attempts and forks, without abandoned tails.

        Args:
            name: The metric.
            x: The axis: "step", "images" (seen so far), "time" (seconds of training, without downtime and abandoned
                work), or a logged curve such as "tokens". Write "curve:time" for a curve that has one of the three
                names. Before that curve's first point, `x` is NaN.
            max_points: Thin the curve to so many points, as `Curve.thin` does. By default it has every point.
        """
        return PlacedCurves(self, x).curve(name).thin(max_points)

    def tails(self, name: str, x: str = "step", max_points: int | None = None) -> list[Curve]:
        """The abandoned tails of the metric `name`, oldest first, as a curve each with its `attempt`.

        A tail is what an attempt logged beyond where the branch left it. `x` and `max_points` are as in `curve`.
        """
        return [tail.thin(max_points) for tail in PlacedCurves(self, x).tails(name)]

    def to_x(self, steps: ArrayLike, x: str) -> Integers | Floats:
        """Where `steps` of the branch lie on the axis `x`. Time and curves are interpolated between logged steps."""
        return PlacedCurves(self, x).axis.place_steps(steps)

    def frame(self, metrics: str | Iterable[str] | None = None, x: str = "step") -> "pd.DataFrame":
        """A pandas frame with a row per step, and a column for each of the `metrics` (by default all) and for `x`.

        Of several points at one step, the last is taken. A step without a point has NaN.
        """
        import pandas as pd

        if metrics is None:
            metrics = self.metrics
        elif isinstance(metrics, str):
            metrics = [metrics]
        names = list(dict.fromkeys(metrics))
        steps, table = _by_step(map(PlacedCurves(self).curve, names))
        frame = pd.DataFrame(table.T, pd.Index(steps, name="step"), names, copy=False)
        added = axis_column(x)
        if added is not None:
            frame[added] = self.to_x(steps, x)
        return frame


def _by_step(curves: Iterable[Curve]) -> tuple[Integers, Floats]:
    """All their steps, and a row of values for each curve, with NaN where it has no point."""
    distinct: dict[bytes, list[tuple[int, Floats]]] = {}  # Most curves have the same steps as many others.
    count = 0
    for curve in curves:
        is_last = np.ones(len(curve), bool)
        is_last[:-1] = curve.steps[1:] != curve.steps[:-1]
        distinct.setdefault(curve.steps[is_last].tobytes(), []).append((count, curve.values[is_last]))
        count += 1
    logged = np.sort(np.frombuffer(b"".join(distinct), np.int64))
    steps = np.append(logged[:1], logged[1:][logged[1:] != logged[:-1]])
    table = np.full((count, len(steps)), np.nan)
    for own_steps, rows in distinct.items():
        places = steps.searchsorted(np.frombuffer(own_steps, np.int64))
        for row, values in rows:
            table[row, places] = values
    return steps, table
