"""Whether a stored run can grant a launch, and whether that launch has anything left to do."""

import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from milepost.core.errors import DamageError, UsageError
from milepost.core.run.launch import MEASURES, Launch
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.plain_data.plain import ABSENT, Difference, differences, to_format_1
from milepost.core.store.plain_data.redaction import HIDDEN, redact_data
from milepost.core.store.records import COMPLETED, AttemptRecord, Checkpoint, Parent
from milepost.core.store.references import parse_reference
from milepost.core.store.root import find_run

_NAME_KEYS = ("name", "run_name", "exp_name")  # Where scripts keep the name that they give to `start`.


class NameTakenError(UsageError):
    """A run cannot be made under this name."""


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
    measures = differences(before.meta.get(MEASURES, {}), launch.meta.get(MEASURES, {}))
    changes += [change for change in measures if change.old is not ABSENT and change.new is not ABSENT]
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


def resumable_attempts(folder: RunFolder, launch: Launch) -> list[AttemptRecord]:
    """The run's attempts. A launch that would continue it as something else is refused."""
    if launch.must_be_new:
        raise NameTakenError(f"there is a run {folder.name!r} already")
    manifest = folder.manifest()
    if manifest.method != launch.method or not (launch.has_state or launch.may_count):
        raise UsageError(f"run {folder.name!r} belongs to the experiment {manifest.experiment!r}. Choose another name.")
    parent = manifest.parent
    if launch.fork is not None and not _is_forked_at(parent, launch.fork, launch.root):
        origin = "no fork" if parent is None else f"a fork of {parent.name}@{parent.step}"
        raise UsageError(f"run {folder.name!r} exists and is {origin}, so the fork of {launch.fork} needs another name")
    attempts = folder.attempts()
    last = attempts[-1]
    changes = [one for one in steering_changes(last, launch) if not _follows_renaming(one, folder)]
    if changes and launch.has_state:  # Without one, a config is only a description.
        listed = "; ".join(f"{change.key}={change.old!r}, not {change.new!r}" for change in changes)
        advice = f"fork: {launch.fork_command(_where_it_continues(folder, launch), changes)}"
        if last.loopless and not folder.checkpoints():
            advice = "choose another name, or list it in `may_change`"
        raise UsageError(
            f"run {folder.name!r} was started with {listed}. To change it, {advice}",
            keys=[change.key for change in changes],
        )
    return attempts


def _is_forked_at(parent: Parent | None, reference: str, root: Path) -> bool:
    if parent is None:
        return False
    run, selector = parse_reference(reference)
    if reference == parent.request or (run, selector) == (parent.name, str(parent.step)):
        return True
    if selector not in (str(parent.step), parse_reference(parent.request).selector):
        return False
    try:
        return find_run(root, run).manifest().uid == parent.uid  # It has been renamed.
    except (UsageError, DamageError):
        return False


def _follows_renaming(change: Difference, folder: RunFolder) -> bool:
    """Whether this key holds the run's name, and did so when the run began under another."""
    if change.key not in _NAME_KEYS or change.new != folder.name:
        return False
    first = next(attempt for attempt in folder.attempts() if attempt.inherited_from is None)
    return bool(first.config.get(change.key) == folder.manifest().name)


def _where_it_continues(folder: RunFolder, launch: Launch) -> str:
    if launch.rewind is not None:
        return f"{folder.name}@{launch.rewind}"
    checkpoints = folder.checkpoints()
    if not checkpoints:
        return folder.name
    return f"{folder.name}@{checkpoints[-1].step}"


def is_new_rewind(attempts: Sequence[AttemptRecord], rewind: str | None) -> bool:
    """False if the latest rewind asked for the same, as when a job is requeued: its branch then continues."""
    earlier = [attempt.rewind for attempt in attempts if attempt.rewind is not None]
    return rewind is not None and rewind not in earlier[-1:]


def finished_at(folder: RunFolder, attempts: Sequence[AttemptRecord], launch: Launch) -> Checkpoint | None:
    """The run's last checkpoint, if the run is complete there and the launch's settings ask for nothing new."""
    if not folder.exists():
        return None
    last = attempts[-1]
    if last.status != COMPLETED or is_new_rewind(attempts, launch.rewind):
        return None
    checkpoints = lineage.branch_checkpoints(lineage.branch(attempts), folder.all_checkpoints())
    if not checkpoints or checkpoints[-1].step != last.step or last.retention != dataclasses.asdict(launch.retention):
        return None
    for change in config_changes(last, launch):
        if change.key == launch.name_key or _follows_renaming(change, folder):
            continue
        # A shorter length is the line that began a run which has been extended since.
        if change.key != launch.length_key or change.new is None or change.new > checkpoints[-1].step:
            return None
    return checkpoints[-1]
