"""The points of one chart: as few as its pixels need in the stretch that is shown, with every spike among them."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from milepost.analysis.figures.traces import (
    LARGEST,
    Line,
    Trace,
    Window,
    dotted,
    is_logarithmic,
    reduced,
    tails_of,
    trace_of_all,
)
from milepost.analysis.pages.live.catalogue import Entry
from milepost.analysis.pages.live.screen import Screen
from milepost.analysis.pages.live.series import Series
from milepost.analysis.pages.rendering import encodable, shown
from milepost.analysis.pages.review import collecting_damage
from milepost.analysis.reading.axes import MissingAxisError
from milepost.analysis.reading.curves import Curve
from milepost.analysis.reading.summary import DAMAGE, damage_reason
from milepost.core.errors import UnreachableError, listed
from milepost.core.store.journal.blocks import Floats

_POINTS_IN_CHART = 24_000
_POINTS_IN_LINE = (240, 2000)
_MAX_MARKS = 10
_MAX_INCIDENTS = 200
_MARGIN = 0.05


class _Reading(NamedTuple):
    trace: Trace
    unplaced: list[str]  # The runs that lack the axis.
    damage: list[str]


def chart_of(screen: Screen, metric: str) -> dict[str, Any]:
    """As charts.js draws it. A value that is off the scale is NaN."""
    view = screen.view
    if view.tab == "sweeps" and not view.is_zoomed and screen.tree and 0 < screen.tree.fork < screen.tree.reach:
        view = msgspec.structs.replace(view, start=screen.tree.fork, zoomed="step")  # Before, the trials are alike.
    axis = screen.axis_of(metric)
    having = [one for one in screen.series if any(metric in entry.summary.metrics for entry in one.entries)]
    # A power of two, so that one run more or less leaves the lines that have been read as they are.
    points = int(np.clip(_POINTS_IN_CHART >> len(having).bit_length(), *_POINTS_IN_LINE))
    window = Window(points=points)
    if axis == view.zoomed:
        window = Window(view.start, view.stop, points)
    readings = [_read(one.entries, metric, axis, view.smooth, window, view.tails) for one in having]
    traces = [reading.trace for reading in readings]
    lines = [line for one in traces for line in _lines_of(one)]
    values = np.concatenate([np.empty(0), *(line.y for line in lines)])
    log = is_logarithmic(metric, [line.y for line in lines], view.log)
    lowest = 1 / LARGEST if log else -math.inf
    incidents = _incidents(having, axis)
    return {
        "axis": axis,
        "log": log,
        "is_blank": bool(np.isnan(values).all()),
        "x_range": _x_range([*(line.x for line in lines), *(np.array([one["x"]]) for one in incidents)], window),
        "y_range": padded_range(values[values >= lowest], log),
        "series": [_drawn(one, found, lowest) for one, found in zip(having, traces, strict=True)],
        "marks": _resumes(having, axis),
        "incidents": incidents,
        "problems": _problems(readings, lines, window),
    }


@lru_cache(maxsize=2000)
def _read(
    entries: tuple[Entry, ...], metric: str, axis: str, smooth: float | None, window: Window, with_tails: bool
) -> _Reading:
    curves: list[Curve] = []
    tails: list[Curve] = []
    unplaced = []
    failures = []
    with collecting_damage() as damage:
        for summary in (entry.summary for entry in entries if metric in entry.summary.metrics):
            try:
                curves.append(summary.run.curve(metric, axis).placed())
                if with_tails:
                    tails += tails_of(summary.run, curves[-1])
            except MissingAxisError:
                unplaced.append(summary.name)
            except UnreachableError:
                raise  # It will pass, so it must not be kept; and every further run would wait for it in turn.
            except DAMAGE as error:
                failures.append(f"Cannot read {summary.name}: {damage_reason(error)}")
    found = trace_of_all([curve for curve in curves if len(curve)], smooth, window=window)
    found = replace(found, tails=[reduced(tail.x, tail.values, window) for tail in tails])
    return _Reading(found, unplaced, [*failures, *damage])


def _lines_of(one: Trace) -> list[Line]:
    lines = [one.points, *one.tails]
    if one.envelope:
        x, low, high = one.envelope
        lines += [Line(x, low), Line(x, high)]
    return [line for line in lines if len(line.x)]


def _drawn(series: Series, one: Trace, lowest: float) -> dict[str, Any]:
    def on_scale(values: Floats) -> Floats:
        return np.where(values >= lowest, values, np.nan)

    def listed_line(line: Line) -> dict[str, Any]:
        return {"x": line.x.tolist(), "y": on_scale(line.y).tolist()}

    drawn = {
        "label": encodable(series.label),
        "colour": series.colour,
        **listed_line(one.points),
        "dots": np.flatnonzero(dotted(on_scale(one.points.y))).tolist(),
        "above": np.flatnonzero(np.isnan(one.points.y)).tolist(),
        "below": np.flatnonzero(one.points.y < lowest).tolist(),
        "tails": [listed_line(tail) for tail in one.tails],
    }
    if one.trend is not None:
        drawn["trend"] = listed_line(one.trend)
    if one.envelope is not None:
        has_both = np.isfinite(on_scale(one.envelope.low) + one.envelope.high)
        x, low, high = (column[has_both] for column in one.envelope)
        drawn["outline"] = listed_line(Line(np.r_[x, x[::-1]], np.r_[low, high[::-1]]))
    return drawn


def _x_range(places: list[np.ndarray], window: Window) -> tuple[float, float]:
    start = float(min((x.min() for x in places), default=0))
    stop = float(max((x.max() for x in places), default=1))
    margin = (stop - start) * 0.01 or max(abs(start) * 0.01, 1)
    start -= margin
    stop += margin
    if math.isfinite(window.start):
        start = window.start
    if math.isfinite(window.stop):
        stop = window.stop
    return start, max(stop, math.nextafter(start, math.inf))


def padded_range(values: Floats, log: bool, margin: float = _MARGIN) -> tuple[float, float]:
    if not len(values):
        return 0, 1
    low = float(values.min())
    high = float(values.max())
    if log:
        factor = (high / low) ** margin if high > low else 2
        return low / factor, high * factor
    if high > low:
        room = max((high - low) * margin, abs(high) * 1e-9)
    else:
        room = abs(high) * 0.1 or 1
    return low - room, high + room


def _resumes(having: list[Series], axis: str) -> list[dict[str, Any]]:
    """Where attempts took over, if those places are few."""
    resumed = [(one, entry) for one in having for entry in one.entries if (entry.summary.attempts or 0) > 1]
    if axis != "step" or sum((entry.summary.attempts or 0) - 1 for _, entry in resumed) > _MAX_MARKS:
        return []
    spans = [(one, span) for one, entry in resumed if entry.history for span in entry.history.own_spans]
    return [{"x": span.first, "colour": one.colour} for one, span in spans if span.attempt.base]


def _incidents(having: list[Series], axis: str) -> list[dict[str, Any]]:
    """They are marked in every chart, since the other curves are where to look for their cause."""
    entries = (entry for one in having for entry in one.entries if entry.summary.incidents)
    return [mark for entry in entries for mark in _incidents_of(entry, axis)][-_MAX_INCIDENTS:]


@lru_cache(maxsize=200)
def _incidents_of(entry: Entry, axis: str) -> list[dict[str, Any]]:
    if entry.history is None:
        return []
    incidents = entry.history.own_incidents
    marks = []
    with suppress(*DAMAGE):  # The reading of the curve tells of it.
        places = entry.summary.run.to_x([one.step for one in incidents], axis)
        for incident, x in zip(incidents, places.tolist(), strict=True):
            text = f"{entry.summary.name}, step {incident.step:,}, {incident.kind}: {shown(str(incident))}"
            marks.append({"x": x, "kind": incident.kind, "text": encodable(text)})
    return [mark for mark in marks if math.isfinite(mark["x"])]


def _problems(readings: list[_Reading], lines: list[Line], window: Window) -> list[str]:
    problems = [text for reading in readings for text in reading.damage][:3]
    unplaced = [name for reading in readings for name in reading.unplaced]
    if unplaced:
        problems.append(f"Left out, for lack of this x axis: {listed(unplaced)}.")
    if not lines and not problems:
        if math.isfinite(window.start) or math.isfinite(window.stop):
            problems.append("No points here. Double-click to zoom out.")
        else:
            problems.append("No points on the branch yet.")
    if lines and all(np.isnan(line.y).all() for line in lines):
        problems.append(f"Every value here is NaN, infinite, or beyond ±{LARGEST:g}.")
    return [encodable(text) for text in problems]
