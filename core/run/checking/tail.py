"""What an attempt recorded beyond a checkpoint, and the file in which it keeps its fingerprints for that."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from milepost.core.errors import DamageError
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.checking.fingerprints import Fingerprint
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points, concatenate
from milepost.core.store.record_files import decode_record, encode_record
from milepost.core.store.records import JournalId, Position

Row = tuple[int, str, float]  # A step, a name and a value.


class _Line(NamedTuple):
    step: int
    fingerprint: Fingerprint
    rows: Sequence[Row]  # The points of steps that ran after a stop signal, which are in no journal.


def append_fingerprint(files: AttemptFiles, step: int, fingerprint: Fingerprint, rows: Sequence[Row]) -> None:
    """It is not synced: to lose it only leaves a resume with less to compare."""
    files.lock.confirm()
    with open(files.folder.fingerprints_path(files.number), "a", encoding="utf-8") as file:
        files.lock.confirm()  # Once the file is open, no later change of the folder can redirect the write.
        file.write(encode_record({"line": _Line(step, fingerprint, rows)}) + "\n")


class Tail:
    """The points and fingerprints of `base.attempt` from `base.step` on."""

    def __init__(self, folder: RunFolder, base: Position) -> None:
        self.fingerprints: dict[int, Fingerprint] = {}
        self._base = base
        self._unjournalled: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for line in _read_lines(folder.fingerprints_path(base.attempt), base.step):
            self.fingerprints[line.step] = line.fingerprint
            for step, name, value in line.rows:
                self._unjournalled[name].append((step, value))
        self._journal = folder.reader(JournalId(base.attempt))
        logged = self._journal.last_step or 0
        self.last = max(base.step, logged, *self.fingerprints)

    def curve(self, name: str) -> Points:
        journalled = self._journal.points(name)
        steps = np.array([step for step, _ in self._unjournalled[name]], np.int64)
        values = np.array([value for _, value in self._unjournalled[name]], np.float64)
        more = Points(steps, values, np.zeros(len(steps)))
        return concatenate([lineage.cut(journalled, self._base.step, lineage.OPEN_END), more])


def _read_lines(path: Path, first: int) -> list[_Line]:
    """Those from step `first` on. A line that is torn or damaged is passed over."""
    lines = []
    with suppress(FileNotFoundError):
        for text in reversed(path.read_bytes().splitlines()):
            with suppress(DamageError, KeyError, msgspec.ValidationError):
                line = msgspec.convert(decode_record(text, path)["line"], _Line)
                if line.step < first:
                    break
                lines.append(line)
    return lines[::-1]
