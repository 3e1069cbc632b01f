"""What one launch asks for, and whether a stored run can grant it."""

import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.plain import ABSENT, Difference, differences, to_format_1
from milepost.core.store.plain_data.redaction import HIDDEN, redact_command, redact_data
from milepost.core.store.records import AttemptRecord, Position, Retention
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
    # What `config` was made from, for the comparison with a run that stored its objects as text.
    given_config: Any = field(default=None, repr=False)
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


def config_changes(before: AttemptRecord, launch: Launch) -> list[Difference]:
    """The differences from an attempt's config. A secret is never one."""
    return min(_changes_by_form(before, launch), key=len)


def steering_changes(before: AttemptRecord, launch: Launch) -> list[Difference]:
    """The differences from an attempt's config that would alter training."""

    def steers(change: Difference) -> bool:
        was_free = change.new is ABSENT and is_under(change.key, before.free_keys)
        return not was_free and not is_under(change.key, launch.free_keys)

    changes = min((list(filter(steers, changes)) for changes in _changes_by_form(before, launch)), key=len)
    return changes + differences(launch.invariants(before.config), launch.invariants(launch.config))


def _changes_by_form(before: AttemptRecord, launch: Launch) -> list[list[Difference]]:
    """The differences for each form that the attempt may have stored its config in. The right form has the fewest."""
    stored = redact_data(before.config)  # Format 1 holds secrets that are hidden now.
    forms = [launch.config]
    if launch.given_config is not None and differences(stored, launch.config):
        with suppress(UsageError):  # Too large in that form, so that no run has it.
            former = to_format_1(launch.given_config, "the config")
            if isinstance(former, dict):
                forms.append(former)
    return [[change for change in differences(stored, form) if _counts(change, launch)] for form in forms]


def _counts(change: Difference, launch: Launch) -> bool:
    if change.old is ABSENT and change.key in launch.default_keys:
        return False
    return not _same_but_for_secrets(change.old, change.new)


def _same_but_for_secrets(old: Any, new: Any) -> bool:
    """A secret may be set in one launch and unset in the next, and a list of them may grow."""
    if _is_hidden(old) or _is_hidden(new):
        return True
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same_but_for_secrets, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_same_but_for_secrets(change.old, change.new) for change in differences(old, new))
    if isinstance(old, str) and isinstance(new, str) and old.partition("=")[2] == HIDDEN:
        return new.startswith(old)  # Of `password=x host=db`, format 1 kept only `password=***`.
    return not differences({"": old}, {"": new})


def _is_hidden(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_hidden, value))
    return bool(value == HIDDEN)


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
        raise UsageError(
            f"run {folder.name!r} was started with {listed}. To change it, fork: {command}",
            keys=[change.key for change in changes],
        )


def is_new_rewind(attempts: Sequence[AttemptRecord], rewind: str | None) -> bool:
    """False if the latest rewind asked for the same, as when a job is requeued: its branch then continues."""
    return rewind is not None and rewind != next((one.rewind for one in reversed(attempts) if one.rewind), None)
