"""Figures of curves: a panel per metric, a colour per run."""

import io
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from milepost.analysis.figures.marks import (
    Lane,
    draw_guides,
    draw_lanes,
    guided,
    line_count,
    marks_key,
    read_lane,
    to_be_drawn,
)
from milepost.analysis.figures.panel import FEW_RUNS, LITERAL, OFF_SCALE, TAIL, draw_panel
from milepost.analysis.figures.traces import Trace, reduced, tails_of, trace_of_all
from milepost.analysis.reading.axes import AXES, LOGGED
from milepost.analysis.reading.curves import Curve, check_weight
from milepost.analysis.reading.metrics import by_interest, in_brief, interesting, matching
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.seeds import differences_among, seed_groups
from milepost.analysis.reading.selection import words
from milepost.analysis.reading.summary import passing_over_damage
from milepost.analysis.reading.tables import having_axis
from milepost.core.errors import NotFoundError, UsageError, listed
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.files import StrPath, write_output
from milepost.core.store.records import Parent

FORMATS = ("png", "pdf", "svg")
MAX_PANELS = 24
_PANEL_INCHES = (4.2, 2.7)
_LANE_INCHES = 0.22
_MAX_NAMED = 60
_X_LABELS = {"step": "step", "images": "images seen", "time": "training time (s)"}

Panels = dict[str, dict[str, Trace]]


class _ShownFigure(Figure):
    """A notebook shows a plain Figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return figure_bytes(self, "png", dpi=100)


def plot(
    runs: Run | Iterable[Run] | Mapping[str, Run],
    metrics: str | Iterable[str] = (),
    *,
    x: str = "step",
    smooth: float | None = None,
    tails: bool = False,
    band: bool = False,
    log: bool | None = None,
    marks: bool = True,
) -> Figure:
    """Draw a matplotlib figure with a panel per metric and a colour per run.

    Args:
        runs: A run, a list of runs, or a mapping whose keys label them.
        metrics: Names, groups (`loss`) or globs (`*_beta`). By default it draws losses, scores, gradient norms,
            schedules and your own metrics.
        x: "step", "images", "time" or a logged curve.
        smooth: A weight as in `Curve.smooth`; 0 draws the points alone. By default a noisy curve gets a line through
            its local means.
        tails: Draw the abandoned tails too, dark and dashed.
        band: Join runs that differ only in their seed into their mean, inside their range.
        log: Whether the y scale is logarithmic. By default that follows the values.
        marks: Mark resumes by their verdict, forks, incidents, checkpoints and changes of the CT stage.
    """
    check_weight(smooth or 0)
    named = having_axis(_labelled(runs), x)
    known: dict[str, list[str]] = {}
    parents: dict[str, Parent | None] = {}
    by_uid: dict[str, list[Run]] = defaultdict(list)  # A copy has its original's.
    for label, run in named.items():
        with _reading(label, named):
            manifest = run._source.manifest()
            known[label] = run.metrics
            parents[label] = manifest.parent
            by_uid[manifest.uid].append(run)
    named = {label: named[label] for label in known}
    names, left_out = _choose(sorted(set[str]().union(*known.values())), words(metrics), x)
    if band:
        groups = _seed_groups(named)
    else:
        groups = {label: [label] for label in named}
    colours = run_colours(groups)
    panels: Panels = {name: {} for name in names}
    lanes: list[Lane] = []
    for title, labels in groups.items():
        since = 0
        if not band:
            since = _own_steps_since(named[title], parents[title], by_uid)
        for name in names:
            having = {label: named[label] for label in labels if name in known[label]}
            curves, abandoned = _read_curves(having, named, name, x, tails)
            if curves or abandoned:
                one = trace_of_all(curves, smooth, since)
                panels[name][title] = replace(one, tails=[reduced(tail.x, tail.values) for tail in abandoned])
        if marks:
            for label in labels:
                with _reading(label, named):
                    lanes += filter(None, [read_lane(named[label], x, since, colours[title])])
    panels = {name: traces for name, traces in panels.items() if traces}
    if not panels:
        raise NotFoundError(f"there are no points to draw in {', '.join(map(repr, named)) or 'these runs'} yet")
    return _draw(panels, to_be_drawn(lanes), colours, x, log, smooth, left_out)


def run_colours(labels: Iterable[str]) -> dict[str, str]:
    labels = list(labels)
    if len(labels) <= FEW_RUNS:
        return {label: to_hex(mpl.colormaps["tab10"](index)) for index, label in enumerate(labels)}
    return dict(zip(labels, map(to_hex, mpl.colormaps["turbo"](np.linspace(0.03, 0.97, len(labels)))), strict=True))


def figure_format(path: StrPath) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise UsageError(f"cannot draw to {path}: the name must end in .png, .pdf or .svg")
    return suffix


def figure_bytes(figure: Figure, kind: str, dpi: int = 150) -> bytes:
    content = io.BytesIO()
    with mpl.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3 fonts.
        figure.savefig(content, format=kind, dpi=dpi)
    return content.getvalue()


def save_figure(figure: Figure, path: StrPath) -> None:
    """Write the figure atomically, in the format that the suffix names."""
    content = figure_bytes(figure, figure_format(path))
    write_output(Path(path), content)


def _labelled(runs: Run | Iterable[Run] | Mapping[str, Run]) -> dict[str, Run]:
    given: list[object]
    if isinstance(runs, Run | str):
        given = [runs]
    elif isinstance(runs, Mapping):
        given = list(runs.values())
    else:
        given = list(runs)
    if not given or not all(isinstance(run, Run) for run in given):
        raise UsageError("plot needs at least one run, and runs rather than names: milepost.open(ROOT)[NAME]")
    if isinstance(runs, Mapping):
        return {str(label): run for label, run in runs.items()}
    named = {run.name: run for run in given if isinstance(run, Run)}
    if len(named) < len(given):
        raise UsageError("two of these runs have the same name. Give them as a dict, whose keys label them")
    return named


def _reading(label: str, runs: Mapping[str, Run]) -> AbstractContextManager[None]:
    """One damaged run does not hide the others, but alone it is an error."""
    if len(runs) > 1:
        return passing_over_damage(label)
    return nullcontext()


def _choose(known: list[str], patterns: Sequence[str], x: str) -> tuple[list[str], list[str]]:
    """The metrics to draw, and those that there is no room for. One that is asked for by its name always has room."""
    if patterns:
        wanted = matching(known, patterns)
        best_first = by_interest(wanted)
        known = wanted
    else:
        if x not in AXES:  # It would be drawn against itself.
            known = [name for name in known if name != x.removeprefix(LOGGED)] or known
        wanted = interesting(known)
        best_first = wanted
    kept = {name for name in wanted if name in patterns}
    others = [name for name in best_first if name not in kept]
    kept.update(others[: max(MAX_PANELS - len(kept), 0)])
    unseen = [name for name in known if name not in kept]
    if unseen:
        logger.info(f"not drawn: {in_brief(unseen)}. Name metrics to see them")
    return [name for name in wanted if name in kept], [name for name in wanted if name not in kept]


def _read_curves(
    runs: Mapping[str, Run], among: Mapping[str, Run], name: str, x: str, tails: bool
) -> tuple[list[Curve], list[Curve]]:
    curves = []
    abandoned = []
    for label, run in runs.items():
        with _reading(label, among):
            curves.append(run.curve(name, x).placed())
            if tails:
                abandoned += tails_of(run, curves[-1])
    return [curve for curve in curves if len(curve)], [tail for tail in abandoned if len(tail)]


def _own_steps_since(run: Run, parent: Parent | None, by_uid: Mapping[str, list[Run]]) -> int:
    """A fork is drawn from where it branched, if its parent draws the history that they share."""
    if parent is not None:
        position = lineage.position_of(run._source.branch(), parent.step)
        for other in by_uid.get(parent.uid, ()):
            if lineage.on_branch(other._source.branch(), *position):
                return parent.step
    return 0


def _seed_groups(runs: Mapping[str, Run]) -> dict[str, list[str]]:
    """The labels of the runs that differ only in their seed, under a title."""
    configs = {label: run.config for label, run in runs.items()}
    groups = seed_groups(configs)
    if len(groups) == len(runs):
        problem = "a band needs at least two runs that differ only in their seed"
        if len(runs) > 1:
            problem += f", and these differ in {listed(differences_among(configs).settings)}"
        raise UsageError(problem)
    titled: dict[str, list[str]] = {}
    for labels in groups:
        title = labels[0]
        if len(labels) > 1:
            stem = os.path.commonprefix(labels)  # noqa: RUF071 These are names, not paths.
            is_telling = stem and sum(label.startswith(stem) for label in runs) == len(labels)
            shared = f"{stem}*" if is_telling else f"{title}, …"
            title = f"{shared} ({len(labels)} runs)"
        titled[title] = labels
    return titled


def _draw(
    panels: Panels,
    lanes: Sequence[Lane],
    colours: Mapping[str, str],
    x: str,
    log: bool | None,
    smooth: float | None,
    left_out: Sequence[str],
) -> Figure:
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    scale = 1.6 if len(panels) == 1 else 1
    width, height = (side * scale for side in _PANEL_INCHES)
    # Axes take about three quarters of a panel's height, and the ratios are those of the axes.
    above = []
    if lanes:
        above.append(_LANE_INCHES * line_count(lanes) + 0.04)
    figure = _ShownFigure(figsize=(width * columns, height * rows + sum(above)), layout="constrained")
    grid = figure.add_gridspec(rows + len(above), columns, height_ratios=[*above, *[0.75 * height] * rows])
    crosses = False
    guides = guided(lanes)
    for index, (name, traces) in enumerate(panels.items()):
        first = next(iter(figure.axes), None)
        axes = figure.add_subplot(grid[index + columns * len(above)], sharex=first)
        crosses |= draw_panel(axes, name, traces, colours, log)
        drawn = {colours[title] for title in traces}
        draw_guides(axes, guides, [lane for lane in lanes if lane.colour in drawn])
        if index + columns >= len(panels):
            axes.set_xlabel(_X_LABELS.get(x, x.removeprefix(LOGGED)), **LITERAL)
    if lanes:
        for column in range(columns):
            draw_lanes(figure.add_subplot(grid[column], sharex=figure.axes[0]), lanes)
    axis = figure.axes[0].xaxis
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=x in ("step", "images"), min_n_ticks=1))
    if axis.get_view_interval()[1] >= 1000:
        axis.set_major_formatter(EngFormatter(sep=""))
    entries: list[tuple[str, Artist]] = [
        (textwrap.fill(label, 60), Line2D([], [], color=colour, lw=2.5)) for label, colour in colours.items()
    ]
    if len(entries) > _MAX_NAMED:  # Their colours run through a scale, so evenly spaced ones still tell the order.
        every = math.ceil(len(entries) / (_MAX_NAMED - 1))
        entries = [*entries[::every], (f"1 in {every} of {len(entries)} named", Line2D([], [], lw=0))]
    font_size = 10 if len(entries) <= FEW_RUNS else 7.5
    _add_legend(figure, entries, "outside upper center", font_size)
    key = _key(panels, lanes, smooth, crosses)
    if left_out:
        key.append((textwrap.shorten(f"no room for {in_brief(left_out)}", 60, placeholder=" …"), Line2D([], [], lw=0)))
    _add_legend(figure, key, "outside lower center", 8.5)
    return figure


def _key(panels: Panels, lanes: Sequence[Lane], smooth: float | None, crosses: bool) -> list[tuple[str, Artist]]:
    """What each kind of line and mark in the figure means."""
    traces = [one for traces in panels.values() for one in traces.values()]
    entries = marks_key(lanes)
    trend = f"smoothed by {smooth:g}" if smooth else "local mean"
    if any(one.trend for one in traces):
        entries.append((f"faint: points; bold: {trend}", Line2D([], [], color="0.3", alpha=0.35, lw=0.9)))
    if any(one.envelope for one in traces):
        label = "mean and range"
        if smooth:
            label += f", {trend}"
        entries.append((label, Patch(color="0.3", alpha=0.2, lw=0)))
    if any(one.tails for one in traces):
        entries.append(("abandoned tail", Line2D([], [], color="0.3", **TAIL)))
    if crosses:
        entries.append(("not finite, or off the scale", Line2D([], [], color="0.3", **OFF_SCALE)))
    return entries


def _add_legend(figure: Figure, entries: Sequence[tuple[str, Artist]], place: Any, points: float) -> None:
    if not entries:
        return
    width, height = figure.get_size_inches()
    inches = [(0.062 + 0.0075 * min(len(label), 60)) * points for label, _ in entries]
    columns = len(entries)
    if sum(inches) > width:
        columns = max(1, int(width / max(inches)))
    figure.set_size_inches(width, height + 0.1 + 0.022 * points * math.ceil(len(entries) / columns))
    # The labels are set afterwards, because a legend leaves out any that starts with an underscore.
    handles = [handle for _, handle in entries]
    legend = figure.legend(handles, [" "] * len(handles), loc=place, ncols=columns, frameon=False, fontsize=points)
    for text, (label, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label.encode(errors="backslashreplace").decode(), **LITERAL)  # A folder's name is any bytes.
