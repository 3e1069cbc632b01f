"""A run's resumes, fork, incidents, checkpoints and CT stage changes: where they lie, and how a figure shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from milepost.analysis.figures.traces import sparse
from milepost.analysis.reading.run import Run
from milepost.core.store import lineage
from milepost.core.store.verdicts import resume_verdicts

_ALARM = "#c00000"
_WARNING = "#e07b00"
_INCIDENT: dict[str, Any] = {"marker": "*", "markersize": 10, "markeredgewidth": 0.9}
# A later kind is drawn over an earlier one, so a divergence is never hidden.
STYLES: dict[str, dict[str, Any]] = {
    "checkpoint": {"marker": "|", "markersize": 4.5, "markeredgewidth": 0.9},
    "CT stage": {"marker": "o", "markersize": 2.8, "markerfacecolor": "white", "markeredgewidth": 0.7},
    "verified resume": {"marker": ">", "markersize": 6, "markeredgewidth": 0.8},
    "unchecked resume": {"marker": ">", "markersize": 6, "markerfacecolor": "white", "markeredgewidth": 0.8},
    "close resume": {"marker": "s", "markersize": 5.5, "markerfacecolor": "#ffc83d", "markeredgewidth": 0.8},
    "fork": {"marker": "D", "markersize": 5.5, "markeredgecolor": "white", "markeredgewidth": 0.4},
    "open incident": {**_INCIDENT, "markerfacecolor": "white", "markeredgecolor": "0.45"},
    "transient incident": {**_INCIDENT, "markerfacecolor": "white", "markeredgecolor": _WARNING},
    "reproducible incident": {**_INCIDENT, "markerfacecolor": _ALARM, "markeredgecolor": _ALARM},
    "diverged resume": {"marker": "X", "markersize": 9, "markerfacecolor": _ALARM, "markeredgecolor": "white"},
}
GUIDES: dict[str, Any] = {
    "CT stage": ":",
    "verified resume": "--",
    "unchecked resume": "--",
    "close resume": "--",
    "fork": "-.",
    "open incident": ":",
    "transient incident": ":",
    "reproducible incident": ":",
    "diverged resume": "--",
}
# The others are grey.
GUIDE_COLOURS = {"transient incident": _WARNING, "reproducible incident": _ALARM, "diverged resume": _ALARM}
_OFFSETS = {"checkpoint": 0.14, "CT stage": -0.28}  # Below and above the line, so that no kind hides another.
_MAX_LANES = 4  # More runs share one, or the lanes would take more room than the curves.
_ROUTINE = ("checkpoint", "CT stage")
_MAX_IN_LANE = 50
_MAX_GUIDES = 10
_STAGE = "ct_schedule/stage"


@dataclass(frozen=True)
class Lane:
    """A run's extent on the axis, and the places of each kind of event that it has."""

    first: float
    last: float
    events: dict[str, np.ndarray]
    colour: str


def read_lane(run: Run, x: str, since: int, colour: str) -> Lane | None:
    """The events from step `since` on. None if no step has a place on the axis."""
    steps: dict[str, Any] = {kind: [] for kind in STYLES}
    steps["checkpoint"] = [one.step for one in run.checkpoints]
    if _STAGE in run.metrics:
        stage = run.curve(_STAGE)
        steps["CT stage"] = stage.steps[1:][stage.values[1:] != stage.values[:-1]]
    attempts = run.attempts
    for incident in attempts[-1].incidents:
        # The step at which a fork begins is still its parent's.
        if incident.step != since or not since:
            steps[f"{incident.kind} incident"].append(incident.step)
    makers = {one.number: one.inherited_from for one in attempts}
    verdicts = resume_verdicts(attempts)
    for before, after in pairwise(lineage.branch(attempts)):
        if makers[before.attempt] != makers[after.attempt]:
            steps["fork"].append(after.first)
        if after.attempt in verdicts:
            steps[f"{verdicts[after.attempt]} resume"].append(after.first)
    kept = {kind: np.array([step for step in found if step >= since], np.int64) for kind, found in steps.items()}
    # A curve as the axis may begin late or turn back, so the two ends do not tell its extent.
    along = np.linspace(since, run.step, 200).round().astype(np.int64)
    groups = [along, *kept.values()]
    places = np.split(run.to_x(np.concatenate(groups), x), np.cumsum([len(group) for group in groups])[:-1])
    extent, *parts = (part[np.isfinite(part)] for part in places)
    if not len(extent):
        return None
    events = {kind: part for kind, part in zip(kept, parts, strict=True) if len(part)}
    return Lane(extent.min(), extent.max(), events, colour)


def to_be_drawn(lanes: Sequence[Lane]) -> list[Lane]:
    """Those that share a line keep only their resumes, forks and incidents, which routine events would bury."""
    if len(lanes) > _MAX_LANES:
        rare = [{kind: places for kind, places in lane.events.items() if kind not in _ROUTINE} for lane in lanes]
        lanes = [replace(lane, events=events) for lane, events in zip(lanes, rare, strict=True)]
    if not any(lane.events for lane in lanes):
        return []
    return list(lanes)


def line_count(lanes: Sequence[Lane]) -> int:
    return len(lanes) if len(lanes) <= _MAX_LANES else 1


def draw_lanes(axes: Axes, lanes: Sequence[Lane]) -> None:
    """A line per run with its events, or one for all. A run's events of one kind that would overlap are drawn once."""
    first = min(lane.first for lane in lanes)
    last = max(lane.last for lane in lanes)
    lines = line_count(lanes)
    if lines < len(lanes):
        axes.plot([first, last], [0, 0], color="0.7", linewidth=0.8)
    else:
        for row, lane in enumerate(lanes):
            axes.plot([lane.first, lane.last], [row, row], color=lane.colour, linewidth=0.8, alpha=0.6)
    for kind, style in STYLES.items():
        for number, lane in enumerate(lanes):
            if kind in lane.events:
                shown = lane.events[kind][sparse(lane.events[kind], _MAX_IN_LANE, last - first)]
                heights = np.full(len(shown), number % lines + _OFFSETS.get(kind, 0))
                axes.plot(shown, heights, color=lane.colour, linestyle="none", label=kind, **style)
    axes.set_ylim(lines - 0.5, -0.5)
    axes.set_axis_off()


def guided(lanes: Sequence[Lane]) -> list[str]:
    """The kinds of event that are few enough for a line through the panels."""
    return [kind for kind in GUIDES if 0 < len(_places(lanes, kind)) <= _MAX_GUIDES]


def draw_guides(axes: Axes, kinds: Sequence[str], lanes: Sequence[Lane]) -> None:
    style: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "linewidth": 0.7, "zorder": 1.8}
    for kind in kinds:
        places = _places(lanes, kind)
        if places:
            colour = GUIDE_COLOURS.get(kind, "0.65")
            axes.vlines(places, 0, 1, colors=colour, linestyles=GUIDES[kind], label=kind, **style)


def marks_key(lanes: Sequence[Lane]) -> list[tuple[str, Artist]]:
    """A legend's entry for each kind of event that these lanes have."""
    with_guides = guided(lanes)
    entries: list[tuple[str, Artist]] = []
    for kind, style in STYLES.items():
        if _places(lanes, kind):
            line: Any = GUIDES[kind] if kind in with_guides else "none"
            colour = GUIDE_COLOURS.get(kind, "0.35")
            entries.append((kind, Line2D([], [], color=colour, linewidth=0.7, linestyle=line, **style)))
    return entries


def _places(lanes: Sequence[Lane], kind: str) -> list[float]:
    return sorted({place for lane in lanes for place in lane.events.get(kind, ())})
