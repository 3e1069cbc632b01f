"""Copying a branch's history into a fork, so that the fork needs nothing from its parent afterwards."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from milepost.core.errors import DamageError
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.artifacts import ArtifactWriter, EncodedMedium
from milepost.core.store.checkpoints.ema_snapshots import verify_snapshot
from milepost.core.store.files import copy_path
from milepost.core.store.folder import RunFolder
from milepost.core.store.history.packed_run import PackedRun
from milepost.core.store.journal.journal_writer import write_journal
from milepost.core.store.media import branch_media
from milepost.core.store.plain_data.redaction import redact_command, redact_data
from milepost.core.store.records import DEAD, INTERRUPTED, RUNNING, Artifact, AttemptRecord, Position

Forkable = RunFolder | PackedRun


def fork_config(parent: Forkable, position: Position) -> dict[str, Any]:
    """Cadences and `max_iter` as the parent has them now, unless the step is from before its own fork."""
    if isinstance(parent, PackedRun):
        return parent.fork_config
    attempts = parent.attempts()
    for attempt in attempts:
        if attempt.inherited_from and attempt.number == position.attempt:
            return attempt.config
    return attempts[-1].config


def inherit(parent: Forkable, end: Position, fork: RunFolder) -> None:
    """Copy the attempts, points and artifacts that lead to `end`. Attempts keep their numbers."""
    parent = without_warnings(parent)
    attempts = {attempt.number: attempt for attempt in parent.attempts()}
    segments = lineage.branch(list(attempts.values()), end)
    for journal, segment in lineage.branch_journals(segments, parent.journals()):
        fork.journal_path(journal).mkdir(parents=True, exist_ok=True)
        write_journal(fork.journal_path(journal), (block.until(segment.last) for block in parent.blocks(journal)))
    writers = {number: ArtifactWriter(fork.attempt_path(number), number) for number in attempts}
    media = defaultdict(list)
    for artifact in listed_artifacts(parent, segments):
        if artifact.is_medium:
            media[artifact.attempt].append(artifact)
        else:
            with leaving_out_damage():
                _copy_artifact(parent, artifact, writers[artifact.attempt])
    for number, own in media.items():
        writers[number].add_media(_read_media(parent, own))
    archives = intact_archives(parent, [attempts[segment.attempt] for segment in segments])
    for segment in segments:
        attempt = record_for_copy(parent, attempts[segment.attempt], segment, archives, end)
        if "digest" in attempt.code and not fork.sources_path(attempt.code["digest"]).exists():
            fork.write_sources(attempt, archives[attempt.code["digest"]])
        if attempt.status in (RUNNING, DEAD):
            attempt = replace(attempt, status=INTERRUPTED)
        fork.write_attempt(
            replace(
                attempt,
                inherited_from=attempt.inherited_from or parent.name,
                step=segment.last,
                rewind=None,
                artifact_count=writers[attempt.number].count,
            )
        )
    if isinstance(parent, RunFolder):
        _copy_snapshots(parent, end, fork)


def _copy_snapshots(parent: RunFolder, end: Position, fork: RunFolder) -> None:
    for snapshot in parent.ema_snapshots(end):
        with leaving_out_damage():
            verify_snapshot(snapshot)
            fork.ema_snapshots_path.mkdir(exist_ok=True)
            copy_path(snapshot.path, fork.ema_snapshot_path(snapshot.position))


def _copy_artifact(parent: Forkable, artifact: Artifact, writer: ArtifactWriter) -> None:
    if isinstance(parent, RunFolder):
        content = parent.open_artifact(artifact)  # A resource can be a whole data set.
    else:
        content = io.BytesIO(parent.read_artifact(artifact))
    with content:
        details: dict[str, Any] = {key: vars(artifact)[key] for key in ("kind", "content_type", "metadata")}
        writer.add(artifact.step, artifact.name, content, **details)


def _read_media(parent: Forkable, media: Sequence[Artifact]) -> Iterator[EncodedMedium]:
    for one in media:
        with leaving_out_damage():
            yield EncodedMedium(one.step, one.name, one.kind, one.metadata or {}, parent.read_artifact(one))


def without_warnings(run: Forkable) -> Forkable:
    """A copy names only the damage that it suffers from, and by notices, which no filter hides."""
    if isinstance(run, RunFolder):
        return RunFolder(run.path, warn=False)
    return run


@contextmanager
def leaving_out_damage() -> Iterator[None]:
    """For what a copy can do without: a spoilt picture must not keep anyone from their weights."""
    try:
        yield
    except DamageError as error:
        logger.warning(f"left out of the copy: {error}")


def listed_artifacts(run: Forkable, segments: Sequence[lineage.Segment]) -> list[Artifact]:
    """The branch's artifacts and media, as far as their index is intact."""
    numbers = {segment.attempt for segment in segments}
    for attempt in run.attempts():
        if isinstance(run, RunFolder) and attempt.number in numbers:
            for message in run.artifact_index(attempt).damage:
                logger.warning(f"left out of the copy: {message}")
    artifacts = run.all_artifacts()
    return lineage.branch_artifacts(segments, artifacts) + branch_media(segments, artifacts)


def intact_archives(run: Forkable, attempts: Sequence[AttemptRecord]) -> dict[str, bytes]:
    """The code of these attempts, by its digest."""
    archives = {}
    for digest, attempt in {attempt.code.get("digest", ""): attempt for attempt in attempts}.items():
        with leaving_out_damage():
            archive = run.sources_archive(attempt)
            if archive is not None:
                archives[digest] = archive
    return archives


def record_for_copy(
    run: Forkable, attempt: AttemptRecord, segment: lineage.Segment, archives: dict[str, bytes], end: Position
) -> AttemptRecord:
    """An attempt's record for a fork or an export. Damage shows as points are read, so copy those first."""
    holes = list(attempt.holes)
    if isinstance(run, RunFolder):
        for journal in run.journals_of(segment.attempt):
            reader = run.reader(journal)
            if reader.lost_from <= segment.last:
                holes += [message.replace(str(run.path), run.name) for message in reader.damage]
    for hole in holes:
        logger.warning(f"the copy's curves will lack points: {hole}")
    code = dict(attempt.code)
    if code.get("digest") not in archives:
        code.pop("digest", None)
    # Format 1 let more secrets through, and they must not travel on.
    shown = {key: redact_data(vars(attempt)[key]) for key in ("config", "result", "info", "meta")}
    command = redact_command(attempt.command)
    # Also those of its tail, which the resume did not raise again.
    alerts = [alert for alert in attempt.alerts if alert.step <= end.step and alert.kind != "failure"]
    incidents = [incident for incident in attempt.incidents if incident.step <= end.step]
    attempt = replace(attempt, alerts=alerts, incidents=incidents, goes_back_to=None)
    return replace(attempt, **shown, command=command, code=code, holes=holes, journal_rows=0, autosaves=[])
