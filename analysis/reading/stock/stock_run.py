"""A run that stock Sacred recorded, seen as a run of one attempt without checkpoints."""

import math
import sys
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import numpy as np

from milepost.core.errors import DamageError, MilepostError
from milepost.core.store.journal.blocks import Points, concatenate
from milepost.core.store.plain_data.redaction import redact_data
from milepost.core.store.records import (
    COMPLETED,
    DEAD,
    DEAD_AFTER_SECONDS,
    FAILED,
    INTERRUPTED,
    RUNNING,
    AttemptRecord,
    Checkpoint,
    JournalId,
    Manifest,
)
from milepost.core.store.source import RunSource

QUEUED = "QUEUED"
_MAX_STEP = 2**63 - 2


class StockRun(RunSource):
    """`where` names the run in errors."""

    def __init__(self, where: str) -> None:
        self.where = where

    @abstractmethod
    def _entry(self) -> dict[str, Any]:
        """Sacred's record of the run, with its `config` and `info`, as plain data."""

    @abstractmethod
    def _metric(self, name: str) -> Mapping[str, Any] | None:
        """Sacred's lists of `steps`, `values` and `timestamps`, as plain data."""

    def manifest(self) -> Manifest:
        with well_formed(self.where):
            entry = self._entry()
            return Manifest(self.where, self.name, _started(entry), str(entry["experiment"]["name"]))

    def attempts(self) -> list[AttemptRecord]:
        with well_formed(self.where):
            entry = self._entry()
            shown = {key: redact_data(entry.get(key) or {}) for key in ("config", "host", "info", "meta")}
            stopped = None
            if entry.get("stop_time"):
                stopped = _seconds(entry["stop_time"])
            attempt = AttemptRecord(
                number=1,
                started=_started(entry),
                base=None,
                config=dict(shown["config"]),
                host=dict(shown["host"]),
                info=shown["info"],
                meta={**shown["meta"], "status": entry["status"]},
                inexact=["stock Sacred recorded it"],
                status=_status(entry),
                stopped=stopped,
                result=redact_data(entry.get("result")),
                fail_trace=redact_data(list(entry.get("fail_trace") or ())),
            )
        return [attempt]

    def all_checkpoints(self) -> list[Checkpoint]:
        return []

    def journals(self) -> list[JournalId]:
        return [JournalId(1)]

    def points_in(self, journal: JournalId, name: str) -> Points:
        with well_formed(f"metric {name!r} of {self.where}"):
            metric = self._metric(name)
            if metric is None:
                return concatenate([])
            at = np.array(whole_steps(metric["steps"]), np.int64)
            values = np.array([_scalar(value) for value in metric["values"]], np.float64)
            times = np.array([_seconds(moment) for moment in metric["timestamps"]], np.float64)
            if not len(at) == len(values) == len(times):
                raise ValueError("its steps, values and timestamps differ in length")
        # Sacred's steps come in any order, so they only say where a point is drawn.
        return Points(np.zeros_like(at), values, times, at)


@contextmanager
def well_formed(where: str) -> Iterator[None]:
    """Turn what a record of the wrong shape raises into a `DamageError`."""
    try:
        yield
    except MilepostError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DamageError(f"{where} is malformed: {error!r}") from None


def whole_steps(steps: Iterable[Any]) -> list[int]:
    """Sacred takes anything for a step. One that is no number of 64 bits is taken as one past the step before."""
    whole: list[int] = []
    for step in steps:
        number = _scalar(step)
        if abs(number) <= _MAX_STEP:
            whole.append(round(number))
        elif whole:
            whole.append(min(whole[-1] + 1, _MAX_STEP))
        else:
            whole.append(0)
    return whole


def _scalar(value: Any) -> float:
    """NaN unless it is one number. An array or a tensor with one element is."""
    if isinstance(value, dict) and "dtype" in value:  # An array whose tag an old jsonpickle dropped at a heartbeat.
        value = value.get("values")
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= sys.float_info.max):
        return value
    return math.nan


def _seconds(moment: str | datetime) -> float:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _started(entry: Mapping[str, Any]) -> float:
    moment = entry.get("start_time") or (entry.get("meta") or {}).get("queue_time")
    return _seconds(moment) if moment else 0.0


def _status(entry: Mapping[str, Any]) -> str:
    if entry["status"] == RUNNING:
        alive_at = _seconds(entry["heartbeat"]) if entry.get("heartbeat") else _started(entry)
        if time.time() - alive_at > DEAD_AFTER_SECONDS:
            return DEAD
        return RUNNING
    # Any other status, such as TIMEOUT, was given by a subclass of Sacred's interrupt.
    if entry["status"] not in (COMPLETED, FAILED, QUEUED):
        return INTERRUPTED
    return str(entry["status"])
