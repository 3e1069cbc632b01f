"""The commands that tell about runs: `ls` and `show`."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from milepost.cli.options import Json, Root, over_many_runs, root_of
from milepost.cli.output import brief, local_time, print_json, print_table, say, shortened, warn
from milepost.core.errors import UsageError

_MAX_LISTED = 12
_DEFAULT_COLUMNS = ("status", "step", "verdict", "result", "experiment", "created", "tags")
_WHOLE_COLUMNS = ("name", "parent", "status", "step", "verdict")  # People copy names, and the others are short.
_RELATIONS = {"self": " (this run)", "missing": " (not in this root)"}


def _repeatable(*names: str, metavar: str, meaning: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=f"{meaning} May be repeated.")


def ls(
    context: typer.Context,
    patterns: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Names or globs ('lr-*'). Default: every run.")
    ] = None,
    tags: Annotated[list[str] | None, _repeatable("--tag", metavar="TAG", meaning="Only runs with this tag.")] = None,
    statuses: Annotated[
        list[str] | None,
        _repeatable(
            "--status", metavar="STATUS", meaning="Only runs that are running, completed, interrupted, failed or dead."
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        _repeatable(
            "--where",
            metavar="KEY=VALUE",
            meaning="Only runs with this value in a column. Also != < <= > >=, as in 'lr>1e-4' or 'loss:min<0.3'.",
        ),
    ] = None,
    sort: Annotated[
        list[str] | None, _repeatable("--sort", metavar="COLUMN", meaning="Sort by this; -COLUMN descends.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        _repeatable(
            "--columns",
            metavar="A,B,...",
            meaning="What follows the name: status, step, verdict, result, experiment, created, attempts, incidents, "
            "tags, project, group, notes, parent, config keys, and metrics as METRIC (the last value), "
            "METRIC:min or METRIC:max.",
        ),
    ] = None,
    root: Root = None,
    as_json: Json = False,
) -> None:
    """List the runs, oldest first."""
    from milepost.analysis.reading.runs import runs_at
    from milepost.analysis.reading.selection import Selection, parse_conditions
    from milepost.analysis.reading.summary import FIELDS, TEXT_LABELS, summarize
    from milepost.analysis.reading.tables import rows_of

    over_many_runs(context)
    if patterns and len(patterns) == 1 and patterns[0].lower().endswith(".h5") and os.path.isfile(patterns[0]):
        root, patterns = patterns[0], None  # An exported file.
    wanted = tuple(map(str.upper, _parts(statuses)))
    selection = Selection(tuple(patterns or ()), tuple(tags or ()), wanted, parse_conditions(where or ()))
    runs = runs_at(root_of(context, root))
    every = dict(runs.items())
    for pattern in selection.names:
        if pattern not in every and ("/" in pattern or os.path.isdir(pattern)):
            raise UsageError(f"{pattern} is no run's name. To list the runs there, put --root before it")
    selection.check_names(every, runs.location)
    named = [summarize(name, run) for name, run in every.items() if selection.takes_name(name)]
    selection.check_keys(named)
    taken = list(filter(selection.takes, named)) if selection.reads_records else named
    rare = [field for field in ("incidents", *TEXT_LABELS) if any(getattr(run, field) for run in taken)]
    usual = [*_DEFAULT_COLUMNS, *rare]
    shown = list(dict.fromkeys(["name", *(_parts(columns) or (FIELDS if as_json else usual))]))
    rows = rows_of(taken, shown, _parts(sort))
    if as_json:
        print_json(rows)
    elif rows:
        cells = [_cells(column, [row[column] for row in rows]) for column in shown]
        print_table(shown, zip(*cells, strict=True), whole=_WHOLE_COLUMNS)
    else:
        say(f"No run in {runs.location} matches." if every else f"There are no runs in {runs.location} yet.")
    for run in named:
        if run.error:
            warn(f"warning: cannot read run {run.name!r}: {run.error}")


def _parts(options: list[str] | None) -> list[str]:
    return [part.strip() for option in options or () for part in option.split(",") if part.strip()]


def _cells(column: str, values: list[Any]) -> list[Any]:
    if column in _WHOLE_COLUMNS:
        return values
    if column == "created":
        return list(map(local_time, values))
    texts = list(map(", ".join if column == "tags" else brief, values))
    short = {text: shortened(text) for text in set(texts)}
    return [short[text] for text in texts]


def show(
    context: typer.Context,
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's name or folder.")],
    root: Root = None,
    as_json: Json = False,
) -> None:
    """Show a run's attempts, incidents, lineage, checkpoints, last values and config."""
    from milepost.analysis.reading.family import family_tree
    from milepost.analysis.reading.lookup import run_named, runs_beside
    from milepost.analysis.reading.summary import describe
    from milepost.core.store.plain_data.plain import flatten

    found = run_named(root_of(context, root), run)
    facts = describe(found)
    facts["lineage"] = family_tree(found, runs_beside(root_of(context, root), found))
    if as_json:
        return print_json(facts)
    print_table(("", ""), (row for row in _overview(facts) if row[1] not in (None, "")), header=False)
    _section(
        ("attempt", "status", "from", "to", "started", "host", "strategies", "verdict"),
        map(_attempt_row, facts["attempts"]),
    )
    _show_grounds(facts["attempts"])
    if trace := facts["attempts"][-1]["fail_trace"]:
        say()
        for line in "\n".join(part.rstrip("\n") for part in trace).split("\n")[-_MAX_LISTED:]:
            say(line)
    _show_incidents(facts["incidents"])
    _show_alerts([alert for alert in facts["alerts"] if alert["kind"] != "incident"])
    if len(facts["lineage"]) > 1:
        _section(("lineage",), ([_family_line(node)] for node in facts["lineage"]))
    _show_checkpoints(facts["checkpoints"], facts["best_metric"])
    _section(
        ("metric", "last", "step", "points"),
        ((name, one["last"], one["step"], one["points"]) for name, one in facts["metrics"].items()),
    )
    _section(
        ("media", "kind", "step", "count"),
        ((name, one["kind"], one["step"], one["count"]) for name, one in facts["media"].items()),
    )
    _section(
        ("config", "value"),
        ((key, json.dumps(value, ensure_ascii=False)) for key, value in flatten(facts["config"]).items()),
    )


def _section(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    if rows := list(rows):
        say()
        print_table(columns, rows)


def _show_grounds(attempts: list[dict[str, Any]]) -> None:
    """Below the table, since evidence is a sentence or two."""
    from milepost.core.store.verdicts import grounds

    lines = []
    for attempt in attempts:
        words = grounds(attempt["evidence"], attempt["inexact"])
        if words:
            lines.append(f"attempt {attempt['number']}: {words}")
    if lines:
        say()
    for line in lines:
        say(line)


def _show_incidents(incidents: list[dict[str, Any]]) -> None:
    listed = incidents[-_MAX_LISTED:]
    _section(("step", "incident", "what happened"), ((one["step"], one["kind"], one["text"]) for one in listed))
    if len(listed) < len(incidents):
        say(f"and {len(incidents) - len(listed)} earlier ones, which --json lists")


def _show_alerts(alerts: list[dict[str, Any]]) -> None:
    rows = []
    for alert in alerts[-_MAX_LISTED:]:
        words = f"{alert['title']}: {alert['text']}" if alert["title"] else alert["text"]
        rows.append((local_time(alert["time"]), alert["step"], alert["level"], " ".join(words.split())))
    _section(("time", "step", "level", "alert"), rows)
    if len(rows) < len(alerts):
        say(f"and {len(alerts) - len(rows)} earlier ones, which --json lists")


def _family_line(node: dict[str, Any]) -> str:
    branch = "   " * (node["depth"] - 1) + "+- " if node["depth"] else ""
    forked = "" if node["step"] is None else f", from step {node['step']}"
    return f"{branch}{node['name']}{forked}{_RELATIONS.get(node['relation'], '')}"


def _show_checkpoints(checkpoints: list[dict[str, Any]], best_metric: str | None) -> None:
    recent = len(checkpoints) - _MAX_LISTED
    listed = [one for index, one in enumerate(checkpoints) if index >= recent or one["pinned"] or one["best"]]
    scored = [best_metric] if best_metric else []
    _section(
        ("checkpoint", *scored, "marks", "file"),
        (
            (
                one["step"],
                *(one["score"] for _ in scored),
                ", ".join(mark for mark in ("best", "pinned") if one[mark]),
                one["path"],
            )
            for one in listed
        ),
    )
    if len(listed) < len(checkpoints):
        say(f"and {len(checkpoints) - len(listed)} earlier ones, which --json lists")


def _overview(facts: dict[str, Any]) -> Iterable[tuple[str, Any]]:
    yield from ((key, facts[key]) for key in ("name", "experiment", "status", "step", "verdict", "result"))
    yield from ((key, facts[key]) for key in ("project", "group"))
    yield "tags", ", ".join(facts["tags"])
    for number, line in enumerate((facts["notes"] or "").splitlines()):
        yield "" if number else "notes", line
    if parent := facts["parent"]:
        yield "forked from", f"{parent['name']}@{parent['step']}"
    for role, origin in facts["inputs"].items():
        yield from ((role if key == "source" else f"{role} {key}", value) for key, value in origin.items())
    if artifacts := facts["artifacts"]:
        yield "artifacts", f"{len(artifacts)}, the newest {artifacts[-1]}"


def _attempt_row(attempt: dict[str, Any]) -> tuple[Any, ...]:
    origin = attempt["inherited_from"]
    return (
        f"{attempt['number']} (of {origin})" if origin else attempt["number"],
        "WENT BACK" if attempt["went_back"] else attempt["status"],
        attempt["from_step"],
        attempt["to_step"],
        local_time(attempt["started"]),
        attempt["host"],
        ", ".join(attempt["strategies"]),
        attempt["verdict"],
    )
