"""What happens to the values given to `self.log`: one point per step, per epoch or per evaluation."""

import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from milepost.core.checkpoint.extras import accumulated, is_torchmetrics, restore_accumulated
from milepost.core.errors import UsageError
from milepost.core.media.medium import Medium, gather_into, media_in
from milepost.core.notices import logger
from milepost.core.run.recording.reduction import REDUCTIONS, Reduction, reduction_name
from milepost.core.run.recording.values import Scalar, is_only_captured, scalar
from milepost.core.store.names import MACHINE_METRICS, check_metric_name
from milepost.core.training.metrics.levels import NOTHING, TRAINING, Level
from milepost.core.training.metrics.metric_objects import batch_value, with_parts

Record = Callable[[dict[str, Any]], None]  # It takes points, and lists of media.

_logs: "weakref.WeakSet[MetricLog]" = weakref.WeakSet()


class Span:
    """What has been logged for a step, an epoch or an evaluation that is not over yet."""

    def __init__(self, kind: str, *, repeated: bool = False) -> None:
        self.kind = kind
        self.repeated = repeated  # Every rank sees the same batches.
        self.pending: dict[str, Reduction] = {}
        self.single: dict[str, Scalar] = {}  # A step's values from `log_plain`, which so far need no reduction.
        self.objects: dict[str, Any] = {}  # torchmetrics objects, which do their own accumulating.
        self.used: dict[int, Any] = {}  # These, and those logged per step only: all are reset when the span ends.

    def values(self) -> dict[str, Scalar]:
        values = self.single.copy()
        for name, reduction in self.pending.items():
            values[name] = reduction.value
        return values

    def compute(self) -> None:
        for name, metric in self.objects.items():
            self.pending[name] = Reduction("last", scalar(name, metric.compute()), 1)

    def clear(self) -> None:
        for metric in self.used.values():
            metric.reset()
        self.pending = {}
        self.objects = {}
        self.used = {}


class MetricLog:
    """Collects logged values until the trainer closes their step, epoch or evaluation, then hands them to `record`."""

    _short_cuts = True

    def __init__(self, record: Record) -> None:
        self.place = "this place, outside any hook or step"
        self.level: Level = NOTHING
        self.batch_size = 1
        self.objects: dict[str, Any] = {}  # The torchmetrics objects that the method and the callbacks hold, by path.
        self.rename: Callable[[str], str] | None = None
        self._record = record
        self._suffix = ""
        self.clear()
        _logs.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled method belongs to no trainer."""
        return type(None), ()

    def clear(self) -> None:
        self._step = Span("step")
        self._epoch = Span("epoch")
        self._evaluation: Span | None = None
        self._batch_points: dict[str, Scalar] = {}  # What an evaluation's latest batch logged on_step.
        self._epoch_visible = False
        self._latest: dict[str, Scalar] = {}
        self._kinds: dict[str, str | None] = {}
        self._on_bar: dict[str, None] = {}
        self._routine: set[str] = set()  # The curves that a training step has had points for.

    def within(self, place: str, level: Level) -> "_Within":
        return _Within(self, place, level)

    @contextmanager
    def diverted(self) -> Iterator[dict[str, Any]]:
        """Meanwhile points and lists of media go into the dict that this yields, and not to `record`."""
        points: dict[str, Any] = {}
        record = self._record
        self._record = partial(gather_into, points)
        try:
            yield points
        finally:
            self._record = record

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """What is logged meanwhile is not recorded, and afterwards it is no longer the latest or on the bar."""
        before = self._latest.copy(), self._kinds.copy(), self._on_bar.copy()
        try:
            with self.diverted():
                yield
        finally:
            self._latest, self._kinds, self._on_bar = before

    def log_plain(self, name: str, value: Any, prog_bar: bool = False) -> None:
        """`log` with the defaults. A float that a training step logs once, as earlier steps did, takes a short cut."""
        step = self._step
        if (
            self.level is TRAINING
            and type(name) is str
            and name in self._routine
            and name not in step.single
            and name not in step.pending
            and (not prog_bar or name in self._on_bar)
        ):
            if type(value) is Tensor and value.is_cpu and not value.ndim:
                number = value.item()
            else:
                number = value
            if type(number) is float:
                step.single[name] = number
                return
        self.log(name, value, prog_bar=prog_bar)

    def log(
        self,
        name: str,
        value: Any,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        prog_bar: bool = False,
        reduce_fx: Any = "mean",
        batch_size: int | Tensor | None = None,
    ) -> None:
        if type(value) is not float and not isinstance(value, Tensor) and media_in(value):
            return self._log_media(name, media_in(value))
        level = self.level
        if on_step is None:
            on_step = level.step_by_default
        if on_epoch is None:
            on_epoch = not level.step_by_default
        if (on_step and not level.step) or (on_epoch and not level.epoch) or not (on_step or on_epoch):
            raise UsageError(
                f"cannot log {name!r} with on_step={on_step} and on_epoch={on_epoch} in {self.place}, "
                f"which {level.describe()}"
            )
        if not isinstance(name, str) or name not in self._latest:
            check_metric_name(name)
        if self.rename is not None:
            name = self.rename(name)
        kind = reduce_fx if reduce_fx in REDUCTIONS else reduction_name(name, reduce_fx)
        weight = self.batch_size if batch_size is None else _weight(name, batch_size)
        long_span = self._evaluation or self._epoch
        metric = None
        if type(value) is not float:
            if not isinstance(value, Tensor) and is_torchmetrics(value):
                metric = self._use(long_span, name, value)
                value = scalar(name, batch_value(name, metric)) if on_step else None
            else:
                value = scalar(name, value)
        if (isinstance(value, Tensor) or isinstance(weight, Tensor)) and is_only_captured():
            return
        if on_step:
            step = self._step
            curve = f"{name}_step" if on_epoch else name
            curve = self._curve(curve, prog_bar)
            if curve in step.single:
                step.pending[curve] = Reduction("mean", step.single.pop(curve), self.batch_size)
            _add(step, curve, kind, value, weight)
        if on_epoch:
            curve = f"{name}_epoch" if on_step else name
            curve = self._curve(curve, prog_bar)
            if metric is None:
                _add(long_span, curve, kind, value, weight)
            elif long_span.objects.setdefault(curve, metric) is not metric:
                raise UsageError(f"{curve!r} is logged with two metric objects. Keep one, and update it on each batch.")

    def _log_media(self, name: str, media: list[Medium]) -> None:
        """Nothing is reduced, so they need not wait for their step or epoch to end."""
        if self.level is NOTHING:
            raise UsageError(f"cannot log {name!r} in {self.place}, which {self.level.describe()}")
        check_metric_name(name)
        if self.rename is not None:
            name = self.rename(name)
        self._record({name + self._suffix: media})

    def latest(self) -> dict[str, Scalar]:
        """The last point of every metric, and the points that the current hook is about to get."""
        values = {**self._latest, **self._batch_points}
        if self._epoch_visible:
            values.update(self._epoch.values())
        if self._evaluation is not None:
            values.update(self._evaluation.values())
        values.update(self._step.values())
        return values

    def names(self) -> set[str]:
        """The curves that have a point, or get one when the epoch ends."""
        return {*self._latest, *self._epoch.pending, *self._epoch.objects}

    def on_bar(self) -> dict[str, Scalar]:
        latest = self.latest()
        return {name: latest[name] for name in self._on_bar if name in latest}

    def close_step(self) -> None:
        self.batch_size = 1
        if self._evaluation is None:
            self._publish(self._step)
        else:
            self._batch_points.update(self._step.values())  # A curve has one point at a step, so the last batch's.
        self.drop_step()

    def drop_step(self) -> None:
        self._step.pending.clear()
        self._step.single.clear()

    def show_epoch(self) -> None:
        """The epoch's steps are over, so its values are final for the hooks that end it."""
        self._epoch_visible = True
        self._epoch.compute()

    def close_epoch(self) -> None:
        self._epoch_visible = False
        self._publish(self._epoch)
        self._epoch.clear()

    @contextmanager
    def evaluation(self, suffix: str, *, repeated: bool = False) -> Iterator[None]:
        """One loader's pass. The objects that training is filling start empty, and get their state back after it."""
        held = [(metric, accumulated(metric)) for metric in with_parts(self._epoch.used.values())]
        for metric, _ in held:
            metric.reset()
        outer_step = self._step
        outer_batch_size = self.batch_size
        span = Span("evaluation", repeated=repeated)
        self._evaluation = span
        self._step = Span("step")
        self.batch_size = 1
        self._suffix = suffix
        try:
            yield
        finally:
            span.clear()
            self._step = outer_step
            self.batch_size = outer_batch_size
            self._evaluation = None
            self._suffix = ""
            self._batch_points = {}
            for metric, saved in held:
                restore_accumulated(metric, saved)

    def show_evaluation(self) -> None:
        """The batches are over, so the values are final for the hooks that end the evaluation."""
        assert self._evaluation is not None
        self._evaluation.compute()

    def close_evaluation(self) -> dict[str, Scalar]:
        assert self._evaluation is not None
        for name, value in self._batch_points.items():
            self._evaluation.pending.setdefault(name, Reduction("last", value, 1))
        return self._publish(self._evaluation)

    def state_dict(self) -> dict[str, Any]:
        def kept(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
            return sorted((name, value) for name, value in values.items() if not name.startswith(MACHINE_METRICS))

        epoch = self._epoch
        paths = {id(metric): path for path, metric in self.objects.items()}
        return {
            "objects": {path: accumulated(metric) for path, metric in self.objects.items()},
            "used": sorted(paths[key] for key in epoch.used),
            "logged": {name: paths[id(metric)] for name, metric in kept(epoch.objects)},
            "epoch": {name: (one.kind, float(one.value), float(one.weight)) for name, one in kept(epoch.pending)},
            "latest": {name: float(value) for name, value in kept(self._latest)},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        epoch = self._epoch
        objects = self.objects  # A watching callback may have been removed with its objects.
        epoch.pending = {name: Reduction(*fields) for name, fields in state_dict["epoch"].items()}
        epoch.used = {id(objects[path]): objects[path] for path in state_dict["used"] if path in objects}
        epoch.objects = {name: objects[path] for name, path in state_dict["logged"].items() if path in objects}
        self._latest = dict(state_dict["latest"])
        for path in objects.keys() & state_dict["objects"].keys():
            restore_accumulated(objects[path], state_dict["objects"][path])

    def _use(self, span: Span, name: str, metric: Any) -> Any:
        if id(metric) not in span.used:
            if span is self._epoch and not any(metric is one for one in self.objects.values()):
                raise UsageError(
                    f"cannot log {name!r}: make its metric object an attribute of the method or the callback in "
                    "__init__, so that a checkpoint can hold a half-finished epoch"
                )
            span.used[id(metric)] = metric
        return metric

    def _curve(self, name: str, prog_bar: bool) -> str:
        name += self._suffix
        if prog_bar:
            self._on_bar[name] = None
        return name

    def _publish(self, span: Span) -> dict[str, Scalar]:
        span.compute()
        values = span.values()
        if values:
            for name in span.pending:
                kind = self._kinds.setdefault(name, span.kind)
                if kind not in (span.kind, None):
                    self._kinds[name] = None
                    logger.warning(f"{name!r} is logged per {kind} and per {span.kind}, in one curve. Use two names.")
            if span.kind == "step" and self._short_cuts:
                self._routine.update(span.pending)
            self._latest.update(values)
            self._send(span, values)
        return values

    def _send(self, span: Span, values: dict[str, Scalar]) -> None:
        self._record(values)


class _Within:
    """A class, since every step enters one, and a `contextmanager` costs several times as much."""

    def __init__(self, log: MetricLog, place: str, level: Level) -> None:
        self._log = log
        self._inner = (place, level)
        self._outer = (log.place, log.level)

    def __enter__(self) -> None:
        self._log.place, self._log.level = self._inner

    def __exit__(self, *exception: object) -> None:
        self._log.place, self._log.level = self._outer


def _add(span: Span, name: str, kind: str, value: Scalar, weight: Scalar) -> None:
    reduction = span.pending.get(name)
    if reduction is None:
        span.pending[name] = Reduction(kind, value, weight)
    elif reduction.kind == kind:
        reduction.add(value, weight)
    else:
        raise UsageError(f"{name!r} is logged with reduce_fx={reduction.kind!r} and with {kind!r}. Choose one.")


def _weight(name: str, batch_size: Any) -> Scalar:
    weight = scalar(f"{name}'s batch_size", batch_size)
    if isinstance(weight, Tensor):  # To refuse it, the step would have to wait for it. The mean shows it instead.
        return weight.masked_fill_(weight < 0, math.nan)
    if not 0 <= weight < math.inf:
        raise UsageError(f"cannot log {name!r} with batch_size={batch_size!r}: it must be a number, at least 0")
    return weight


def _refuse_in_child() -> None:
    """What a forked child logged would stay in its copy of the step, and vanish with it."""
    for log in _logs:
        log.place = "a forked process, such as a DataLoader's worker"
        log.level = NOTHING


if os.name == "posix":
    os.register_at_fork(after_in_child=_refuse_in_child)
