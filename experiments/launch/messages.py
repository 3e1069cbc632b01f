"""What a launch tells the user to type next."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from milepost.core.errors import listed
from milepost.core.run.opening.replayed import Replayed
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.plain import ABSENT, Difference
from milepost.core.store.plain_data.redaction import redact
from milepost.core.store.root import resolve_root
from milepost.experiments.launch.config_files import parse_value
from milepost.observers.outlets.mirrors import ChosenMirrors


def _script(*words: str) -> str:
    """This launch's program, with other words after `with`."""
    # As it was typed, since the `python` on the PATH may be another.
    program = sys.orig_argv[: max(len(sys.orig_argv) - len(sys.argv) + 1, 1)]
    return shlex.join([*program, "with", *words])


def _reference(root: Path, name: str) -> str:
    if os.path.abspath(root) == os.path.abspath(resolve_root()):
        return name
    return str(root / name)


def resume_command(root: Path, mirrors: ChosenMirrors, mongo_flag: str | None, name: str) -> str:
    """A database that the environment names is left to it, since its address may hold a password."""
    words = [f"resume={_reference(root, name)}"]
    if mongo_flag:
        words += ["-m", redact(mongo_flag)]
    if mirrors.restorer is not None:
        words += ["--bucket", str(mirrors.restorer.bucket)]
    return _script(*words)


def _typed(value: Any) -> str:
    if isinstance(value, str) and parse_value(value) == value:
        return value
    return repr(value)


def fork_command(root: Path, reference: str, changes: Sequence[Difference]) -> str:
    words = [f"fork={_reference(root, reference)}", "name=NEW_NAME"]
    removed_callbacks = set()
    for change in changes:
        if change.new is not ABSENT:
            words.append(f"{change.key}={_typed(change.new)}")
        elif "._target_" in change.key:
            removed_callbacks.add(".".join(change.key.split(".")[:3]))
    return _script(*words, *(f"{key}=None" for key in sorted(removed_callbacks)))


def repeated_rewind(name: str, rewind: str) -> str:
    return (
        f"run {name!r} was last rewound to {name}@{rewind}, so it stays on that branch and is not "
        "rewound again. To start from there once more, fork it."
    )


def outgrown(name: str, length: dict[str, int], command: str | None) -> str:
    end = " or ".join(f"trainer.{key}={count}" for key, count in length.items())
    return (
        f"run {name!r} has reached {end} and was extended "
        f"since, so this line changes nothing. To continue or change the run:\n  {command}"
    )


def replayed(replay: Replayed) -> str:
    words = f"The replay matches the record in all {replay.matched} points. It attached {len(replay.attached)} metrics"
    if replay.attached:
        words += f": {listed(replay.attached, 6)}"
    return words


def closing_words(folder: RunFolder, *, mirrored: bool, sampling: Sequence[str] | None) -> str:
    attempt = folder.attempts()[-1]
    name = shlex.quote(_reference(folder.path.parent, folder.name))
    result = attempt.result
    if isinstance(result, float):
        result = f"{result:.4g}"
    place = folder.path
    if place.is_relative_to(Path.cwd()):
        place = place.relative_to(Path.cwd())
    lines = [
        f"Run {folder.name!r} is complete at step {attempt.step}.",
        f"  result: {result}",
        f"  folder: {place}",
        "Next:",
        f"  milepost show {name}",
        f"  milepost plot {name}",
    ]
    if sampling is not None:
        lines.append(f"  milepost sample {name} {shlex.join([*sampling, '--out', 'samples.png'])}")
    if not mirrored:
        lines.append("  milepost sync mongodb://localhost/sacred    # or launch with -m; for Omniboard")
    return "\n".join(lines)
