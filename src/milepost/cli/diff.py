"""The `diff` command: two runs or two checkpoints, side by side."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from milepost.cli.options import Json, Root, root_of
from milepost.cli.output import print_json, print_table, say
from milepost.core.errors import UsageError, listed
from milepost.core.store.checkpoints.holding import holding

_SIDE = "A run, or a checkpoint: RUN@STEP, RUN@latest, RUN@best or a path."
_MAX_LEFT_OUT = 6


def diff(
    context: typer.Context,
    a: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    b: Annotated[
        str | None, typer.Argument(metavar="B", help="The other one. It is not needed if A is a glob that matches two.")
    ] = None,
    root: Root = None,
    as_json: Json = False,
) -> None:
    """Compare two runs (config, code, where the curves part) or two checkpoints (tensor by tensor)."""
    from milepost.analysis.diffs.run_diff import diff_runs
    from milepost.analysis.reading.lookup import checkpoint_named, expand, expand_to_one, run_named
    from milepost.analysis.reading.runs import runs_at

    root = root_of(context, root)
    runs = runs_at(root)
    if b is None:
        sides = expand([a], runs, runs.location)
        if len(sides) != 2:
            raise UsageError(f"`milepost diff` needs A and B, or a glob that matches two runs, but got {listed(sides)}")
        a, b = sides
    else:
        a, b = (expand_to_one(side, runs, runs.location) for side in (a, b))
    kinds = {_kind(a), _kind(b)}
    found: dict[str, Any] = {"a": a, "b": b}
    if "checkpoint" not in kinds:
        found |= diff_runs(run_named(root, a), run_named(root, b))
    if "checkpoint" in kinds or kinds == {"export"}:
        paths = [context.with_resource(holding(partial(checkpoint_named, root, side))) for side in (a, b)]

        from milepost.analysis.diffs.checkpoint_diff import diff_checkpoints

        found |= diff_checkpoints(*paths)
    if as_json:
        print_json(found)
        return
    say(f"A is {a}, B is {b}.")
    _print_changes("Config", found["config"])
    if "code" in found:
        _print_code(found["code"])
        _print_curves(found["curves"])
        _print_media(found["media"])
    if "state" in found:
        _print_state(found["state"])
    _print_left_out([name for part in ("curves", "state") if part in found for name in found[part]["left_out"]])


def _kind(text: str) -> str:
    """`run`, `checkpoint`, or `export`, which is both."""
    from milepost.core.store.checkpoints.checkpoint_file import is_checkpoint_path
    from milepost.core.store.history.packed_run import is_packed
    from milepost.core.store.references import parse_reference

    path = Path(os.path.expanduser(text))
    if is_checkpoint_path(path):
        return "export" if is_packed(path) else "checkpoint"
    return "checkpoint" if parse_reference(text).run != text else "run"


def _print_changes(title: str, changes: Sequence[dict[str, Any]]) -> None:
    say()
    say(f"{title}:" if changes else f"{title}: the same.")
    if changes:
        rows = ((one["key"], *(repr(one[side]) if side in one else "(not set)" for side in "ab")) for one in changes)
        print_table(("key", "A", "B"), rows)


def _print_code(code: dict[str, Any]) -> None:
    _print_changes("Versions", code["versions"])
    say()
    say("Sources:" if code["files"] else "Sources: the same.")
    for file in code["files"]:
        if file["change"] != "changed":
            say(f"only in {file['change'][-1].upper()}: {file['file']}")
        elif not file["diff"]:
            say(f"{file['file']} differs{', but its text is not stored' if file['diff'] is None else ''}")
        else:
            for line in file["diff"].split("\n"):
                say(line.expandtabs(4))


def _print_curves(curves: dict[str, Any]) -> None:
    say()
    if curves["partings"]:
        say(f"Curves part at step {curves['part_at']}. Each metric's first difference:")
        print_table(
            ("metric", "step", "A", "B", "B - A"),
            (
                (one["metric"], one["step"], repr(one["a"]), repr(one["b"]), one["difference"])
                for one in curves["partings"]
            ),
        )
    elif curves["points_compared"]:
        say(f"Curves: the same in {curves['points_compared']} shared points, to step {curves['last_step_compared']}.")
    else:
        say("Curves: the runs have no point in common to compare.")
    for key, label in (("only_a", "only in A"), ("only_b", "only in B"), ("no_shared_step", "never at the same step")):
        if curves[key]:
            say(f"{label}: {', '.join(curves[key])}")


def _print_media(partings: dict[str, int | None]) -> None:
    if not partings:
        return
    rows = [(name, step) for name, step in partings.items() if step is not None]
    say()
    say("Media differ:" if rows else "Media: the same at their shared steps.")
    if rows:
        print_table(("media", "first at step"), rows)


def _print_state(state: dict[str, Any]) -> None:
    say()
    say(f"Tensors: {len(state['tensors'])} differ in value, {state['same_tensors']} are the same.")
    if state["tensors"]:
        print_table(
            ("key", "max abs", "RMS", "relative", "elements"),
            ((one["key"], one["max_abs"], one["rms"], one["relative"], _counts(one)) for one in state["tensors"]),
        )
    _print_changes("Shapes and dtypes", state["layouts"])
    _print_changes("Plain values", state["plain"])
    for side in "ab":
        for key in state[f"only_{side}"]:
            say(f"only in {side.upper()}: {key}")


def _print_left_out(names: Sequence[str]) -> None:
    if not names:
        return
    listed = ", ".join(names[:_MAX_LEFT_OUT])
    if len(names) > _MAX_LEFT_OUT:
        listed += f" and {len(names) - _MAX_LEFT_OUT} more, which --json lists"
    say()
    say(f"Left out (timings, pickles, unused generators): {listed}")


def _counts(tensor: dict[str, Any]) -> str:
    counts = f"{tensor['differing']} of {tensor['elements']}"
    return f"{counts}, {tensor['non_finite']} not finite" if tensor["non_finite"] else counts
