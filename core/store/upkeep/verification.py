"""Checking every stored byte of a run."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from milepost.core.errors import DamageError, NotFoundError
from milepost.core.store import lineage
from milepost.core.store.artifacts import newest_versions
from milepost.core.store.checkpoints.checkpoint_file import read_meta, verify_checkpoint
from milepost.core.store.checkpoints.ema_snapshots import verify_snapshot
from milepost.core.store.folder import MANIFEST_NAME, RunFolder
from milepost.core.store.history.packed_run import PackedRun, is_packed
from milepost.core.store.journal.journal_reader import JournalReader
from milepost.core.store.record_files import lacks_checksum
from milepost.core.store.records import (
    COMPLETED,
    DEAD,
    RUNNING,
    Artifact,
    AttemptRecord,
    Checkpoint,
    Manifest,
    Position,
)

_MAX_NAMED = 10
# The fields of an attempt's record that change while it runs.
_PROGRESS = (
    *("status", "stopped", "step", "result", "fail_trace", "info", "inexact", "alerts", "incidents", "goes_back_to"),
    *("saved", "journal_rows", "artifact_count", "autosaves", "late_saves", "verdict", "evidence", "sound_step"),
)


def find_damage(folder: RunFolder) -> list[str]:
    """One message per fault, each of which names its file. The run may be live."""
    return list(dict.fromkeys(_find_damage(RunFolder(folder.path, warn=False))))


def find_checkpoint_damage(path: Path) -> list[str]:
    """The same for one checkpoint, which may be an exported run."""
    damage = damage_in(partial(verify_checkpoint, path))
    if damage or not is_packed(path):
        return damage
    run = PackedRun(path)
    return _holes(lineage.branch_holes(run.branch(), run.attempts()))


def damage_in(check: Callable[[], object]) -> list[str]:
    try:
        check()
    except (DamageError, OSError) as error:
        return [str(error)]
    return []


def _find_damage(folder: RunFolder) -> Iterator[str]:
    yield from damage_in(folder.manifest)
    yield from damage_in(folder.stored_labels)
    yield from damage_in(folder.branch) or missing_checkpoint(folder)
    attempts = []
    for number in sorted({one.attempt for one in folder.all_checkpoints()}.union(folder.attempt_numbers())):
        try:
            attempts.append(folder.read_attempt(number))
        except (DamageError, OSError) as error:
            yield str(error)
    intact: set[str] = set()
    for checkpoint in folder.all_checkpoints():
        with suppress(NotFoundError):
            damage = damage_in(partial(verify_run_checkpoint, checkpoint, intact))
            if checkpoint.path.exists():  # Else it was pruned just now.
                yield from damage
    for snapshot in folder.all_ema_snapshots():
        yield from damage_in(partial(verify_snapshot, snapshot))
    for journal in folder.journals():
        yield from journal_damage(folder.reader(journal))
    readable = [attempt for attempt in attempts if attempt is not None]
    for attempt in {attempt.code.get("digest"): attempt for attempt in readable}.values():
        yield from damage_in(partial(folder.sources_archive, attempt))
    for attempt in readable:
        yield from _holes(attempt.holes)
        index = folder.artifact_index(attempt)
        yield from index.damage
        for artifact in newest_versions(index.artifacts):
            yield from damage_in(partial(verify_artifact, folder, artifact))


def missing_checkpoint(folder: RunFolder) -> list[str]:
    """Retention never removes the checkpoint that a run ended with, nor its only one."""
    newest, _ = folder.newest_attempt()
    steps = [checkpoint.step for checkpoint in folder.checkpoints()]
    if not newest.saved or newest.status == RUNNING:
        return []
    if newest.status == COMPLETED and newest.step is not None and newest.step not in steps:
        return [f"{folder.checkpoint_path(Position(newest.number, newest.step))} is missing"]
    if not steps:
        return [f"{folder.path / 'checkpoints'} has lost every checkpoint that the run could resume from"]
    return []


def _holes(holes: Sequence[str]) -> list[str]:
    return [f"it lacks points that were lost before it was copied: {hole}" for hole in holes]


def verify_run_checkpoint(checkpoint: Checkpoint, intact: set[str] | None = None) -> None:
    """As `verify_checkpoint`, and check that it is the checkpoint that its name says."""
    verify_checkpoint(checkpoint.path, intact)
    meta = read_meta(checkpoint.path)
    if (meta.get("attempt"), meta.get("step")) != checkpoint.position:
        raise DamageError(
            f"{checkpoint.path} holds step {meta.get('step')} of attempt {meta.get('attempt')}, against its name"
        )
    if "journal_rows" not in meta:
        raise DamageError(f"{checkpoint.path} is not a run's checkpoint: it does not say how many points it covers")


def verify_artifact(folder: RunFolder, artifact: Artifact) -> None:
    folder.open_artifact(artifact).close()


def journal_damage(reader: JournalReader, first_block: int = 0) -> list[str]:
    for _ in reader.blocks(first_block, reader.open_rows):  # Frames were checked as they were read.
        pass
    return reader.damage


def records_without_checksum(folder: RunFolder) -> list[Path]:
    paths = [folder.path / MANIFEST_NAME]
    for number in folder.attempt_numbers():
        paths += [folder.record_path(number), folder.index_path(number)]
    return [path for path in paths if lacks_checksum(path)]


def altered_records(
    folder: RunFolder, manifest: Manifest, attempts: Sequence[AttemptRecord], artifacts: Sequence[Artifact]
) -> list[Path]:
    """The records without a checksum that are neither an earlier nor a later state of what a mirror was given."""
    altered = []
    if folder.manifest() != manifest:
        altered.append(folder.path / MANIFEST_NAME)
    for given in attempts:
        attempt = folder.read_attempt(given.number)
        if attempt is None:
            continue
        if not _leads_to(given, attempt) and not _leads_to(attempt, given):
            altered.append(folder.record_path(given.number))
        listed = [artifact for artifact in artifacts if artifact.attempt == given.number]
        pairs = zip(folder.artifact_index(attempt).artifacts, listed, strict=False)
        if any(repr(ours) != repr(theirs) for ours, theirs in pairs):  # NaN equals NaN there.
            altered.append(folder.index_path(given.number))
    return [path for path in altered if lacks_checksum(path)]


def refuse_altered(altered: Sequence[Path], mirror: object) -> None:
    if altered:
        raise DamageError(f"{altered[0]} has no checksum, and is not what {mirror} was given")


def refusal(damage: Sequence[str], run: str) -> str:
    """What a mirror says about the damage that it has met."""
    named = "; ".join(damage[:_MAX_NAMED])
    if len(damage) > _MAX_NAMED:
        named += f"; and {len(damage) - _MAX_NAMED} more"
    return (
        f"{named}. The mirror keeps what it had of that. To bring it back: milepost verify {shlex.quote(run)} --repair"
    )


def _leads_to(earlier: AttemptRecord, later: AttemptRecord) -> bool:
    changing = _PROGRESS if earlier.status in (RUNNING, DEAD) else ()
    before = earlier.to_record()
    after = later.to_record()
    return all(json.dumps(before[key]) == json.dumps(after[key]) for key in before if key not in changing)
