"""Drawing one metric's panel."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from milepost.analysis.figures.traces import COUNTS, LARGEST, SCHEDULES, Trace, dotted, is_logarithmic
from milepost.core.store.journal.blocks import Floats

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # Names are users' text, in which $ is a dollar.
OFF_SCALE: dict[str, Any] = {"marker": "x", "linestyle": "none", "markersize": 5}
TAIL: dict[str, Any] = {"linestyle": (0, (2, 1.2)), "linewidth": 1.0, "zorder": 3.5}
FEW_RUNS = 10  # As many as there are distinct colours.


def draw_panel(
    axes: Axes, name: str, traces: Mapping[str, Trace], colours: Mapping[str, str], log: bool | None
) -> bool:
    """Returns whether any value was off the scale, and so drawn as a cross."""
    parts = [line.y for one in traces.values() for line in (one.points, *one.tails)]
    parts += [one.envelope.low for one in traces.values() if one.envelope]
    values = np.concatenate(parts)
    values = values[np.isfinite(values)]
    positive = values[values >= 1 / LARGEST]
    log = is_logarithmic(name, parts, log)
    if log:
        axes.set_yscale("log", nonpositive="mask")
        if positive.max() < 300 * positive.min():
            ticks_per_decade: tuple[int, ...] = (1, 2, 5)
            if positive.max() > 20 * positive.min():
                ticks_per_decade = (1, 3)
            axes.yaxis.set_major_locator(LogLocator(subs=ticks_per_decade))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=name in COUNTS))
        axes.ticklabel_format(axis="y", useOffset=False)
    lowest = 1 / LARGEST if log else -np.inf
    crosses = [
        _draw_trace(axes, name, one, colours[label], width, lowest)
        for (label, one), width in zip(traces.items(), _widths(name, len(traces)), strict=True)
    ]
    if name in COUNTS and not values.any():
        axes.set_ylim(-0.05, 1.05)
    axes.set_title(textwrap.fill(name, 44, max_lines=3), loc="left", fontsize=10.5, **LITERAL)
    axes.tick_params(labelsize=9)
    axes.grid(axis="y", color="0.92", linewidth=0.7)
    axes.spines[["top", "right"]].set_visible(False)
    return any(crosses)


def _widths(name: str, count: int) -> list[float]:
    if count > 1 and name.startswith(SCHEDULES):
        # Earlier runs are drawn wider, so that a schedule which two runs share still shows both colours.
        return list(np.linspace(2.8, 1.1, count))
    if count <= FEW_RUNS:
        return [1.3] * count
    return [0.7] * count


def _draw_trace(axes: Axes, name: str, trace: Trace, colour: str, width: float, lowest: float) -> bool:
    def on_scale(values: Floats) -> Floats:
        return np.where(values >= lowest, values, np.nan)

    x = trace.points.x
    y = on_scale(trace.points.y)
    style: dict[str, Any] = {"color": colour}
    if name.startswith("ct_schedule/"):
        style["drawstyle"] = "steps-post"
    has_dot = dotted(y)
    dots: dict[str, Any] = {}
    if has_dot.any():
        dots = {"marker": "o", "markersize": 3.2, "markevery": has_dot}
    if trace.trend is None:
        axes.plot(x, y, linewidth=width, alpha=1, **style, **dots)
    else:
        axes.plot(x, y, linewidth=0.7, alpha=min(0.27 * width, 0.35), **style, **dots)
        axes.plot(trace.trend.x, on_scale(trace.trend.y), color=colour, linewidth=width + 0.2, zorder=3)
    if trace.envelope is not None:
        places, low, high = trace.envelope
        axes.fill_between(places, on_scale(low), on_scale(high), color=colour, alpha=0.2, linewidth=0)
    off = [x[np.isnan(y)]]
    # Darker, since an exact resume draws its curve right under the tail.
    style["color"] = tuple(0.35 * part for part in to_rgb(colour))
    for tail in trace.tails:
        values = on_scale(tail.y)
        marker = "o" if len(values) == 1 else ""
        axes.plot(tail.x, values, marker=marker, markerfacecolor="white", **style, **TAIL)
        off.append(tail.x[np.isnan(values)])
    bad = np.concatenate(off)
    if len(bad):  # Along the top edge, since they have no height.
        top = axes.get_xaxis_transform()
        axes.plot(bad, np.ones(len(bad)), color=colour, transform=top, clip_on=False, **OFF_SCALE)
    return len(bad) > 0
