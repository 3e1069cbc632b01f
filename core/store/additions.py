"""What a replay would add to a run. It waits in a scratch file until all of the replay has matched the record."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from milepost.core.errors import UsageError, listed
from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.artifacts import ArtifactWriter, EncodedMedium
from milepost.core.store.files import writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.lock import appending
from milepost.core.store.records import RUNNING, Position
from milepost.core.store.side_journals import REPLAY, SideJournals, is_replays
from milepost.core.store.source import CurveReader
from milepost.core.store.volatile import is_volatile, volatile_patterns

_SIZE_BYTES = 8


class NewRow(msgspec.Struct, tag=True):
    step: int
    at: int  # Where it is drawn.
    values: dict[str, float]


class NewMedium(msgspec.Struct, tag=True):
    medium: EncodedMedium


class Attached(NamedTuple):
    """Names, in the order in which they came."""

    curves: list[str]
    media: list[str]


class AdditionWriter:
    """Steps must come in order. Only the same version of Milepost reads the file, moments later."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = open(path, "wb")  # noqa: SIM115  # It is open for as long as the replay runs.

    def add(self, addition: NewRow | NewMedium) -> None:
        data = msgspec.msgpack.encode(addition)
        with writing(self._path):
            self._file.write(len(data).to_bytes(_SIZE_BYTES) + data)

    def close(self) -> None:
        with writing(self._path):
            self._file.close()


def attach_additions(folder: RunFolder, end: Position, paths: Sequence[Path]) -> Attached:
    """Add what the branch up to `end` lacks of these files. To repeat this completes it, and adds nothing twice.

    Only an earlier replay's points are replaced. A score of `milepost eval` may be what keeps a checkpoint.
    """
    reader = CurveReader(folder)
    segments = reader.branch(end)
    feeding = lineage.branch_journals(segments, folder.journals())
    volatile = volatile_patterns(folder.attempts())

    @cache
    def curve(name: str) -> Points:
        points = reader.curve(name, end)
        return points.take(np.argsort(points.steps, kind="stable"))

    @cache
    def fixed_steps(name: str) -> set[int]:
        parts = ((reader.points_in(journal, name), part) for journal, part in feeding if not is_replays(journal))
        return set(lineage.join(parts).steps.tolist())

    curves: dict[str, None] = {}
    replaced: dict[str, None] = {}
    withheld: dict[str, None] = {}
    journals = SideJournals(folder, REPLAY)
    try:
        all_rows = (one for one in _read(paths) if isinstance(one, NewRow))
        for step, in_step in itertools.groupby(all_rows, lambda row: row.step):
            rows = list(in_step)
            wanted = set()
            for name, values in _values_by_name(rows).items():
                there = lineage.cut(curve(name), step, step).values
                if len(there):
                    if is_volatile(name, volatile) or np.array_equal(there, values, equal_nan=True):
                        continue
                    if step in fixed_steps(name):
                        withheld[name] = None
                        continue
                    replaced[name] = None
                wanted.add(name)
                curves[name] = None
            for row in rows:
                new = {name: value for name, value in row.values.items() if name in wanted}
                if new:
                    journals.append(lineage.position_of(segments, step), new, row.at)
        media = _attach_media(folder, segments, paths)
        journals.commit()
    finally:
        journals.discard()
    if replaced:
        logger.warning(f"this replaces the values that an earlier replay has attached to {listed(list(replaced))}")
    if withheld:
        logger.warning(
            f"run {folder.name!r} keeps its scores in {listed(list(withheld))}, where this replay has others"
        )
    return Attached(list(curves), media)


def _values_by_name(rows: Iterable[NewRow]) -> dict[str, list[float]]:
    """In the order that a reader gives them."""
    values = defaultdict(list)
    for row in sorted(rows, key=lambda row: row.at):
        for name, value in row.values.items():
            values[name].append(value)
    return values


def _attach_media(folder: RunFolder, segments: Sequence[lineage.Segment], paths: Sequence[Path]) -> list[str]:
    names: dict[str, None] = {}

    def media() -> Iterator[EncodedMedium]:
        for addition in _read(paths):
            if isinstance(addition, NewMedium):
                names[addition.medium.name] = None
                yield addition.medium

    for number, its in itertools.groupby(media(), lambda one: lineage.position_of(segments, one.step).attempt):
        _require_room_for_two(folder, number)
        ArtifactWriter(folder.attempt_path(number), number).add_media(its)
    return list(names)


def _require_room_for_two(folder: RunFolder, number: int) -> None:
    """A live attempt appends to its own index, and only a file lock keeps the two writers apart."""
    newest = folder.newest_attempt()[0]
    if newest.number != number or newest.status != RUNNING:
        return
    with open(folder.index_path(number), "ab") as index, appending(index) as is_locked:
        if not is_locked:
            raise UsageError(
                f"files cannot be locked in {folder.path}, so media can join run {folder.name!r} only once it has "
                "stopped. Replay it then, or leave the media out"
            )


def _read(paths: Sequence[Path]) -> Iterator[NewRow | NewMedium]:
    decoder = msgspec.msgpack.Decoder(NewRow | NewMedium)
    for path in paths:
        with open(path, "rb") as file:
            while size := file.read(_SIZE_BYTES):
                yield decoder.decode(file.read(int.from_bytes(size)))
