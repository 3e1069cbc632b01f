"""Bringing back the damaged parts of a run folder from a mirror's copy."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from milepost.core.errors import DamageError
from milepost.core.store.artifacts import encode_index, joined, newest_versions
from milepost.core.store.checkpoints.ema_snapshots import verify_snapshot
from milepost.core.store.files import md5_of, write_file, writing
from milepost.core.store.folder import LABELS_NAME, MANIFEST_NAME, RunFolder
from milepost.core.store.journal.blocks import Block
from milepost.core.store.journal.journal_reader import JournalReader
from milepost.core.store.journal.journal_writer import write_journal
from milepost.core.store.journal.mending import mend
from milepost.core.store.labels import LabelLog
from milepost.core.store.record_files import write_record
from milepost.core.store.records import Artifact, AttemptRecord, Checkpoint, JournalId, Manifest
from milepost.core.store.upkeep.verification import (
    altered_records,
    damage_in,
    journal_damage,
    missing_checkpoint,
    verify_artifact,
    verify_run_checkpoint,
)


class Spare(Protocol):
    """A mirror's copy of a run. It verifies what it gives, and raises DamageError for what it has lost too."""

    def manifest(self) -> Manifest: ...
    def attempts(self) -> list[AttemptRecord]: ...
    def stored_labels(self) -> LabelLog | None: ...
    def all_artifacts(self) -> list[Artifact]: ...
    def read_artifact(self, artifact: Artifact) -> bytes: ...
    def sources_archive(self, attempt: AttemptRecord) -> bytes | None: ...
    def checkpoints(self) -> list[Checkpoint]: ...
    def journals(self) -> list[JournalId]: ...
    def blocks(self, journal: JournalId) -> Iterable[Block]: ...

    def fetch_checkpoint(self, checkpoint: Checkpoint) -> bool:
        """Put a good copy in the place of a checkpoint or an EMA snapshot, if there is one."""


def repair(path: Path, spare: Spare) -> Iterator[Path]:
    """Replace what is damaged wherever that makes it whole, and yield each such file.

    The caller holds the run's lock, and has asked `is_same_run`.
    """
    folder = RunFolder(path, warn=False)
    with writing(path):
        yield from _repair_records(folder, spare)
        yield from _repair_labels(folder, spare)
        for attempt in folder.attempts():
            yield from _repair_artifacts(folder, attempt, spare)
            with suppress(DamageError):
                archive = damage_in(partial(folder.sources_archive, attempt)) and spare.sources_archive(attempt)
                if archive:
                    folder.write_sources(attempt, archive)
                    yield folder.sources_path(attempt.code["digest"])
        for journal in set(folder.journals()) & set(spare.journals()):
            with suppress(DamageError):
                if journal_damage(folder.reader(journal)):
                    yield from _repair_journal(folder.reader(journal), spare.blocks(journal))
    checks: list[tuple[Checkpoint, Callable[[Checkpoint], None]]]
    verify_sharing = partial(verify_run_checkpoint, intact=set())
    checks = [(one, verify_sharing) for one in folder.all_checkpoints()]
    checks += [(one, verify_snapshot) for one in folder.all_ema_snapshots()]
    for checkpoint, verify in checks:
        if damage_in(partial(verify, checkpoint)) and spare.fetch_checkpoint(checkpoint):
            yield checkpoint.path
    if missing_checkpoint(folder):
        for theirs in spare.checkpoints()[-1:]:
            checkpoint = Checkpoint(*theirs.position, folder.checkpoint_path(theirs.position))
            if not checkpoint.path.exists() and spare.fetch_checkpoint(checkpoint):
                yield checkpoint.path


def is_same_run(folder: RunFolder, spare: Spare) -> bool:
    """By whichever records are intact: one must agree, and none may disagree."""
    agreements = []
    with suppress(DamageError, FileNotFoundError):
        agreements.append(folder.manifest().uid == spare.manifest().uid)
    for theirs in spare.attempts():
        with suppress(DamageError):
            ours = folder.read_attempt(theirs.number)
            if ours is not None:
                agreements.append(ours.started == theirs.started)
    return bool(agreements) and all(agreements)


def _repair_records(folder: RunFolder, spare: Spare) -> Iterator[Path]:
    # An attempt that only the mirror has is no damage: the run went on elsewhere.
    newest = max([*folder.attempt_numbers(), *(one.attempt for one in folder.all_checkpoints())], default=0)
    attempts = [attempt for attempt in spare.attempts() if attempt.number <= newest]
    manifest = spare.manifest()
    artifacts = spare.all_artifacts()

    def restore_manifest() -> Path:
        write_record(folder.path / MANIFEST_NAME, manifest.to_record())
        return folder.path / MANIFEST_NAME

    def restore_attempt(attempt: AttemptRecord) -> Path:
        path = folder.record_path(attempt.number)
        path.parent.mkdir(parents=True, exist_ok=True)
        _keep_aside(path)
        folder.write_attempt(attempt)
        return path

    if damage_in(folder.manifest):
        yield restore_manifest()
    for attempt in attempts:
        if not folder.record_path(attempt.number).exists() or damage_in(partial(folder.read_attempt, attempt.number)):
            yield restore_attempt(attempt)
    altered = altered_records(folder, manifest, attempts, artifacts)
    if folder.path / MANIFEST_NAME in altered:
        yield restore_manifest()
    for attempt in attempts:
        if folder.record_path(attempt.number) in altered:
            yield restore_attempt(attempt)
        given = [artifact for artifact in artifacts if artifact.attempt == attempt.number]
        yield from _repair_index(folder, attempt.number, given, folder.index_path(attempt.number) in altered)


def _repair_labels(folder: RunFolder, spare: Spare) -> Iterator[Path]:
    if not damage_in(folder.stored_labels):
        return
    with suppress(DamageError):
        labels = spare.stored_labels()
        if labels is not None:
            _keep_aside(folder.path / LABELS_NAME)
            folder.write_labels(labels)
            yield folder.path / LABELS_NAME


def _repair_index(folder: RunFolder, number: int, given: list[Artifact], is_altered: bool) -> Iterator[Path]:
    attempt = folder.read_attempt(number)
    assert attempt is not None
    index = folder.artifact_index(attempt)
    if is_altered and not index.damage:
        artifacts = given + index.artifacts[len(given) :]
    else:
        artifacts = joined(given, index.artifacts)
        if len(artifacts) == len(index.artifacts) or len(artifacts) < attempt.artifact_count:
            return
    _keep_aside(folder.index_path(number))
    write_file(folder.index_path(number), encode_index(artifacts))
    yield folder.index_path(number)


def _repair_artifacts(folder: RunFolder, attempt: AttemptRecord, spare: Spare) -> Iterator[Path]:
    for artifact in newest_versions(folder.artifact_index(attempt).artifacts):
        if damage_in(partial(verify_artifact, folder, artifact)):
            with suppress(DamageError):
                content = spare.read_artifact(artifact)
                if md5_of(content) == artifact.digest:  # The mirror may have an earlier version.
                    path = folder.inside(artifact.file)
                    path.parent.mkdir(exist_ok=True)
                    write_file(path, content)
                    yield path


def _repair_journal(reader: JournalReader, copies: Iterable[Block]) -> Iterator[Path]:
    blocks = mend(reader, copies)
    if blocks is None:
        return
    paths = (reader.sealed_path, reader.open_path)
    damaged = [path for path in paths if any(str(path) in message for message in reader.damage)]
    for path in damaged:
        _keep_aside(path)
    write_journal(reader.open_path.parent, blocks)
    yield from damaged


def _keep_aside(path: Path) -> None:
    """A mirror may be a few seconds behind, so a damaged file can hold something that no other does."""
    with suppress(FileNotFoundError):
        shutil.copyfile(path, path.with_name(f".{path.name}.damaged"))
