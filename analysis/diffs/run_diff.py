"""How two runs differ: in config, in code, and from which step on in their curves and media."""

import difflib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from milepost.analysis.reading.run import Curve, PlacedCurves, Run
from milepost.core.store.plain_data.plain import ABSENT, differences
from milepost.core.store.plain_data.redaction import redact_data
from milepost.core.store.records import AttemptRecord
from milepost.core.store.volatile import is_volatile, volatile_patterns


class Parting(NamedTuple):
    """The first point at which one metric differs."""

    metric: str
    step: int
    a: float
    b: float
    difference: float  # b - a


def diff_runs(a: Run, b: Run) -> dict[str, Any]:
    """Plain data. Config and code are those of each run's newest attempt."""
    return {
        "config": diff_values(a.config, b.config),
        "code": _diff_code(a, b),
        "curves": _diff_curves(a, b),
        "media": _diff_media(a, b),
    }


def diff_values(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each dotted key that differs, with its value as `a` and as `b`. A side that lacks the key is left out."""
    found = []
    for key, old, new in differences(redact_data(a), redact_data(b)):  # Format 1 let more secrets through.
        entry = {"key": key, "a": old, "b": new}
        found.append({field: value for field, value in entry.items() if value is not ABSENT})
    return found


def _diff_code(a: Run, b: Run) -> dict[str, Any]:
    first = a.attempts[-1]
    second = b.attempts[-1]
    old = dict(first.code.get("sources", ()))
    new = dict(second.code.get("sources", ()))
    files = []
    for name in sorted(name for name in old | new if old.get(name) != new.get(name)):
        before = a._source.read_source(first, name) if name in old else b""
        after = b._source.read_source(second, name) if name in new else b""
        change = "changed"
        if name not in old:
            change = "only_b"
        elif name not in new:
            change = "only_a"
        text = None
        if before is not None and after is not None:
            text = "\n".join(difflib.unified_diff(_lines(before), _lines(after), f"a/{name}", f"b/{name}", lineterm=""))
        files.append({"file": name, "change": change, "diff": text})
    return {"files": files, "versions": diff_values(_versions(first), _versions(second))}


def _lines(content: bytes) -> list[str]:
    if not content:
        return []
    return content.decode(errors="replace").removesuffix("\n").split("\n")


def _versions(attempt: AttemptRecord) -> dict[str, Any]:
    versions = {"python": attempt.host.get("python_version")}
    for repository in attempt.code.get("repositories", [])[:1]:
        commit = str(repository.get("commit"))
        if repository.get("dirty"):
            commit += " (dirty)"
        versions["git commit"] = commit
    for line in attempt.code.get("dependencies", ()):
        package, _, version = str(line).partition("==")
        versions[package] = version
    return versions


def _diff_curves(a: Run, b: Run) -> dict[str, Any]:
    patterns = volatile_patterns([*a.attempts, *b.attempts])
    old = set(a.metrics)
    new = set(b.metrics)
    volatile = {name for name in old | new if is_volatile(name, patterns)}
    old -= volatile
    new -= volatile
    partings = []
    last_steps = []
    compared = 0
    uncompared = []
    of_a = PlacedCurves(a)
    of_b = PlacedCurves(b)
    for name in sorted(old & new):
        steps, first, second = _paired(of_a.curve(name), of_b.curve(name))
        if not len(steps):
            uncompared.append(name)
            continue
        compared += len(steps)
        last_steps.append(int(steps[-1]))
        differs = (first.view(np.int64) != second.view(np.int64)) & ~(np.isnan(first) & np.isnan(second))
        if differs.any():
            index = int(differs.argmax())
            one = float(first[index])
            other = float(second[index])
            partings.append(Parting(name, int(steps[index]), one, other, other - one))
    partings.sort(key=lambda parting: parting.step)
    return {
        "part_at": min((parting.step for parting in partings), default=None),
        "partings": [parting._asdict() for parting in partings],
        "points_compared": compared,
        "last_step_compared": max(last_steps, default=None),
        "only_a": sorted(old - new),
        "only_b": sorted(new - old),
        "no_shared_step": uncompared,
        "left_out": sorted(volatile),
    }


def _diff_media(a: Run, b: Run) -> dict[str, int | None]:
    """For each name that both logged in a step, the first such step at which the files differ, or None."""
    old = _digests(a)
    new = _digests(b)
    found: dict[str, int | None] = {}
    for name, step in sorted(old.keys() & new.keys()):
        if found.get(name) is None:
            found[name] = None if old[name, step] == new[name, step] else step
    return found


def _digests(run: Run) -> dict[tuple[str, int], list[str]]:
    digests = defaultdict(list)
    for name, series in run._source.media().items():
        for one in series:
            if one.digest:  # Stock Sacred keeps none.
                digests[name, one.drawn_at].append(one.digest)
    return digests


def _paired(a: Curve, b: Curve) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The steps that both logged, and each one's values there. Several points at one step pair up in order."""
    nth = np.arange(len(a)) - np.searchsorted(a.steps, a.steps)
    partner = np.searchsorted(b.steps, a.steps) + nth
    shared = partner < np.searchsorted(b.steps, a.steps, "right")
    return a.steps[shared], a.values[shared], b.values[partner[shared]]
