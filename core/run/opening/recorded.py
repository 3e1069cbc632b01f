"""The parts of an attempt that is recorded in its run folder."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.alerting.alerts import Alerts
from milepost.core.run.attempt import warn_inexact
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.checking.checker import Checker, Standard, Verifier
from milepost.core.run.checking.proof import ProofChecker
from milepost.core.run.checking.tail import Tail
from milepost.core.run.checking.verdicts import OTHER_ARITHMETIC, SAME_ARITHMETIC
from milepost.core.run.exactness import arithmetic_changes, describe_machine, inexact_reasons
from milepost.core.run.guard import Guarding
from milepost.core.run.launch import Launch
from milepost.core.run.mirroring import catch_up
from milepost.core.run.opening.held_run import HeldRun
from milepost.core.run.opening.naming import replay_command, stored_command, stored_invocation
from milepost.core.run.opening.purpose import SetUp
from milepost.core.run.opening.resuming import config_changes, finished_at
from milepost.core.run.parts import Holdings, Parts
from milepost.core.run.recording.journal_recorder import JournalRecorder
from milepost.core.run.recording.recorder import DiscardingRecorder
from milepost.core.run.recording.seam import Seam
from milepost.core.run.saving.background import BackgroundWriter
from milepost.core.run.saving.bookkeeper import Bookkeeper
from milepost.core.run.saving.checkpoints import UnsavedCheckpoints
from milepost.core.run.saving.origin import Start
from milepost.core.run.saving.run_state import RunState
from milepost.core.run.saving.saved_checkpoints import SavedCheckpoints
from milepost.core.store import lineage
from milepost.core.store.code.provenance import changed_sources, gather_code
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import check_run_name
from milepost.core.store.orders import CheckOrder
from milepost.core.store.records import COMPLETED, AttemptRecord, Incident, Position
from milepost.core.store.retention import is_finite, remove_checkpoints
from milepost.core.store.upkeep.known_mirrors import known_mirrors, note_removals


class RecordedRun:
    """The first rank holds the run until `resources` is closed, and records. The others only save their share."""

    def __init__(self, launch: Launch, name: str, ranks: Ranks, resources: ExitStack, check: CheckOrder | None) -> None:
        self.folder = RunFolder(launch.root / check_run_name(name))
        self._check = check
        self._launch = launch
        self._ranks = ranks
        self._held: HeldRun | None = None
        self._has_begun = False
        self._guarding: Guarding | None = None
        self._code: tuple[Any, Mapping[str, bytes]] | None = None  # As this launch's first attempt found it.
        if ranks.first:
            ranks.once(lambda: self._hold(resources))
        else:
            self._help_to_reach()
        self.has_history = ranks.once(lambda: bool(self.folder.all_checkpoints()))

    def find_start(self, state: RunState) -> Start | None:
        def find() -> Start | None:
            held = self._held
            if held is not None and self._has_begun:
                held.move_on()
            if held is None or self._launch.goes_on_after is not None or self._step_to_go_on_from(held, state):
                return None
            start = held.start()
            if start is None and held.attempts and held.attempts[-1].loopless:
                logger.warning(f"run {self.folder.name!r} has no checkpoint, so its points are now an abandoned tail")
            return start

        return self._ranks.once(find)

    def _step_to_go_on_from(self, held: HeldRun, state: RunState) -> Position | None:
        """The base of an attempt that restores nothing."""
        if self._launch.goes_on_after is not None:
            return lineage.position_before(lineage.branch(held.attempts), self._launch.goes_on_after)
        if self._launch.may_count and (not state.objects or held.is_complete_unsaved):
            return held.last_counted()
        return None

    def build_parts(self, holdings: Holdings, set_up: SetUp) -> Parts:
        files = self._ranks.each(lambda: self._describe_attempt(holdings, set_up))
        shared: tuple[Any, ...] = ()
        if files is not None:
            record = files.record
            counted_to = record.base if record.loopless else None
            shared = record.number, counted_to, record.incidents, self._is_changed(record), record.sound_step
        number, counted_to, incidents, is_changed, sound_step = self._ranks.gather(shared)[0]
        self._has_begun = True
        launch = self._launch
        if launch.guard is not None and self._guarding is None:
            name = holdings.name
            self._guarding = Guarding(
                launch.guard, name, holdings.alerts.incident, lambda step: replay_command(launch, name, step, step)
            )
        if self._guarding is not None:
            self._guarding.sound_step = sound_step or 0
        parts = self._parts(holdings, set_up, files, number)
        return dataclasses.replace(
            parts, counted_to=counted_to, incidents=incidents, guarding=self._guarding, is_changed=is_changed
        )

    def _is_changed(self, record: AttemptRecord) -> bool:
        if self._held is None or record.base is None or self._has_begun or self._launch.guard is None:
            return False
        before = self._held.attempt(record.base.attempt)
        is_extended = before.status == COMPLETED  # A schedule may follow the length.
        return is_extended or bool(changed_sources(before.code, record.code) or config_changes(before, self._launch))

    def _parts(self, holdings: Holdings, set_up: SetUp, files: AttemptFiles | None, number: int) -> Parts:
        held = self._held
        base = None if set_up.restored is None else set_up.restored.position
        if held is not None and files is not None:
            guard = self._launch.guard
            guarded = None if guard is None else guard.metric
            holdings.alerts.keep_in(files, held.attempts, guarded)
        if not self._launch.has_state:
            assert files is not None  # Such a launch is always alone.
            return Parts(JournalRecorder(files), UnsavedCheckpoints(set_up.state), files)
        background = BackgroundWriter()
        holdings.of_attempt.callback(background.close)
        bookkeeper = None
        if held is not None and files is not None:
            bookkeeper = Bookkeeper(self._launch, files, held.attempts, self._guarding)
        checkpoints = SavedCheckpoints(
            self._launch,
            self.folder,
            set_up.state,
            self._ranks,
            background,
            number=number,
            base=base,
            bookkeeper=bookkeeper,
            listener=set_up.listener,
        )
        holdings.of_attempt.callback(checkpoints.close)  # It runs after the mirrors', which may hold a checkpoint.
        checker = self._build_checker(set_up, files, background, holdings.alerts)
        if held is None or files is None:
            return Parts(DiscardingRecorder(), checkpoints, checker=checker)
        base = files.record.base
        if base is None:
            return Parts(JournalRecorder(files), checkpoints, files, checker=checker)
        before = held.attempt(base.attempt)
        if set_up.restored is None:
            is_finished = before.status == COMPLETED and before is held.attempts[-1]
        else:
            finished = finished_at(self.folder, held.attempts, self._launch)
            is_finished = finished is not None and finished.position == base
        if is_finished:
            before = held.attempts[-1]  # It may have added no more than a result.
            holdings.resources.callback(self._end_without_attempt, holdings, files)
        result = before.result if before.step == base.step else None
        seam = None
        # The trainer logs again only what it wants replaced: half a validation.
        if self._launch.has_own_loop and set_up.restored is not None:
            seam = Seam(self.folder.path, base, set_up.restored.meta.get("covers_until", 0))
        return Parts(JournalRecorder(files, seam), checkpoints, files, result, is_finished, checker, seam)

    def _build_checker(
        self, set_up: SetUp, files: AttemptFiles | None, background: BackgroundWriter, alerts: Alerts
    ) -> Checker:
        check = self._check
        base = 0 if set_up.restored is None else set_up.restored.position.step
        objects = set_up.state.objects
        if set_up.unchecked:
            objects = {name: one for name, one in objects.items() if name not in set_up.unchecked}
        standard = self._ranks.each(lambda: self._find_standard(set_up, files, base))
        verifier = Verifier(
            objects,
            set_up.state.placement,
            self._launch.volatile,
            self._ranks,
            background,
            files,
            base,
            standard,
            alerts.diverged,
            every_step=check is not None,
        )
        if check is None:
            return verifier
        return ProofChecker(check, verifier, self._ranks, self.folder.name, base)

    def _find_standard(self, set_up: SetUp, files: AttemptFiles | None, base: int) -> Standard | None:
        """Compare with the attempt that made the checkpoint. Another resume from it would lack the same state."""
        if self._held is None or files is None:  # Only the first rank compares.
            return None
        record = files.record
        is_twin = self._check is not None and self._check.is_twin
        if self._check is not None and is_twin:
            folder = RunFolder(self._check.first_root / self.folder.name, warn=False)
            before = folder.attempts()[-1]
        elif set_up.restored is None or set_up.restored.is_fork:
            return None
        else:
            folder = self._held.folder
            before = self._held.attempt(set_up.restored.position.attempt)
        tolerance = OTHER_ARITHMETIC if arithmetic_changes(before, record.host) else SAME_ARITHMETIC
        changed = {change.key for change in config_changes(before, self._launch)}
        uncompared = [name for name, keys in self._launch.averaged_by.items() if changed.intersection(keys)]
        tail = Tail(folder, Position(before.number, base))
        sound_until = None
        if any(one.step > base for one in record.incidents):
            since = [one.goes_back_to for one in self._held.attempts if one.number >= before.number]
            sound_until = min((step for step in since if step is not None), default=None)
        return Standard(tail, tolerance, list(record.inexact), is_twin, uncompared, sound_until)

    def _hold(self, resources: ExitStack) -> None:
        launch = self._launch
        if launch.reach is not None:
            launch = dataclasses.replace(launch, reach=self._reach_together)
        self._held = HeldRun(launch, self.folder.path)
        resources.callback(self._held.release)

    # A fork or a rewind may first have to re-execute steps, and that takes every rank.

    def _reach_together(self, source: RunFolder, position: Position, target: Path) -> None:
        assert self._launch.reach is not None
        self._ranks.once(lambda: (source.path, position, target))
        self._launch.reach(source, position, target)

    def _help_to_reach(self) -> None:
        """Each `once` here meets one on the first rank: that of a job, or else the one that ends with its hold."""
        while True:
            job: tuple[Path, Position, Path] | None = self._ranks.once(lambda: None)
            if job is None or self._launch.reach is None:
                return
            source, position, target = job
            self._launch.reach(RunFolder(source), position, target)

    def _describe_attempt(self, holdings: Holdings, set_up: SetUp) -> AttemptFiles | None:
        held = self._held
        if held is None:  # Only the first rank has files.
            return None
        launch = self._launch
        host = describe_machine(set_up.state.placement.in_use(), set_up.arithmetic)
        if self._code is None:  # The files may be edited while the launch runs.
            stored = {}
            if set_up.restored is not None:
                stored = dict(held.attempt(set_up.restored.position.attempt).code.get("sources", ()))
            self._code = gather_code(stored)
        code, sources = self._code
        is_first = not self._has_begun
        base = self._step_to_go_on_from(held, set_up.state)
        loopless = base is not None
        inexact = []
        if set_up.restored is not None:
            base = set_up.restored.position
            before = held.attempt(base.attempt)
            # Format 1 has no mark. There, a script without a loop has ended in what would be a loop's set-up.
            has_ended_in_set_up = before.status == COMPLETED and set_up.restored.rng is None
            has_ended_in_set_up = has_ended_in_set_up and base == held.last_counted()
            loopless = launch.may_count and (before.loopless or has_ended_in_set_up)
            held.check_journal(base)
            inexact = inexact_reasons(before, host, code)
        incidents = held.incidents_at(base)
        sound_step = None if launch.guard is None else held.sound_step_at(base)
        record = AttemptRecord(
            number=max(self.folder.attempt_numbers(), default=0) + 1,
            started=time.time(),
            base=base,
            config=launch.config,
            command=stored_command(),
            invocation=stored_invocation(launch, holdings.name),
            host=host,
            code=code,
            free_keys=list(launch.free_keys),
            retention=dataclasses.asdict(launch.retention),
            strategies=list(set_up.strategies),
            inexact=inexact,
            volatile=list(launch.volatile),
            rewind=held.rewind,
            loopless=loopless,
            incidents=incidents,
            follows_decision=not is_first and base is not None and _is_decided(incidents, base.step + 1),
            sound_step=sound_step,
            meta=launch.meta,
        )

        def announce() -> None:
            held.publish()
            holdings.output.send_to(files.append_output)
            if files.record.base is not None:
                logger.info(f"run {holdings.name!r} continues from step {files.record.base.step}")
            if inexact and set_up.restored is not None and set_up.restored.is_fork:
                # A fork is meant to differ, often by an edit of the script, so there is nothing to warn of.
                logger.info(f"since its parent, {'; '.join(inexact)}")
            elif inexact:
                warn_inexact("; ".join(inexact))
            _remove_doubtful(self.folder, held.attempts, record)
            if is_first:
                for outlet in holdings.mirrors.outlets():
                    outlet.start(self.folder)
                    holdings.resources.callback(outlet.close)

        files = AttemptFiles(self.folder, held.lock, record, sources, announce)
        return files

    def _end_without_attempt(self, holdings: Holdings, files: AttemptFiles) -> None:
        if not files.exist:
            logger.info(f"run {holdings.name!r} is complete at step {files.saved_step}, and this launch adds nothing")
            catch_up(holdings.mirrors, self.folder)


def _is_decided(incidents: Sequence[Incident], step: int) -> bool:
    return any(one.step == step and one.decision in ("skip", "other data") for one in incidents)


def _remove_doubtful(folder: RunFolder, earlier: Sequence[AttemptRecord], record: AttemptRecord) -> None:
    """Remove the checkpoints that the guard has left behind: all with `keep_last`, else those that are not finite.

    A loss shows bad weights only later, and they may have been saved meanwhile.
    """
    if not earlier or earlier[-1].goes_back_to is None or record.base is None:
        return
    last_sound = max(earlier[-1].goes_back_to, record.base.step)
    branch = lineage.branch_checkpoints(lineage.branch(earlier), folder.all_checkpoints())
    doubtful = [one for one in branch if one.step > last_sound]
    if record.retention.get("keep_last") is None:
        doubtful = [one for one in doubtful if not is_finite(one)]
    remove_checkpoints(folder, doubtful)
    gone = [one.position for one in doubtful if not one.path.exists()]
    if gone and known_mirrors(folder.path):
        note_removals(folder.path, gone)
