"""The ways to name a checkpoint: `RUN`, `RUN@STEP`, `RUN@best`, or its path."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from milepost.core.errors import NotFoundError, UsageError
from milepost.core.store import lineage
from milepost.core.store.checkpoints.checkpoint_file import is_checkpoint_path
from milepost.core.store.files import local_path
from milepost.core.store.folder import RunFolder
from milepost.core.store.history.packed_run import PackedRun, is_packed
from milepost.core.store.records import Checkpoint, JournalId, Position, Retention
from milepost.core.store.retention import ranked, scores_of
from milepost.core.store.root import find_run
from milepost.core.store.source import RunSource

LATEST = "latest"
BEST = "best"


class Reference(NamedTuple):
    run: str
    selector: str  # `latest`, `best` or a step's digits.


def parse_step(text: str) -> int:
    """A step as people type it: `1500`, `1_500` or `1.5e3`."""
    if not re.fullmatch(r"[0-9]+(_[0-9]+)*(\.[0-9]+)?(e\+?[0-9]{1,2})?", text, re.IGNORECASE) or float(text) % 1:
        raise UsageError(f"{text!r:.80} is not a step")
    return int(float(text))


def parse_reference(text: str) -> Reference:
    run, at, selector = text.rpartition("@")
    if not at or os.path.exists(text) or os.sep in selector:
        return Reference(text, LATEST)
    if selector.lower() in (LATEST, BEST):
        return Reference(run, selector.lower())
    try:
        return Reference(run, str(parse_step(selector)))
    except UsageError:
        raise UsageError(f"{text!r:.200} names no checkpoint: write RUN, RUN@STEP, RUN@best or a path") from None


def split_range(text: str) -> tuple[str, str]:
    """The run and the steps of `RUN@FIRST..LAST`, `RUN@STEP` or `RUN`."""
    run, at, span = text.rpartition("@")
    if not at or os.sep in span:
        return text, ".."
    return run, span


def steps_of_range(run: RunFolder, span: str) -> tuple[int, int]:
    """The first and the last. A range may leave out either: the first is then 0, and the last the run's."""
    newest = run.newest_attempt()[0]
    # A run that has failed may have logged steps that it does not count as done.
    reached = max(run.step(), run.reader(JournalId(newest.number)).last_step or 0)
    start, dots, stop = span.partition("..")
    first = parse_step(start) if start or not dots else 0
    last = parse_step(stop) if stop else reached
    if not dots:
        last = first
    if not max(first, 1) <= last <= reached:
        raise UsageError(f"{run.name}@{span} is not a range within steps 1 to {reached}. Write RUN@FIRST..LAST")
    return first, last


def no_checkpoint_before(folder: RunFolder, first: int, saved: Sequence[int] = ()) -> NotFoundError:
    parent = folder.manifest().parent
    hint = ""
    if parent is not None and first <= parent.step:
        hint = f" Steps up to {parent.step} belong to its parent, {folder.name_now(parent) or parent.name!r}."
    elif saved and saved[0] >= first:
        hint = f" The first step that can be replayed is {saved[0] + 1}."
    return NotFoundError(f"run {folder.name!r} has no checkpoint before step {first} to start from.{hint}")


def select_checkpoint(run: RunSource, selector: str) -> Checkpoint:
    checkpoints = run.checkpoints()
    if not checkpoints:
        raise NotFoundError(f"run {run.name!r} has no checkpoint")
    if selector == LATEST:
        return checkpoints[-1]
    if selector == BEST:
        policy = Retention(**run.attempts()[-1].retention)
        if policy.best_metric is None:
            raise UsageError(f"run {run.name!r} does not say what is best: launch it with `best_metric` set")
        best = ranked(checkpoints, scores_of(run, policy.best_metric, checkpoints), policy.best_mode)
        if best:
            return best[0]
        raise NotFoundError(f"no checkpoint of run {run.name!r} has a finite {policy.best_metric!r} at its step")
    step = int(selector)
    nearest = sorted(checkpoints, key=lambda checkpoint: abs(checkpoint.step - step))[:3]
    if nearest[0].step != step:
        steps = ", ".join(str(step) for step in sorted(checkpoint.step for checkpoint in nearest))
        raise NotFoundError(f"run {run.name!r} has no checkpoint at step {step}. The nearest: {steps}")
    return nearest[0]


def find_checkpoint(root: Path, text: str) -> Path:
    """The file that a reference names."""
    path = local_path(text, "a checkpoint")
    if is_checkpoint_path(path):
        return path
    reference = parse_reference(text)
    if path.suffix.lower() in (".h5", ".pth", ".pt", ".safetensors") and not RunFolder(root / reference.run).exists():
        raise NotFoundError(f"there is no file {text}")
    return select_checkpoint(find_run(root, reference.run), reference.selector).path


def home_of(path: Path) -> tuple[RunFolder, Position] | None:
    """The run folder that a checkpoint lies in, and its position there."""
    for spelling in (Path(os.path.abspath(path)), path.resolve()):  # It may be a link to a checkpoint.
        folder = RunFolder(spelling.parent.parent)
        if not folder.exists():
            continue
        for checkpoint in folder.all_checkpoints():
            if checkpoint.path == spelling:
                return folder, checkpoint.position
    return None


def history_of(path: Path) -> tuple[RunFolder | PackedRun, Position] | None:
    """The run that led to a checkpoint: the folder that it lies in, or else the run that it carries."""
    home = home_of(path)
    if home is not None or not is_packed(path):
        return home
    packed = PackedRun(path)
    return packed, packed.position


def find_fork_point(root: Path, text: str) -> tuple[RunFolder | PackedRun, Position]:
    """As `find_position`, but an exported file will do too."""
    path = local_path(text, "a checkpoint")
    if path.suffix.lower() == ".h5" and not os.path.exists(path) and not RunFolder(root / text).exists():
        raise NotFoundError(f"there is no file {text}")
    return history_of(path) or find_position(root, text)


def find_position(root: Path, text: str) -> tuple[RunFolder, Position]:
    """The run and the step that a reference names. A step that the run has executed needs no checkpoint."""
    path = Path(os.path.abspath(local_path(text, "a checkpoint")))
    if is_checkpoint_path(path):
        home = home_of(path)
        if home is None:
            raise UsageError(
                f"{text} lies in no run folder. To start from its weights, use trainer.warm_start. "
                "A file that `milepost export RUN x.h5` wrote can be forked"
            )
        return home
    reference = parse_reference(text)
    folder = find_run(root, reference.run)
    if reference.selector.isdigit():
        step = int(reference.selector)
        if not any(checkpoint.step == step for checkpoint in folder.checkpoints()):
            if step > folder.step():
                raise NotFoundError(f"run {folder.name!r} has only reached step {folder.step()}, not {step}")
            return folder, lineage.position_of(folder.branch(), step)
    return folder, select_checkpoint(folder, reference.selector).position
