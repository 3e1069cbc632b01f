"""The report: one HTML file that needs no network and no script."""

import base64
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from milepost.analysis.figures.plots import figure_bytes, plot, run_colours
from milepost.analysis.pages.review import Picture, Review, pictures, review
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.summary import DAMAGE
from milepost.core.errors import UsageError
from milepost.core.store.files import write_output
from milepost.core.store.plain_data.plain import ABSENT, differences, flatten
from milepost.core.store.plain_data.redaction import redact, redact_data

MAX_COMPARED = 20
_MAX_TEXT = 300


def write_report(runs: Mapping[str, Run], path: Path, metrics: Sequence[str] = ()) -> list[Review]:
    """Write the report atomically, and return what it says about each run. The keys of `runs` label them."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"cannot write a report to {path}: the name must end in .html")
    reviews = _without_repeats([review(name, run) for name, run in runs.items()])
    readable = [one for one in reviews if one.summary.error is None]
    newest = {one.summary.name for one in sorted(readable, key=lambda one: one.summary.created or 0)[-MAX_COMPARED:]}
    compared = [one for one in readable if one.summary.name in newest]
    drawn = {name: run for name, run in runs.items() if name in newest}
    settings = differing_settings([redact_data(one.summary.config) for one in compared])
    # Runs of two methods have dozens of keys that the other lacks, which would bury the values that differ.
    partial = {key: row for key, row in settings.items() if len({repr(one) for one in row if one is not ABSENT}) == 1}
    has_points = any(len(run.curve(name)) for run in drawn.values() for name in run.metrics)
    page = _template().render(
        reviews=reviews,
        readable=readable,
        compared=compared,
        colours=run_colours(drawn),
        curves=figure_bytes(plot(drawn, metrics), "png") if has_points else b"",
        samples={name: series for name, run in drawn.items() if (series := _pictures_of(run))},
        settings={key: values for key, values in settings.items() if key not in partial},
        partial_settings=partial,
        family=family(readable),
        now=time.time(),
    )
    write_output(path, page.encode(errors="backslashreplace"))
    return reviews


def differing_settings(configs: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each config's value, or ABSENT, for the keys on which they disagree. The name is no setting."""
    keys = {change.key for config in configs[1:] for change in differences(configs[0], config)} - {"name"}
    flat = [flatten(config) for config in configs]
    return {key: [config.get(key, ABSENT) for config in flat] for key in sorted(keys)}


def family(reviews: Sequence[Review]) -> list[tuple[int, Review]]:
    """Each run with its depth, forks right after their parents."""
    known = {one.uid for one in reviews}
    waiting = sorted(reviews, key=lambda one: bool(one.parent and one.parent.uid in known))
    ordered: list[tuple[int, Review]] = []
    while waiting:
        stack = [(0, waiting.pop(0))]
        while stack:
            ordered.append(stack.pop())
            depth, parent = ordered[-1]
            stack += [(depth + 1, one) for one in reversed(waiting) if one.parent and one.parent.uid == parent.uid]
            waiting = [one for one in waiting if not (one.parent and one.parent.uid == parent.uid)]
    return ordered


def _without_repeats(reviews: list[Review]) -> list[Review]:
    """A fork has its parent's history, and so its findings, which are told once."""
    told = {one.uid: {(finding.kind, finding.step) for finding, _ in one.findings} for one in reviews}

    def own(one: Review) -> Review:
        if one.parent is None:
            return one
        shared = {(kind, step) for kind, step in told.get(one.parent.uid, ()) if step and step <= one.parent.step}
        return replace(one, findings=[pair for pair in one.findings if (pair[0].kind, pair[0].step) not in shared])

    return [own(one) for one in reviews]


def _pictures_of(run: Run) -> list[list[Picture]]:
    try:
        return pictures(run)
    except DAMAGE:
        return [[Picture("the list of artifacts", 0, b"")]]


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else "—" if value is ABSENT else json.dumps(value, ensure_ascii=False)
    text = redact(text)
    return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}…"


def _date(seconds: float | None) -> str:
    try:
        return "" if seconds is None else time.strftime("%Y-%m-%d %H:%M", time.gmtime(seconds))
    except (OverflowError, OSError, TypeError, ValueError):
        return str(seconds)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        shown=_shown,
        date=_date,
        brief=lambda value: "" if value is None else f"{value:.5g}" if isinstance(value, float) else _shown(value),
        count=lambda value: f"{value:,}" if isinstance(value, int) else "",
        png=lambda content: f"data:image/png;base64,{base64.b64encode(content).decode()}",
    )
    return environment.from_string(files("milepost.analysis.pages").joinpath("report.html.jinja").read_text("utf-8"))
