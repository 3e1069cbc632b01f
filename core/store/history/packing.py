"""Turns a run's branch into the arrays that an exported checkpoint carries. packed_run.py reads them."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import IO, NamedTuple

import numpy as np
import xxhash

from milepost.core.errors import DamageError
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.files import md5_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.history.inheritance import (
    Forkable,
    fork_config,
    intact_archives,
    leaving_out_damage,
    listed_artifacts,
    record_for_copy,
    without_warnings,
)
from milepost.core.store.history.packed_run import PACK_FORMAT, Columns
from milepost.core.store.journal.blocks import Points
from milepost.core.store.plain_data.redaction import redact_data
from milepost.core.store.records import DEAD, INTERRUPTED, RUNNING, Artifact, AttemptRecord, JournalId, Position
from milepost.core.store.source import CurveReader

MAX_ARTIFACT_BYTES = 256 * 2**20

Place = tuple[str, ...]


class PackedArray(NamedTuple):
    value: np.ndarray
    places: list[Place]  # Its paths in the HDF5 file.


class _Arrays:
    """Numbers arrays, and keeps equal ones once: most metrics share their steps and times."""

    def __init__(self, first: int) -> None:
        self.kept: list[PackedArray] = []
        self._first = first
        self._known: dict[tuple[str, int], int] = {}

    def add(self, value: np.ndarray | bytes, *place: str) -> int:
        if isinstance(value, bytes):
            value = np.frombuffer(value, np.uint8)
        array = np.ascontiguousarray(value)
        index = self._known.setdefault((array.dtype.str, xxhash.xxh3_128_intdigest(array.data)), len(self.kept))
        if index == len(self.kept):
            self.kept.append(PackedArray(array, []))
        self.kept[index].places.append(place)
        return self._first + index

    def add_columns(self, points: Points, *place: str) -> Columns:
        steps = self.add(points.steps, *place, "steps")
        values = self.add(points.values, *place, "values")
        times = self.add(points.times, *place, "times")
        at = None if points.at is None else self.add(points.at, *place, "at")
        return Columns(steps, values, times, at)


def pack_branch(run: Forkable, end: Position, first: int, spool: IO[bytes]) -> list[PackedArray]:
    """All that leads to `end`, as arrays numbered from `first`. The last is the record, which names the others.

    The media may not fit in memory, so their array is mapped from `spool`, an empty file.
    """
    run = without_warnings(run)
    arrays = _Arrays(first)
    segments = run.branch(end)
    journals = lineage.branch_journals(segments, run.journals())
    metrics: dict[JournalId, dict[str, Columns]] = {journal: {} for journal, _ in journals}
    reader = CurveReader(run)
    for name in sorted({name for journal in metrics for name in run.names_in(journal)}):
        pieces = []
        for journal, segment in journals:
            points = lineage.cut(reader.points_in(journal, name), 0, segment.last)
            if len(points.steps):
                label = f"{journal.attempt:04d} {journal.side}".strip()
                metrics[journal][name] = arrays.add_columns(points, "run", "journals", label, name)
                pieces.append((points, segment))
        if pieces:
            curve = lineage.join(pieces)
            arrays.add_columns(Points(curve.drawn_at, curve.values, curve.times), "curves", *name.split("/"))

    by_number = {attempt.number: attempt for attempt in run.attempts()}
    archives = intact_archives(run, [by_number[segment.attempt] for segment in segments])
    files = {f"sources/{key}.zip": arrays.add(data, "run", "sources", f"{key}.zip") for key, data in archives.items()}
    listed = listed_artifacts(run, segments)
    artifacts = []
    for artifact in _affordable(run, [one for one in listed if not one.is_medium]):
        with leaving_out_damage():
            content = run.read_artifact(artifact)
            files[artifact.file] = arrays.add(content, "run", f"{artifact.kind}s", artifact.name)
            artifacts.append(replace(artifact, digest=md5_of(content)))  # A live run may have added it again.
    spans = _join_media(run, [one for one in listed if one.is_medium], spool)
    if spans:
        joined = np.memmap(spool, np.uint8, "r") if spool.tell() else b""  # An empty file cannot be mapped.
        files.update(dict.fromkeys(spans, arrays.add(joined, "run", "media")))
        artifacts += [one for one in listed if one.file in spans]
    counts = Counter(artifact.attempt for artifact in artifacts)
    attempts = [record_for_copy(run, by_number[segment.attempt], segment, archives, end) for segment in segments]
    attempts = [replace(attempt, artifact_count=counts[attempt.number]) for attempt in attempts]
    attempts[-1] = _stopped_at(attempts[-1], end.step)

    record = {
        "format": PACK_FORMAT,
        "name": run.name,
        "manifest": run.manifest().to_record(),
        "labels": run.label_log().to_record(),
        "attempts": [attempt.to_record() for attempt in attempts],
        "fork_config": redact_data(fork_config(run, end)),
        "journals": [{**journal._asdict(), "metrics": columns} for journal, columns in metrics.items()],
        "artifacts": [vars(artifact) for artifact in artifacts],
        "files": files,
        "spans": spans,
    }
    return [*arrays.kept, PackedArray(np.array(json.dumps(record).encode()), [("run", "record")])]


def _join_media(run: Forkable, media: list[Artifact], spool: IO[bytes]) -> dict[str, tuple[int, int]]:
    """Returns the start and the size of each file. A run may have more media than a checkpoint can have arrays."""
    spans = {}
    for medium in media:
        with leaving_out_damage():
            spans[medium.file] = spool.tell(), spool.write(run.read_artifact(medium))
    spool.flush()
    return spans


def _stopped_at(attempt: AttemptRecord, step: int) -> AttemptRecord:
    """The record without what the attempt only came to after `step`."""
    if attempt.step == step and attempt.status not in (RUNNING, DEAD):
        return attempt
    return replace(attempt, status=INTERRUPTED, step=step, stopped=None, result=None, fail_trace=[])


def _affordable(run: Forkable, artifacts: list[Artifact]) -> list[Artifact]:
    """The smallest artifacts that fit the limit, in their own order. A resource can be a whole data set."""
    if not isinstance(run, RunFolder):
        return artifacts
    sizes = dict.fromkeys((artifact.file for artifact in artifacts), 0)
    for file in sizes:
        with suppress(DamageError, FileNotFoundError):  # It is named when it is read.
            sizes[file] = run.inside(file).stat().st_size
    total = 0
    left_out = {}
    for artifact in sorted(artifacts, key=lambda artifact: sizes[artifact.file]):
        total += sizes[artifact.file]
        if total > MAX_ARTIFACT_BYTES:
            left_out[artifact.file] = artifact.name
    if left_out:
        names = ", ".join(map(repr, left_out.values()))
        logger.warning(f"an export holds {MAX_ARTIFACT_BYTES >> 20} MiB of artifacts, so these are left out: {names}")
    return [artifact for artifact in artifacts if artifact.file not in left_out]
