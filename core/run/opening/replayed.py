"""The parts of an attempt that re-executes recorded steps. It takes no lock, and leaves no attempt in the run."""

from pathlib import Path
from typing import NamedTuple

from milepost.core.checkpoint.snapshot import Snapshotter
from milepost.core.checkpoint.state import parameter_paths
from milepost.core.checkpoint.write_sharded import write_together
from milepost.core.errors import listed
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.checking.stretch import StretchChecker
from milepost.core.run.exactness import describe_machine, inexact_reasons
from milepost.core.run.launch import Launch
from milepost.core.run.mirroring import catch_up
from milepost.core.run.opening.naming import stored_command
from milepost.core.run.opening.purpose import SetUp
from milepost.core.run.opening.resuming import config_changes
from milepost.core.run.parts import Holdings, Parts
from milepost.core.run.recording.comparison import ComparingRecorder, Comparison, DivergenceError
from milepost.core.run.recording.recorder import DiscardingRecorder, Recorder
from milepost.core.run.recording.side_recorder import SideRecorder
from milepost.core.run.saving.checkpoints import UnsavedCheckpoints
from milepost.core.run.saving.origin import Start
from milepost.core.run.saving.run_state import Restored, RunState
from milepost.core.run.stepping.step_loop import StepLoop
from milepost.core.store import lineage
from milepost.core.store.additions import AdditionWriter, attach_additions
from milepost.core.store.code.provenance import gather_code
from milepost.core.store.orders import ReplayOrder
from milepost.core.store.plain_data.redaction import redact_data
from milepost.core.store.records import COMPLETED, Checkpoint
from milepost.core.store.references import no_checkpoint_before
from milepost.core.store.scratch import Scratch
from milepost.core.store.volatile import volatile_patterns


class Replayed(NamedTuple):
    """The result of a replay's attempt, on the first rank."""

    matched: int  # The number of points.
    attached: list[str]  # The names of the new metrics and media.


class ReplayedRun:
    """Starts from the nearest checkpoint before the first step that was asked for."""

    has_history = True

    def __init__(self, launch: Launch, ranks: Ranks) -> None:
        replay = launch.replay
        assert replay is not None
        self.folder = replay.folder
        self._launch = launch
        self._replay = replay
        self._ranks = ranks
        self._segments = self.folder.branch(replay.end)
        self._attempts = {attempt.number: attempt for attempt in self.folder.attempts()}
        self._incidents = self._attempts[max(self._attempts)].incidents
        first = max(replay.first, 1)
        stored = self.folder.all_checkpoints()
        if replay.order is not None:  # It may have come from the bucket, and lie outside the run.
            stored.append(Checkpoint(*replay.order.start, Path(replay.order.start_path)))
        self._earlier = [one for one in lineage.branch_checkpoints(self._segments, stored) if one.step < first]
        if not self._earlier:
            raise no_checkpoint_before(self.folder, first)

    def find_start(self, state: RunState) -> Start:
        if self._launch.has_own_loop:  # It goes on just as a resume from there would.
            inherited = [number for number, one in self._attempts.items() if one.inherited_from is not None]
            return Start(self._earlier, inherited=inherited)
        # As in a fork, anything may be added: the record, not a promise to only watch, shows that it did no harm.
        return Start(self._earlier, inherited=self._attempts.keys())

    def build_parts(self, holdings: Holdings, set_up: SetUp) -> Parts:
        replay = self._replay
        restored = set_up.restored
        assert restored is not None
        logger.info(f"re-executing steps {restored.position.step + 1} to {replay.end.step} of run {self.folder.name!r}")
        comparison = self._compare_after(restored.position.step, set_up)
        if replay.order is not None:
            return self._parts_under_order(replay.order, set_up, comparison)
        path = holdings.resources.enter_context(Scratch()) / "new"
        additions, recorder = self._keeping_what_is_new(path, replay.end.step, comparison)
        if additions is not None:
            holdings.resources.callback(additions.close)

        def conclude(loop: StepLoop) -> Replayed | None:
            if loop.step != replay.end.step:
                raise DivergenceError(f"run {self.folder.name!r} stopped at step {loop.step}, before {replay.end.step}")
            if replay.checkpoint is not None:
                self._write(replay.checkpoint, set_up.state, restored, loop)
            if additions is None:
                return None
            additions.close()
            attached = attach_additions(self.folder, replay.end, [path])
            catch_up(holdings.mirrors, self.folder)
            return Replayed(comparison.matched, attached.curves + attached.media)

        return Parts(
            ComparingRecorder(comparison, recorder),
            UnsavedCheckpoints(set_up.state),
            incidents=self._incidents,
            forced_last=replay.end.step,
            conclude=conclude,
        )

    def _parts_under_order(self, order: ReplayOrder, set_up: SetUp, comparison: Comparison) -> Parts:
        additions, recorder = self._keeping_what_is_new(order.additions_path, order.last, comparison)
        if self._launch.has_own_loop:
            loops_until = self._last_loop_ends()
            forced_last = None
        else:
            loops_until = order.end.step
            forced_last = order.end.step
        checker = StretchChecker(order, loops_until, self._ranks, comparison, additions)
        return Parts(
            ComparingRecorder(comparison, recorder, checker.diverged),
            UnsavedCheckpoints(set_up.state),
            incidents=self._incidents,
            checker=checker,
            forced_last=forced_last,
        )

    def _last_loop_ends(self) -> int:
        """The earliest step at which the script's last loop can end."""
        invocations = [attempt.invocation for attempt in self._attempts.values()]
        if all(one and not one.get("several_loops") for one in invocations):  # Format 1 has no invocation.
            return 0
        command = stored_command()
        alike = [one for one in self._attempts.values() if one.command == command and one.inherited_from is None]
        if alike and alike[-1].status == COMPLETED:  # Another command may have trained the run for longer since.
            return min(self.folder.step_of(alike[-1]), self.folder.step())
        return self.folder.step()

    def _keeping_what_is_new(
        self, path: Path, last: int, comparison: Comparison
    ) -> tuple[AdditionWriter | None, Recorder]:
        if self._replay.checkpoint is not None or not self._ranks.first:
            return None, DiscardingRecorder()
        additions = AdditionWriter(path)
        return additions, SideRecorder(self.folder, range(self._replay.first, last + 1), comparison, additions)

    def _compare_after(self, base: int, set_up: SetUp) -> Comparison:
        end = self._replay.end
        causes = inexact_reasons(
            self._attempts[end.attempt],
            describe_machine(set_up.state.placement.in_use(), set_up.arithmetic),
            gather_code()[0],
        )
        if self._replay.order is not None:
            changed = [change.key for change in config_changes(self._attempts[end.attempt], self._launch)]
            if changed:
                causes.append(f"the config changed in {listed(changed)}")
            if self._launch.has_own_loop:
                causes.append("a new line draws random numbers or changes the state")
        for segment in self._segments:
            reasons = self._attempts[segment.attempt].inexact
            if segment.first > base and reasons:
                causes.append(f"from step {segment.first} on, {', '.join(reasons)}")
        segments = self._segments
        if self._replay.checkpoint is None:
            # The attempt after the end may have logged at that step too, when it redid a validation.
            segments = [segment for segment in self.folder.branch() if segment.first <= end.step]
        volatile = [*volatile_patterns(self._attempts.values()), *self._launch.volatile]
        return Comparison(self.folder, segments, base, causes, volatile)

    def _write(self, path: Path, state: RunState, restored: Restored, loop: StepLoop) -> None:
        end = self._replay.end
        snapshot = Snapshotter().take(loop.capture(), self._ranks)
        meta = {
            **{key: value for key, value in restored.meta.items() if key in ("method", "classes")},
            **end._asdict(),
            "run": self.folder.name,
            "parent": restored.position._asdict(),
            "journal_rows": 0,  # The points were on disk before this checkpoint was thought of.
            "config": redact_data(self._attempts[end.attempt].config),  # Format 1 stored more secrets.
            "finite": snapshot.all_finite(parameter_paths(state.objects)),
        }
        write_together(path, snapshot, meta, self._ranks)
