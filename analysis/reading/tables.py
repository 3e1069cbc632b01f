"""Tables over many runs: a row per run, or a row per point."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from milepost.analysis.reading.axes import MissingAxisError, axis_column, check_axis
from milepost.analysis.reading.curves import Curve, check_weight
from milepost.analysis.reading.metrics import matching
from milepost.analysis.reading.run import PlacedCurves, Run
from milepost.analysis.reading.selection import suggest_key
from milepost.analysis.reading.summary import (
    CONFIG_PREFIX,
    DAMAGE,
    FIELDS,
    Summary,
    passing_over_damage,
    split_statistic,
)
from milepost.core.errors import NotFoundError, listed
from milepost.core.notices import logger

if TYPE_CHECKING:
    import pandas as pd

_Guard = Callable[[str], AbstractContextManager[object]]


def rows_of(runs: Sequence[Summary], columns: Iterable[str], sort: Sequence[str] = ()) -> list[dict[str, Any]]:
    """A row per run, oldest first unless `sort` names columns; `-column` descends. What a run lacks is None.

    A column is one of `FIELDS`, else a config key, else `METRIC`, `METRIC:last`, `METRIC:min` or `METRIC:max`.
    """
    runs = in_order(runs, sort)
    cells = {column: _column(runs, column) for column in columns}
    return [{column: values[index] for column, values in cells.items()} for index in range(len(runs))]


def in_order(runs: Sequence[Summary], sort: Sequence[str]) -> list[Summary]:
    """By these columns, of which `-column` descends, and else oldest first."""
    runs = sorted(runs, key=lambda run: run.created or 0)
    order = list(range(len(runs)))
    for key in reversed(sort):
        order = _sorted(order, _column(runs, key.removeprefix("-")), descending=key.startswith("-"))
    return [runs[index] for index in order]


def differing_keys(runs: Sequence[Summary]) -> list[str]:
    """The columns of the config keys in which these runs differ."""
    configs = [run.settings for run in runs if not run.error]
    keys = sorted({key for config in configs for key in config})
    differing = [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
    return list(map(_column_of_key, differing))


def _column_of_key(key: str) -> str:
    return CONFIG_PREFIX + key if key in FIELDS else key


def _column(runs: Sequence[Summary], column: str) -> list[Any]:
    if column in FIELDS:
        return [run.field_value(column) for run in runs]
    for key in (column, column.removeprefix(CONFIG_PREFIX)):
        if any(key in run.leaves for run in runs):
            return [run.leaves.get(key) for run in runs]
    metric, _ = split_statistic(column)
    cells = [run.statistic(column) for run in runs]
    readable = [run for run in runs if not run.error]
    if readable and all(cell is None for cell in cells):
        known = {*FIELDS, *(key for run in readable for key in run.leaves)}
        known.update(*_metric_names({run.name: run.run for run in readable}).values())
        if metric not in known:
            raise NotFoundError(
                f"{column!r} is no column, config key or metric of these runs.{suggest_key(metric, known)} "
                "A metric can be followed by :last, :min or :max."
            )
    return cells


def _sorted(order: list[int], cells: list[Any], *, descending: bool) -> list[int]:
    """Numbers sort as numbers, and runs without a value come last either way."""

    def rank(index: int) -> tuple[bool, Any]:
        cell = cells[index]
        if isinstance(cell, int | float):
            return False, cell
        return True, str(cell)

    blank = [cell is None or (isinstance(cell, float) and math.isnan(cell)) for cell in cells]
    filled = sorted((index for index in order if not blank[index]), key=rank, reverse=descending)
    return filled + [index for index in order if blank[index]]


def _metric_names(runs: Mapping[str, Run], guard: _Guard = passing_over_damage) -> dict[str, list[str]]:
    names = {}
    for name, run in runs.items():
        with guard(name):
            names[name] = run.metrics
    return names


def having_axis(runs: Mapping[str, Run], x: str) -> dict[str, Run]:
    """A run that lacks the axis is left out with a warning. If all lack it, that is an error."""
    check_axis(x)
    if x in ("step", "time"):
        return dict(runs)
    lacking: dict[str, MissingAxisError] = {}
    for name, run in runs.items():
        try:
            run.to_x([], x)
        except MissingAxisError as error:
            lacking[name] = error
        except DAMAGE:
            continue  # Whoever reads its curves will say so.
    if lacking and len(lacking) == len(runs):
        raise next(iter(lacking.values()))
    if lacking:
        logger.warning(f"left out, for lack of the axis {x!r}: {listed([repr(name) for name in lacking])}")
    return {name: run for name, run in runs.items() if name not in lacking}


def curves_of(
    runs: Mapping[str, Run],
    patterns: Sequence[str],
    *,
    x: str = "step",
    smooth: float = 0,
    max_points: int | None = None,
    tails: bool = False,
    strict: bool = False,
) -> list[tuple[str, Curve]]:
    """Each run's name with its curves of the metrics that the patterns pick, or of all. Tails follow their curve.

    A run that cannot be read is left out with a warning, unless `strict`.
    """
    check_weight(smooth)
    guard: _Guard = nullcontext if strict else passing_over_damage
    names = _metric_names(having_axis(runs, x), guard)
    known = sorted(set().union(*names.values()))
    metrics = known
    if patterns and names:
        metrics = matching(known, patterns)
    found = []
    for name, own in names.items():
        with guard(name):
            curves = []
            placed = PlacedCurves(runs[name], x)
            for metric in filter(set(own).__contains__, metrics):
                pieces = [placed.curve(metric)]
                if tails:
                    pieces += placed.tails(metric)
                curves += [(name, curve.smooth(smooth).thin(max_points)) for curve in pieces]
            found += curves
    return found


def tidy_frame(curves: Sequence[tuple[str, Curve]], x: str, *, tails: bool) -> "pd.DataFrame":
    import pandas as pd

    def joined(field: str, dtype: type) -> np.ndarray:
        return np.concatenate([np.empty(0, dtype), *(getattr(curve, field) for _, curve in curves)])

    lengths = [len(curve) for _, curve in curves]
    labels = {"run": [name for name, _ in curves], "metric": [curve.name for _, curve in curves]}
    columns: dict[str, Any] = {key: pd.Categorical(names).repeat(lengths) for key, names in labels.items()}
    columns |= {"step": joined("steps", np.int64), "value": joined("values", float), "time": joined("times", float)}
    axis = axis_column(x)
    if axis is not None:
        dtype = np.int64 if x == "images" else float
        columns[axis] = joined("x", dtype)
    if tails:
        columns["tail"] = np.repeat(np.array([curve.attempt or 0 for _, curve in curves], np.int64), lengths)
    return pd.DataFrame(columns)
