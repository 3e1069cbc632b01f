"""Attaching points to steps that a run has already taken, from any process, also while the run is live."""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from milepost.core.notices import logger
from milepost.core.store import lineage
from milepost.core.store.files import remove_path, sync_folder, writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.journal_writer import JournalWriter
from milepost.core.store.records import JournalId, Position
from milepost.core.store.volatile import is_volatile

REPLAY = "replay"


class SideJournals:
    """A journal of its own beside each attempt that gets points. They stay hidden until `commit`."""

    def __init__(self, folder: RunFolder, kind: str) -> None:
        self._folder = folder
        self._name = f"{time.time_ns():020d}-{kind}-{secrets.token_hex(3)}"  # Sorted by name, the later one counts.
        self._writers: dict[int, JournalWriter] = {}

    def append(self, position: Position, values: Mapping[str, float], at: int | None = None) -> None:
        """Within one attempt, steps must come in order. `at` is another step to draw the points at."""
        if position.attempt not in self._writers:
            path = self._hidden(position.attempt)
            with writing(path):
                path.mkdir(parents=True)
                self._writers[position.attempt] = JournalWriter()
                self._writers[position.attempt].start(path)
        writer = self._writers[position.attempt]
        if at is None or at == position.step:
            writer.append(position.step, tuple(values), values.values())
        else:
            writer.append_drawn(position.step, at, tuple(values), [*values.values()].copy, None)

    def commit(self) -> None:
        for writer in self._writers.values():
            writer.close()
        for attempt in list(self._writers):
            path = self._folder.journal_path(JournalId(attempt, self._name))
            with writing(path):
                self._hidden(attempt).rename(path)
                sync_folder(path.parent)
            del self._writers[attempt]

    def discard(self) -> None:
        for attempt, writer in self._writers.items():
            with suppress(OSError):
                writer.close()
            with suppress(OSError):
                remove_path(self._hidden(attempt))
        self._writers.clear()

    def _hidden(self, attempt: int) -> Path:
        return self._folder.journal_path(JournalId(attempt, f".{self._name}"))


def is_replays(journal: JournalId) -> bool:
    return f"-{REPLAY}-" in journal.side


def attach_new(folder: RunFolder, position: Position, scores: Mapping[str, float]) -> None:
    """Attach the scores that have no point at this step yet. Those that have one may decide which step is best."""
    new = {}
    withheld = []
    end = None
    if not lineage.on_branch(folder.branch(), *position):  # An abandoned tail has its own points.
        end = position
    for name, score in scores.items():
        curve = folder.curve(name, end)
        there = curve.values[curve.steps == position.step].tolist()
        if not there:
            new[name] = score
        elif repr(there[-1]) != repr(score) and not is_volatile(name):
            withheld.append(name)
    if withheld:
        logger.info(f"run {folder.name!r} keeps its own {', '.join(withheld)} at step {position.step}, not this pass's")
    if new:
        side = SideJournals(folder, "eval")
        side.append(position, new)
        side.commit()
