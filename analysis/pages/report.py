"""The report: the parts of the live page as one HTML file, which needs no network and no script."""

import base64
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from milepost.analysis.figures.plots import figure_bytes, plot, run_colours
from milepost.analysis.pages.census import Line, divide
from milepost.analysis.pages.gallery import Picture, picture_of, read_media, text_of
from milepost.analysis.pages.history import History, family
from milepost.analysis.pages.rendering import render
from milepost.analysis.pages.review import Review, review
from milepost.analysis.pages.table import differing_settings, metric_names, table_of
from milepost.analysis.reading.media import MediaItem
from milepost.analysis.reading.metrics import matching
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.summary import DAMAGE, Summary, passing_over_damage, summarize
from milepost.core.errors import UsageError
from milepost.core.store.files import write_output

MAX_DRAWN = 100
MAX_COMPARED = 20  # In media and in config, where each run takes a row or a column.
_MAX_COLUMNS = 8
_MAX_SERIES = 6
_MAX_ITEMS = 5
_MAX_PLAIN_LINES = 10
_PICTURE_PIXELS = 720


class Report(NamedTuple):
    reviews: list[Review]
    others: list[Line]  # Of the runs that it had no room to look into.


def write_report(runs: Mapping[str, Run], path: Path, metrics: Sequence[str] = ()) -> Report:
    """Write the report atomically, and return what it says about each run. The keys of `runs` label them."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"cannot write a report to {path}: the name must end in .html")
    reviewed, others = divide(runs)
    reviews = _without_repeats([review(summarize(name, run)) for name, run in reviewed.items()])
    summaries = [one.summary for one in reviews]
    readable = [one for one in summaries if one.error is None]
    compared = _newest(readable, MAX_COMPARED)
    drawn = {one.name: one.run for one in _newest(readable, MAX_DRAWN)}
    curves = None
    panels = []
    columns = None
    if any(len(one.run.curve(name)) for one in readable if one.name in drawn for name in one.metrics):
        figure = plot(drawn, metrics)
        curves = _as_address(Picture(figure_bytes(figure, "png"), "image/png"))
        panels = list(filter(None, (axes.get_title("left") for axes in figure.axes)))
        if metrics:
            columns = matching(metric_names(readable), metrics)[:_MAX_COLUMNS]
    if len(compared) == 1:
        settings = list(compared[0].leaves)
    else:
        settings = differing_settings(compared)
    page = render(
        "report.html",
        reviews=reviews,
        others=others,
        statuses=Counter([one.status for one in summaries] + [one.status for one in others]).most_common(),
        table=table_of(summaries, columns, differing_settings(readable)),
        readable=readable,
        compared=compared,
        settings=settings,
        colours=run_colours(drawn),
        curves=curves,
        panels=panels,
        media=_media_of({one.name: one.run for one in compared}),
        picture_address=_picture_address,
        text_of=text_of,
        family=family(_worth_a_line([one.history for one in reviews if one.history])),
        now=time.time(),
        zone=time.strftime("%Z"),
    )
    write_output(path, page.encode())
    return Report(reviews, others)


def _newest(runs: list[Summary], count: int) -> list[Summary]:
    """In the order that they have."""
    newest = set(sorted(runs, key=lambda one: one.created or 0)[-count:])
    return [one for one in runs if one in newest]


def _worth_a_line(histories: list[History]) -> list[History]:
    """Of many runs, those that were resumed, forked or alerted about. The others' lines are all alike."""
    if len(histories) <= _MAX_PLAIN_LINES:
        return histories
    parents = {one.parent.uid for one in histories if one.parent}
    return [
        one
        for one in histories
        if len(one.spans) > 1 or one.parent or one.uid in parents or one.spans[0].attempt.alerts
    ]


def _without_repeats(reviews: list[Review]) -> list[Review]:
    """A fork has its parent's history, and so its findings, which are told once."""
    told = {one.history.uid: {(found.kind, found.step) for found, _ in one.findings} for one in reviews if one.history}

    def own(one: Review) -> Review:
        if one.history is None or one.history.parent is None:
            return one
        parent = one.history.parent
        shared = {(kind, step) for kind, step in told.get(parent.uid, ()) if step and step <= parent.step}
        return replace(one, findings=[pair for pair in one.findings if (pair[0].kind, pair[0].step) not in shared])

    return [own(one) for one in reviews]


def _media_of(runs: Mapping[str, Run]) -> dict[str, dict[str, list[MediaItem]]]:
    """By the media's name and then by run: evenly spaced items of each run's first few names."""
    chosen: dict[str, dict[str, list[MediaItem]]] = defaultdict(dict)
    for label, run in runs.items():
        with passing_over_damage(label):
            for name, items in list(read_media(run).items())[:_MAX_SERIES]:
                places = np.unique(np.linspace(0, len(items) - 1, _MAX_ITEMS).round().astype(int))
                chosen[name][label] = [items[place] for place in places]
    return chosen


def _picture_address(item: MediaItem) -> str | None:
    try:
        return _as_address(picture_of(item, _PICTURE_PIXELS))
    except DAMAGE:
        return None


def _as_address(picture: Picture) -> str:
    return f"data:{picture.content_type};base64,{base64.b64encode(picture.content).decode()}"
