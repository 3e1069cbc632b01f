"""Removing checkpoints from a bucket. That this machine lacks one is never a reason."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from milepost.core.errors import MilepostError
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder, checkpoints_named
from milepost.core.store.journal.journal_reader import OPEN_NAME
from milepost.core.store.records import AttemptRecord, Checkpoint, Position, Retention
from milepost.core.store.retention import expendable, late_saves_of
from milepost.core.store.root import own_run_names
from milepost.core.store.upkeep.garbage import UNNEEDED, Garbage, retention_for
from milepost.core.store.upkeep.known_mirrors import known_mirrors, noted_removals
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import (
    ConflictError,
    Entry,
    Index,
    checkpoints_in,
    history_of,
    index_key,
    needed_in,
    parts_of,
    parts_of_all,
    read_index,
    relative,
    unneeded_in,
)
from milepost.observers.outlets.bucket.local_files import PINS, progress_of
from milepost.observers.outlets.bucket.remote_copy import is_intact_in

_PINS = f"{PINS}/"


def not_retained(
    folder: RunFolder,
    attempts: Sequence[AttemptRecord],
    policy: Retention,
    held: Mapping[Checkpoint, Entry],
    pinned: set[Position],
) -> list[Checkpoint]:
    """Retention for checkpoints that need not be on this machine. `held` has them all."""
    spared = pinned | late_saves_of(attempts)
    return expendable(folder, attempts, policy, held, spared, lambda one: held[one].finite)


def pinned_in(folder: RunFolder, index: Index) -> set[Position]:
    files = index.files()
    pinned = [f"{path.removeprefix(_PINS)}.h5" for path in files if path.startswith(_PINS)]
    if not pinned:
        return set()
    held = checkpoints_in(folder, files)
    return {one.position for one in checkpoints_named(folder.checkpoints_path, pinned) if one in held}


def collect(
    bucket: Bucket, path: Path, keep_last: int | None, *, abandoned: bool, apply: bool, going: Collection[Path]
) -> list[Garbage]:
    """`milepost gc` for the bucket's copy of a run. `going` is what it removes from the folder. Nothing is sent."""
    folder = RunFolder(path, warn=False)
    index = read_index(bucket, folder.name)
    if index is None:
        return []
    attempts = folder.attempts()
    if index.is_ahead_of(folder, history_of(attempts), bucket) or _has_more_points(index, folder):
        command = shlex.join(["milepost", "sync", str(bucket), "--root", str(path.parent), "--fetch", index.name])
        raise ConflictError(f"it has more of the run than this machine. To get that: {command}")
    files = index.files()
    held = checkpoints_in(folder, files)

    noted = noted_removals(path)
    reasons = {one: "removed here" for one in held if one.position in noted or one.path in going}
    for one in not_retained(folder, attempts, retention_for(folder, keep_last), held, set()):
        reasons[one] = "not retained"
    if abandoned:
        kept = set(lineage.branch_checkpoints(lineage.branch(attempts), held))
        reasons.update({one: "abandoned" for one in held if one not in kept})
    # What stays here stays there too, or the next update would only send it again.
    unwanted = [one for one in reasons if one.path in going or not one.path.exists()]

    pinned_elsewhere = pinned_in(folder, index) - folder.pinned()
    for one in unwanted:
        if one.position in pinned_elsewhere:
            logger.info(f"{one.path.name} stays in {bucket}, where it is pinned")
    removable = dispensable(bucket, index, folder, unwanted, verify=apply)
    gone = set(parts_of_all({relative(folder, one.path) for one in removable}, files))
    sizes: Counter[str] = Counter()  # By checkpoint.
    for part in gone:
        sizes[part.split("/")[1]] += _size_of(files[part])
    garbage = [Garbage(one.path, sizes[one.path.name], reasons[one]) for one in removable]
    for tensor in unneeded_in({part: entry for part, entry in files.items() if part not in gone}):
        garbage.append(Garbage(folder.inside(tensor), _size_of(files[tensor]), UNNEEDED))
    if apply:
        remove(bucket, index, folder, removable)
    return garbage


def dispensable(
    bucket: Bucket, index: Index, folder: RunFolder, unwanted: Collection[Checkpoint], *, verify: bool
) -> list[Checkpoint]:
    """Those that are not pinned, and that neither a resume nor a fork needs on a machine that has only the bucket."""
    pinned = folder.pinned() | pinned_in(folder, index)
    spare = {one for one in unwanted if one.position not in pinned}
    # The bucket may not have heard of a rewind yet, and then a resume from it takes another branch.
    attempts = [attempt for attempt in folder.attempts() if str(attempt.number) in index.history]
    held = checkpoints_in(folder, index.files())
    for one in reversed(lineage.branch_checkpoints(lineage.branch(attempts), held)):
        spare.discard(one)
        if not spare:
            return []
        if held[one].finite and (not verify or _is_intact(bucket, index, relative(folder, one.path))):
            break
    awaited = _fork_points(bucket, index.uid, folder.path.parent)
    return sorted((one for one in spare if one.step not in awaited), key=lambda one: one.path)


def remove(bucket: Bucket, index: Index, folder: RunFolder, checkpoints: Collection[Checkpoint]) -> Index:
    """Also removes the pieces that an interrupted upload or removal has left. Returns the new index."""
    files = index.files()
    paths = parts_of_all({relative(folder, one.path) for one in checkpoints}, files)
    # Listed before the commit: whoever is still uploading one of these will fail to commit, and start over.
    present = bucket.keys_under(f"{index.name}/data")
    if not paths and present <= index.keys():
        return index
    index = index.commit(bucket, dict.fromkeys(paths), index.history)
    bucket.remove(present - index.keys())
    return index


def _has_more_points(index: Index, folder: RunFolder) -> bool:
    """A score that only the bucket has may make any checkpoint the best."""
    journals = {path: entry for path, entry in index.files().items() if Path(path).name == OPEN_NAME}
    return any(progress_of(folder.inside(path)) < entry.progress for path, entry in journals.items())


def _size_of(entry: Entry) -> int:
    return sum(piece.size for piece in entry.pieces)


def _is_intact(bucket: Bucket, index: Index, unit: str) -> bool:
    """A checkpoint was verified before it was sent, so its pieces' checksums are enough."""
    files = index.files()
    parts = parts_of(unit, files)
    for path in (*parts, *sorted(needed_in(files, parts))):
        if not is_intact_in(bucket, index, path):
            logger.warning(f"{bucket}/{index.name}/{path} is damaged, so the checkpoint before it stays")
            return False
    return True


def _fork_points(bucket: Bucket, uid: str, root: Path) -> set[int]:
    """The steps at which the forks in `root` start that are on their way to the bucket, but not yet in it.

    Once a fork is there, it has a checkpoint of its own.
    """
    steps = set()
    for name in own_run_names(root):
        parent = None
        with suppress(MilepostError, OSError):  # Another run's trouble is not this one's.
            parent = RunFolder(root / name).manifest().parent
        if parent is None or parent.uid != uid:
            continue
        if str(bucket) in known_mirrors(root / name) and bucket.read(index_key(name)) is None:
            steps.add(parent.step)
    return steps
