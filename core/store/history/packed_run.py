"""Reading the run that an exported checkpoint carries beside its state (docs/reference/formats.md)."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

import msgspec
import numpy as np

from milepost.core.errors import DamageError, DamageWarning, NewerFormatError, UsageError
from milepost.core.store.callback_names import migrate_names
from milepost.core.store.checkpoints.checkpoint_file import CheckpointFile, open_checkpoint
from milepost.core.store.files import StrPath, md5_of
from milepost.core.store.journal.blocks import Block, Group, Points, concatenate
from milepost.core.store.journal.journal_writer import BLOCK_BYTES, BLOCK_ROWS
from milepost.core.store.labels import LabelLog
from milepost.core.store.names import check_stored_name
from milepost.core.store.records import Artifact, AttemptRecord, Checkpoint, JournalId, Manifest, Position
from milepost.core.store.source import RunSource
from milepost.core.store.validation import Count, parse_record

PACK_FORMAT = 2
RECORD_NAME = "/run/record"


class Columns(NamedTuple):
    """The numbers of the arrays that hold one metric of one journal."""

    steps: Count
    values: Count
    times: Count
    at: Count | None


class _Journal(TypedDict):
    attempt: Count
    side: str
    metrics: dict[str, Columns]


class _Record(TypedDict):
    name: str
    manifest: dict[str, Any]
    labels: NotRequired[dict[str, Any]]  # Not in format 1.
    attempts: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    artifacts: list[dict[str, Any]]
    fork_config: dict[str, Any]
    journals: list[_Journal]
    files: dict[str, Count]
    spans: NotRequired[dict[str, tuple[Count, Count]]]  # Of the files that share an array: their start and size.
    damage: NotRequired[list[str]]  # Format 1 kept here what attempts now have as `holes`.


class _Meta(TypedDict):
    attempt: Count
    step: Count


def is_packed(path: StrPath) -> bool:
    """Whether this checkpoint carries its run."""
    if not os.path.isfile(path):
        return False
    with open_checkpoint(path) as file:
        return any(record["name"] == RECORD_NAME for record in file.arrays[-1:])


class PackedRun(RunSource):
    """A run's branch up to one checkpoint, which is this file."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(os.path.abspath(path))
        if not is_packed(path):
            raise UsageError(
                f"{os.fspath(path)} is a checkpoint without curves. Name its run, or pack one with its curves: "
                "milepost export RUN x.h5"
            )
        with open_checkpoint(self.path) as file:
            self._index = file.index
            stored = json.loads(self._read(len(file.index) - 1, np.uint8).tobytes())
            # The format comes first: a newer record may have other fields, and is not damaged for that.
            if stored["format"] > PACK_FORMAT:
                raise NewerFormatError(f"the run in {self.path}", stored["format"], PACK_FORMAT)
        record = parse_record(stored, _Record, self.path)
        meta = parse_record(file.meta, _Meta, self.path)

        self.position = Position(meta["attempt"], meta["step"])
        self.fork_config: dict[str, Any] = migrate_names(record["fork_config"])
        self._name = record["name"]
        self._manifest = Manifest.from_record(record["manifest"], self.path)
        self._labels: LabelLog | None = None
        if "labels" in record:
            self._labels = LabelLog.from_record(record["labels"], self.path)
        self._attempts = [AttemptRecord.from_record(one, self.path) for one in record["attempts"]]
        self._journals = {JournalId(one["attempt"], one["side"]): one["metrics"] for one in record["journals"]}
        self._artifacts = [Artifact.from_record(one, self.path) for one in record["artifacts"]]
        self._files = record["files"]
        self._spans = record.get("spans", {})
        self._check_content()

        if record.get("damage"):
            self._attempts[-1] = replace(self._attempts[-1], holes=record["damage"])
        for message in (hole for attempt in self._attempts for hole in attempt.holes):
            warnings.warn(f"{self.path} was packed from a damaged run: {message}", DamageWarning, stacklevel=2)

    def _check_content(self) -> None:
        arrays = [*self._files.values()]
        for journal, metrics in self._journals.items():
            check_stored_name(journal.side, self.path)
            arrays += [number for columns in metrics.values() for number in columns if number is not None]
        if (
            self._attempts[-1].number != self.position.attempt
            or any(artifact.file not in self._files for artifact in self._artifacts)
            or any(number >= len(self._index) for number in arrays)
        ):
            raise DamageError(f"{self.path} is damaged: its records do not fit its content")

    @property
    def name(self) -> str:
        return self._name

    def manifest(self) -> Manifest:
        return self._manifest

    def stored_labels(self) -> LabelLog | None:
        return self._labels

    def attempts(self) -> list[AttemptRecord]:
        return list(self._attempts)

    def step(self) -> int:
        return self.position.step

    def all_checkpoints(self) -> list[Checkpoint]:
        return [Checkpoint(*self.position, self.path)]

    def all_artifacts(self) -> list[Artifact]:
        return list(self._artifacts)

    def read_artifact(self, artifact: Artifact) -> bytes:
        number = self._files[artifact.file]
        if artifact.file not in self._spans:
            return self._read(number, np.uint8).tobytes()
        array = self._index[number]
        start, size = self._spans[artifact.file]
        with open(self.path, "rb") as file:
            file.seek(array.offset + min(start, array.size))
            content = file.read(min(size, array.size))
        if md5_of(content) != artifact.digest:
            with self._open() as checkpoint:
                raise checkpoint.damage(f"the bytes of {artifact.file} do not match their checksum")
        return content

    def sources_archive(self, attempt: AttemptRecord) -> bytes | None:
        number = self._files.get(f"sources/{attempt.code.get('digest')}.zip")
        if number is None:
            return None
        return self._read(number, np.uint8).tobytes()

    def journals(self) -> list[JournalId]:
        return list(self._journals)

    def names_in(self, journal: JournalId) -> list[str]:
        return list(self._journals.get(journal, ()))

    def points_in(self, journal: JournalId, name: str) -> Points:
        columns = self._journals.get(journal, {}).get(name)
        if columns is None:
            return concatenate([])
        return self._points([columns])[0]

    def blocks(self, journal: JournalId) -> Iterator[Block]:
        """The journal's points in blocks of the usual size, in the order of their last steps."""
        metrics = self._journals[journal]
        together = defaultdict(list)  # Metrics that were logged together share their arrays of steps and times.
        for name, columns in metrics.items():
            together[columns.steps, columns.times, columns.at].append(name)
        groups = []
        for names in together.values():
            whole = self._points([metrics[name] for name in names])
            rows = max(1, min(BLOCK_ROWS, BLOCK_BYTES // (8 * len(names))))
            for start in range(0, len(whole[0].steps), rows):
                parts = [points.take(slice(start, start + rows)) for points in whole]
                values = np.stack([part.values for part in parts])
                groups.append(Group(tuple(names), parts[0].steps, parts[0].times, parts[0].at, values))
        for number, group in enumerate(sorted(groups, key=lambda group: int(group.steps[-1]))):
            yield Block(number, len(group.steps), (group,), sealed=True)

    def _points(self, metrics: list[Columns]) -> list[Points]:
        """Metrics that share their steps and times."""
        shared = metrics[0]
        steps = self._read(shared.steps, np.int64)
        times = self._read(shared.times, np.float64)
        at = None
        if shared.at is not None:
            at = self._read(shared.at, np.int64)
        found = [Points(steps, self._read(columns.values, np.float64), times, at) for columns in metrics]
        if any(column is not None and len(column) != len(steps) for points in found for column in points):
            raise DamageError(f"{self.path} is damaged: the columns of a metric differ in length")
        return found

    def _read(self, number: int, dtype: type[np.generic]) -> np.ndarray:
        data = np.empty(self._index[number].size, np.uint8)
        with self._open() as file:
            file.read_array(number, data.data)
            return data.view(dtype)

    @contextmanager
    def _open(self) -> Iterator[CheckpointFile]:
        with open_checkpoint(self.path) as file:
            if file.index != self._index:
                raise UsageError(f"{self.path} has been replaced since it was opened. Open it again")
            yield file
