"""What one launch asks for, and whether a stored run can grant it."""

import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain import ABSENT, Difference, differences
from milepost.core.store.records import Attempt, Position, Retention
from milepost.core.store.redaction import redact_command
from milepost.core.store.references import parse_reference


class RunIsLiveError(UsageError):
    """Another writer holds the run."""


def this_command() -> list[str]:
    return redact_command([Path(sys.executable).name, *sys.orig_argv[1:]])


def _fork_in_code(reference: str, changes: Sequence[Difference]) -> str:
    return f"milepost.start(NEW_NAME, fork={reference!r}, …). If it does not alter training, name it in `may_change`"


@dataclass(frozen=True)
class Launch:
    name: str
    root: Path
    config: dict[str, Any]
    experiment: str
    method: str | None = None
    free_keys: tuple[str, ...] = ()  # These keys, and all below them, may change on resume.
    # Keys at their defaults. One that an older run lacks was added to the code since, and is no change.
    default_keys: frozenset[str] = frozenset()
    # Values that follow from free keys and must stay the same all the same, such as the global batch.
    invariants: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda config: {}
    fork: str | None = None
    rewind: str | None = None  # A step's digits, or `best`.
    # Re-executes a run up to a step that has no checkpoint, and writes one to the path.
    reach: Callable[[RunFolder, Position, Path], None] | None = None
    save_every: int | None = None
    save_minutes: float | None = None
    retention: Retention = field(default_factory=Retention)
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    resume_command: str | None = field(default_factory=lambda: shlex.join(this_command()))
    fork_command: Callable[[str, Sequence[Difference]], str] = _fork_in_code


def is_under(key: str, prefixes: Iterable[str]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def config_changes(before: Attempt, launch: Launch) -> list[Difference]:
    changes = differences(before.config, launch.config)
    return [change for change in changes if change.old is not ABSENT or change.key not in launch.default_keys]


def steering_changes(before: Attempt, launch: Launch) -> list[Difference]:
    """The differences from an attempt's config that would alter training."""
    changes = [
        change
        for change in config_changes(before, launch)
        if not is_under(change.key, launch.free_keys)
        and not (change.new is ABSENT and is_under(change.key, before.free_keys))
    ]
    return changes + differences(launch.invariants(before.config), launch.invariants(launch.config))


def check_resumable(folder: RunFolder, launch: Launch) -> None:
    """Refuse a launch that would continue this run as something else."""
    manifest = folder.manifest()
    if manifest.method != launch.method:
        raise UsageError(f"run {folder.name!r} belongs to the experiment {manifest.experiment!r}. Choose another name.")
    parent = manifest.parent
    if launch.fork is not None and (
        parent is None
        or (launch.fork != parent.request and parse_reference(launch.fork) != (parent.name, str(parent.step)))
    ):
        origin = f"a fork of {parent.name}@{parent.step}" if parent else "no fork"
        raise UsageError(f"run {folder.name!r} exists and is {origin}, so the fork of {launch.fork} needs another name")
    if changes := steering_changes(folder.attempts()[-1], launch):
        listed = "; ".join(f"{change.key}={change.old!r}, not {change.new!r}" for change in changes)
        latest = [str(checkpoint.step) for checkpoint in folder.checkpoints()[-1:]]
        reference = "@".join([folder.name, *([launch.rewind] if launch.rewind else latest)])
        command = launch.fork_command(reference, changes)
        raise UsageError(f"run {folder.name!r} was started with {listed}. To change it, fork: {command}")


def is_new_rewind(attempts: Sequence[Attempt], rewind: str | None) -> bool:
    """False if the latest rewind asked for the same, as when a job is requeued: its branch then continues."""
    return rewind is not None and rewind != next((one.rewind for one in reversed(attempts) if one.rewind), None)
