"""The writer that re-executes recorded steps, checks them against the record, and adds what is new."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.state import parameter_paths
from milepost.core.checkpoint.write_sharded import write_together
from milepost.core.errors import MilepostError, NotFoundError
from milepost.core.notices import logger
from milepost.core.run.exactness import describe_machine, inexact_reasons
from milepost.core.run.recording.points import Row
from milepost.core.run.recording.values import Scalar
from milepost.core.run.saving.origin import Start, load_start
from milepost.core.run.writer import Adapter, Writer
from milepost.core.store import lineage
from milepost.core.store.folder import RunFolder
from milepost.core.store.journal.blocks import Points
from milepost.core.store.names import MACHINE_METRICS, check_metric_name
from milepost.core.store.plain_data.redaction import redact_data
from milepost.core.store.provenance import gather_code
from milepost.core.store.records import JournalId, Position
from milepost.core.store.side_journals import SideJournals


class DivergenceError(MilepostError):
    """A re-executed step did not give the recorded value."""


class ReplayWriter(Writer):
    """Re-executes the branch up to `end`, from the nearest checkpoint before step `first`. It takes no lock.

    Metrics that the run does not have are attached for steps `first` to `end.step`. With `checkpoint`, nothing
    is attached, and the state at `end` is written to that path.
    """

    def __init__(self, folder: RunFolder, first: int, end: Position, checkpoint: Path | None = None) -> None:
        super().__init__(folder.name)
        self.attached: dict[str, None] = {}
        self.checked = 0
        self.has_history = True
        self._folder, self._first, self._end, self._checkpoint = folder, max(first, 1), end, checkpoint
        self._segments = folder.branch(end)
        stored = lineage.branch_checkpoints(self._segments, folder.all_checkpoints())
        self._earlier = [checkpoint for checkpoint in stored if checkpoint.step < self._first]
        if not self._earlier:
            parent = folder.manifest().parent
            hint = f" Steps up to {parent.step} belong to its parent, {parent.name!r}." if parent else ""
            raise NotFoundError(f"run {folder.name!r} has no checkpoint before step {self._first} to start from.{hint}")
        # The attempt after `end` may have logged at that step too, when it redid a validation.
        whole = self._segments if checkpoint else folder.branch()
        self._on_record = [segment for segment in whole if segment.first <= end.step]
        self._known_from: dict[str, int] = {}  # An observer that came with a resume is new to the steps before it.
        for segment in reversed(self._on_record):
            self._known_from.update(dict.fromkeys(folder.names_in(JournalId(segment.attempt)), segment.first))
        self._recorded: dict[str, Points] = {}
        self._compared_step = 0
        self._occurrences: dict[str, int] = {}
        self._side = SideJournals(folder, "replay")
        self._inexact: list[str] = []

    def begin(
        self,
        state: Mapping[Any, Any],
        *,
        adapt: Adapter | None = None,
        arithmetic: Mapping[str, Any] | None = None,
        strategies: Sequence[str] = (),
    ) -> None:
        super().begin(state)
        attempts = {attempt.number: attempt for attempt in self._folder.attempts()}
        self._attempt = attempts[self._end.attempt]
        with ExitStack() as closing:
            self._origin = load_start(self.name, Start(self._earlier), state, self.ranks, closing)
            # As in a fork, anything may be added: the record, not a promise to only watch, shows that it did no harm.
            self._restore(self._origin, adapt, forking=True)
        self._inexact = inexact_reasons(self._attempt, describe_machine(arithmetic or {}), gather_code()[0])
        for segment in self._segments:
            if segment.first > self.step and (reasons := attempts[segment.attempt].inexact):
                self._inexact.append(f"from step {segment.first} on, {', '.join(reasons)}")
        logger.info(f"re-executing steps {self.step + 1} to {self._end.step} of run {self.name!r}")

    def steps(self, last: int) -> Iterator[int]:
        return super().steps(last if last == self.step else self._end.step)

    def _record(self, names: Sequence[str], values: Sequence[Scalar], plain: bool) -> None:
        self._compare(self._log_step, zip(names, map(float, values), strict=True))

    def _record_row(self, row: Row) -> None:
        self._compare(row.step, ((name, float(one.value)) for name, one in row.values.items()))

    def _compare(self, step: int, points: Iterable[tuple[str, float]]) -> None:
        if not self.resumed or step <= self._first_step:
            return
        if step != self._compared_step:
            self._compared_step, self._occurrences = step, {}
        new = {}
        for name, value in points:
            check_metric_name(name)
            if name.startswith(MACHINE_METRICS):
                continue
            known_from = self._known_from.get(name, lineage.OPEN_END)
            if step >= known_from and self._check(name, step, value):
                continue
            if self._first <= step <= known_from and self._checkpoint is None:
                new[name] = value
        if new and self.ranks.first:
            self._side.append(lineage.position_of(self._segments, step), new)
            self.attached.update(dict.fromkeys(new))

    def _check(self, name: str, step: int, value: float) -> bool:
        """Whether the record has this point. It raises if the value there is another."""
        if name not in self._recorded:
            segments = [segment for segment in self._on_record if segment.last > self._first_step]
            curve = lineage.join((self._folder.points_in(JournalId(one.attempt), name), one) for one in segments)
            self._recorded[name] = curve.take(np.argsort(curve.steps, kind="stable"))
        index = self._occurrences[name] = self._occurrences.get(name, -1) + 1
        # No point is recorded where, for one, validation had another cadence then.
        for recorded in lineage.cut(self._recorded[name], step, step).values[index : index + 1].tolist():
            if recorded != value and not (math.isnan(recorded) and math.isnan(value)):
                causes = f" Possible causes: {'; '.join(self._inexact)}." if self._inexact else ""
                raise DivergenceError(
                    f"run {self.name!r} diverged from its record at step {step}: {name} was {recorded!r} "
                    f"and is now {value!r}. Nothing was attached or saved.{causes}"
                )
            self.checked += 1
            return True
        return False

    def _close(self, error: BaseException | None) -> None:
        try:
            if error is None and self.step != self._end.step:
                raise DivergenceError(f"run {self.name!r} stopped at step {self.step}, before {self._end.step}")
            if error is None:
                self.exchange_points()
                self._side.commit() if self._checkpoint is None else self._write(self._checkpoint)
        finally:
            self._side.discard()

    def _write(self, path: Path) -> None:
        snapshot = Snapshotter().take(self._capture())
        meta = {
            "method": self._origin.meta["method"],
            **self._end._asdict(),
            "run": self.name,
            "parent": self._origin.position._asdict(),
            "journal_rows": 0,  # The points were on disk before this checkpoint was thought of.
            "config": redact_data(self._attempt.config),  # Format 1 stored more secrets.
            "finite": snapshot.all_finite(parameter_paths(self._state)),
        }
        write_together(path, snapshot, meta, self.ranks)
