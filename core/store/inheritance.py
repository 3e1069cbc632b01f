"""Copying a branch's history into a fork, so that the fork needs nothing from its parent afterwards."""

from dataclasses import replace
from typing import Any

from milepost.core.store import lineage
from milepost.core.store.artifacts import store_artifact
from milepost.core.store.ema_snapshots import inherit_ema_snapshots
from milepost.core.store.files import write_file
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal_writer import write_journal
from milepost.core.store.packed_run import PackedRun
from milepost.core.store.records import DEAD, INTERRUPTED, RUNNING, Position

Forkable = RunFolder | PackedRun


def fork_config(parent: Forkable, position: Position) -> dict[str, Any]:
    """Cadences and `max_iter` as the parent has them now, unless the step is from before its own fork."""
    if isinstance(parent, PackedRun):
        return parent.fork_config
    attempts = parent.attempts()
    return next((one for one in attempts if one.inherited_from and one.number == position.attempt), attempts[-1]).config


def inherit(parent: Forkable, end: Position, fork: RunFolder) -> None:
    """Copy the attempts, points and artifacts that lead to `end`. Attempts keep their numbers."""
    attempts = {attempt.number: attempt for attempt in parent.attempts()}
    segments = parent.branch(end)
    for journal, segment in lineage.branch_journals(segments, parent.journals()):
        fork.journal_path(journal).mkdir(parents=True, exist_ok=True)
        blocks = parent.blocks(journal) if isinstance(parent, PackedRun) else parent.reader(journal).blocks()
        write_journal(fork.journal_path(journal), (block.until(segment.last) for block in blocks))
    for segment in segments:
        attempt = attempts[segment.attempt]
        if (archive := parent.sources_archive(attempt)) is not None:
            (fork.path / "sources").mkdir(exist_ok=True)
            write_file(fork.sources_path(attempt.code["digest"]), archive)
        fork.write_attempt(
            replace(
                attempt,
                inherited_from=attempt.inherited_from or parent.name,
                status=INTERRUPTED if attempt.status in (RUNNING, DEAD) else attempt.status,
                step=segment.last,
                rewind=None,
            )
        )
    if isinstance(parent, RunFolder):
        inherit_ema_snapshots(parent, end, fork)
    for artifact in lineage.branch_artifacts(segments, parent.all_artifacts()):
        store_artifact(
            fork,
            Position(artifact.attempt, artifact.step),
            artifact.name,
            parent.read_artifact(artifact) if isinstance(parent, PackedRun) else parent.inside(artifact.file),
            kind=artifact.kind,
            content_type=artifact.content_type,
            metadata=artifact.metadata,
        )
