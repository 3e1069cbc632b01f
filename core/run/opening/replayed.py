"""The parts of an attempt that re-executes recorded steps. It takes no lock, and leaves no attempt in the run."""

from pathlib import Path
from typing import NamedTuple

from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.state import parameter_paths
from milepost.core.checkpoint.write_sharded import write_together
from milepost.core.errors import NotFoundError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.exactness import describe_machine, inexact_reasons
from milepost.core.run.launch import Replay
from milepost.core.run.mirroring import catch_up
from milepost.core.run.opening.purpose import SetUp
from milepost.core.run.parts import Holdings, Parts
from milepost.core.run.recording.comparison import ComparingRecorder, Comparison, DivergenceError
from milepost.core.run.recording.recorder import DiscardingRecorder, Recorder
from milepost.core.run.recording.side_recorder import SideRecorder
from milepost.core.run.saving.checkpoints import UnsavedCheckpoints
from milepost.core.run.saving.origin import Start
from milepost.core.run.saving.run_state import Restored, RunState
from milepost.core.run.step_loop import StepLoop
from milepost.core.store import lineage
from milepost.core.store.code.provenance import gather_code
from milepost.core.store.plain_data.redaction import redact_data
from milepost.core.store.side_journals import SideJournals


class Replayed(NamedTuple):
    """The result of a replay's attempt, on the first rank."""

    matched: int  # The number of points.
    attached: list[str]  # The names of the new metrics.


class ReplayedRun:
    """Starts from the nearest checkpoint before the first step that was asked for."""

    has_history = True

    def __init__(self, replay: Replay, ranks: Ranks) -> None:
        self.folder = replay.folder
        self._replay = replay
        self._ranks = ranks
        self._segments = self.folder.branch(replay.end)
        self._attempts = {attempt.number: attempt for attempt in self.folder.attempts()}
        first = max(replay.first, 1)
        stored = lineage.branch_checkpoints(self._segments, self.folder.all_checkpoints())
        self._earlier = [checkpoint for checkpoint in stored if checkpoint.step < first]
        if not self._earlier:
            parent = self.folder.manifest().parent
            hint = f" Steps up to {parent.step} belong to its parent, {parent.name!r}." if parent else ""
            raise NotFoundError(f"run {self.folder.name!r} has no checkpoint before step {first} to start from.{hint}")

    def find_start(self, state: RunState) -> Start:
        # As in a fork, anything may be added: the record, not a promise to only watch, shows that it did no harm.
        return Start(self._earlier, inherited=self._attempts.keys())

    def build_parts(self, holdings: Holdings, set_up: SetUp) -> Parts:
        replay = self._replay
        restored = set_up.restored
        assert restored is not None
        logger.info(f"re-executing steps {restored.position.step + 1} to {replay.end.step} of run {self.folder.name!r}")
        comparison = self._compare_after(restored.position.step, set_up)
        journals = SideJournals(self.folder, "replay")
        holdings.resources.callback(journals.discard)
        side = None
        if replay.checkpoint is None and self._ranks.first:
            side = SideRecorder(replay, comparison, journals)

        def conclude(loop: StepLoop) -> Replayed | None:
            if loop.step != replay.end.step:
                raise DivergenceError(f"run {self.folder.name!r} stopped at step {loop.step}, before {replay.end.step}")
            if replay.checkpoint is not None:
                self._write(replay.checkpoint, set_up.state, restored, loop)
            if side is None:
                return None
            journals.commit()
            catch_up(holdings.mirrors, self.folder)
            return Replayed(comparison.matched, list(side.attached))

        inner: Recorder = side or DiscardingRecorder()
        recorder = ComparingRecorder(comparison, inner)
        incidents = self._attempts[max(self._attempts)].incidents
        checkpoints = UnsavedCheckpoints(set_up.state)
        return Parts(recorder, checkpoints, incidents=incidents, forced_last=replay.end.step, conclude=conclude)

    def _compare_after(self, base: int, set_up: SetUp) -> Comparison:
        end = self._replay.end
        causes = inexact_reasons(
            self._attempts[end.attempt],
            describe_machine(set_up.state.placement.in_use(), set_up.arithmetic),
            gather_code()[0],
        )
        for segment in self._segments:
            reasons = self._attempts[segment.attempt].inexact
            if segment.first > base and reasons:
                causes.append(f"from step {segment.first} on, {', '.join(reasons)}")
        segments = self._segments
        if self._replay.checkpoint is None:
            # The attempt after the end may have logged at that step too, when it redid a validation.
            segments = [segment for segment in self.folder.branch() if segment.first <= end.step]
        return Comparison(self.folder, segments, base, causes, self._attempts[end.attempt].volatile)

    def _write(self, path: Path, state: RunState, restored: Restored, loop: StepLoop) -> None:
        end = self._replay.end
        snapshot = Snapshotter().take(loop.capture(), self._ranks)
        meta = {
            "method": restored.meta["method"],
            **end._asdict(),
            "run": self.folder.name,
            "parent": restored.position._asdict(),
            "journal_rows": 0,  # The points were on disk before this checkpoint was thought of.
            "config": redact_data(self._attempts[end.attempt].config),  # Format 1 stored more secrets.
            "finite": snapshot.all_finite(parameter_paths(state.objects)),
        }
        write_together(path, snapshot, meta, self._ranks)
