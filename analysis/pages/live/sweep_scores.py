"""The chart of a sweep's scores against one of its settings."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from milepost.analysis.figures.traces import LARGEST
from milepost.analysis.pages.live.charts import padded_range
from milepost.analysis.pages.live.screen import Screen
from milepost.analysis.pages.live.sweep_tree import Branch
from milepost.analysis.pages.rendering import encodable, shown
from milepost.analysis.sweeping.settings import Range, Setting, parse_setting
from milepost.core.errors import NotFoundError
from milepost.core.store.sweeps import Score, Sweep

_GREY = "#6b7482"
_LOG_SPAN = 10  # A grid whose values span this factor was most likely meant to be logarithmic.
_MAX_LABELLED = 8


class _Axis(NamedTuple):
    places: dict[str, float]  # By a value as it reaches the command.
    log: bool
    limits: tuple[float, float]
    labelled: bool  # Whether the ticks are the values themselves.


def scores_of(screen: Screen, setting: str) -> dict[str, Any]:
    """As sweeps.js draws it. A score that is off the scale is at the scale's bad end."""
    tree = screen.tree
    if tree is None or setting not in tree.sweep.settings:
        raise NotFoundError("the sweep no longer has this setting")
    sweep = tree.sweep
    tried = [trial.values[setting] for trial in sweep.trials]
    axis = _axis(parse_setting(setting, sweep.settings[setting]), tried)
    scored = [(branch, branch.score_at(screen.view.rung)) for branch in tree.branches]
    scored = [(branch, score) for branch, score in scored if score is not None or branch.trial.state == "failed"]
    heights, log = tree.on_scale([score for _, score in scored], screen.view.log)

    points = []
    lines = defaultdict(list)
    for (branch, score), y in zip(scored, heights.tolist(), strict=True):
        trial = branch.trial
        x = axis.places[trial.values[setting]]
        is_final = trial.state == "completed" or screen.view.rung is not None
        points.append(
            {
                "name": encodable(trial.name),
                "x": x,
                "y": y,
                "colour": screen.colours.get(trial.name, _GREY),
                "is_final": is_final,
                "is_best": trial == tree.best,
                "told": _told(branch, score, sweep),
            }
        )
        if score is not None and not math.isnan(y) and len(sweep.settings) > 1:
            others = tuple(value for name, value in sorted(trial.values.items()) if name != setting)
            lines[score.step, others].append((x, y))
    labels = None
    if axis.labelled:
        labels = [(x, encodable(shown(value))) for value, x in axis.places.items()]
    problems = []
    if not points:
        problems.append("No trial has a score yet.")
    return {
        "log": log,
        "x_log": axis.log,
        "x_range": axis.limits,
        "y_range": padded_range(heights[~np.isnan(heights)], log, margin=0.1),
        "is_blank": bool(np.isnan(heights).all()),
        "lower_is_better": sweep.mode == "min",
        "labels": labels,
        "points": points[::-1],  # The better ones are drawn over the worse.
        "lines": [sorted(line) for line in lines.values() if line[1:]],
        "problems": problems,
    }


def _axis(setting: Setting, tried: Sequence[str]) -> _Axis:
    """A later command may have changed the setting, so it need not hold all that was `tried`."""
    if isinstance(setting, Range):
        values = list(tried)
        ends = [setting.low, setting.high]
    else:
        values = [*setting, *tried]
        ends = []
    numbers = {value: _number(value) for value in values}
    places = np.array([*numbers.values(), *ends])
    if np.isnan(places).any():
        return _evenly_spaced(list(numbers))
    positive = places[places > 0].tolist()
    spans_much = len(positive) > 1 and max(positive) >= _LOG_SPAN * min(positive)
    log = setting.is_log if isinstance(setting, Range) else spans_much
    if log and len(positive) < len(places):  # Such as a weight decay of 0, 1e-4 and 1e-2.
        return _evenly_spaced(sorted(numbers, key=numbers.__getitem__))
    limits = padded_range(places, log, margin=0.1)
    return _Axis(numbers, log, limits, labelled=not ends and len(numbers) <= _MAX_LABELLED)


def _evenly_spaced(values: list[str]) -> _Axis:
    return _Axis({value: index for index, value in enumerate(values)}, False, (-0.5, max(len(values), 1) - 0.5), True)


def _number(text: str) -> float:
    """NaN if it is none that an axis can hold."""
    try:
        number = float(text)
    except ValueError:
        return math.nan
    if number == 0 or 1 / LARGEST <= abs(number) <= LARGEST:
        return number
    return math.nan


def _told(branch: Branch, score: Score | None, sweep: Sweep) -> list[tuple[str, str]]:
    rows = [(branch.trial.name, branch.trial.state), *branch.trial.values.items()]
    if score is not None:
        rows.append((sweep.metric, f"{score.value:.5g} at step {score.step:,}"))
    return [(encodable(name), encodable(shown(value))) for name, value in rows]
