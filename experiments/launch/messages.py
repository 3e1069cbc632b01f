"""What a launch tells the user to type next."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from milepost.core.run.opening.launch import Launch
from milepost.core.store.folder import RunFolder, resolve_root
from milepost.core.store.plain_data.plain import ABSENT, Difference
from milepost.experiments.launch.config_files import parse_value


def _script(*words: str) -> str:
    """This launch's program, with other words after `with`."""
    # As it was typed, since the `python` on the PATH may be another.
    program = sys.orig_argv[: max(len(sys.orig_argv) - len(sys.argv) + 1, 1)]
    return shlex.join([*program, "with", *words])


def _reference(root: Path, name: str) -> str:
    return name if os.path.abspath(root) == os.path.abspath(resolve_root()) else str(root / name)


def resume_command(root: Path, name: str, mongo: str | None, bucket: str | None) -> str:
    flags = [*(["-m", mongo] if mongo else []), *(["--bucket", bucket] if bucket else [])]
    return _script(f"resume={_reference(root, name)}", *flags)


def _typed(value: Any) -> str:
    return value if isinstance(value, str) and parse_value(value) == value else repr(value)


def fork_command(root: Path, reference: str, changes: Sequence[Difference]) -> str:
    words = [f"{change.key}={_typed(change.new)}" for change in changes if change.new is not ABSENT]
    removed = {
        ".".join(change.key.split(".")[:3]) for change in changes if change.new is ABSENT and "._target_" in change.key
    }
    return _script(
        f"fork={_reference(root, reference)}", "name=NEW_NAME", *words, *(f"{key}=None" for key in sorted(removed))
    )


def repeated_rewind(launch: Launch) -> str:
    return (
        f"run {launch.name!r} was last rewound to {launch.name}@{launch.rewind}, so it stays on that branch and is not "
        "rewound again. To start from there once more, fork it."
    )


def outgrown(launch: Launch) -> str:
    return (
        f"run {launch.name!r} has reached trainer.max_iter={launch.config['trainer']['max_iter']} and was extended "
        f"since, so this line changes nothing. To continue or change the run:\n  {launch.resume_command}"
    )


def closing_words(folder: RunFolder, *, mirrored: bool, samples: bool) -> str:
    attempt = folder.attempts()[-1]
    name = shlex.quote(_reference(folder.path.parent, folder.name))
    result = f"{attempt.result:.4g}" if isinstance(attempt.result, float) else attempt.result
    commands = [f"milepost show {name}", f"milepost plot {name}"]
    commands += [f"milepost sample {name} --out samples.png"] if samples else []
    commands += [] if mirrored else ["milepost sync mongodb://localhost/sacred    # or launch with -m; for Omniboard"]
    place = folder.path.relative_to(Path.cwd()) if folder.path.is_relative_to(Path.cwd()) else folder.path
    lines = [f"Run {folder.name!r} is complete at step {attempt.step}.", f"  result: {result}", f"  folder: {place}"]
    return "\n".join([*lines, "Next:", *(f"  {command}" for command in commands)])
