"""An open attempt: its parts, and what a script may record in it."""

import copy
import os
import threading
import time
import uuid
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from operator import countOf
from pathlib import Path
from typing import Any

from torch.compiler import is_dynamo_compiling

from milepost.core.errors import NotFoundError, UsageError
from milepost.core.media.media_writer import Logged
from milepost.core.media.medium import Medium, split_media
from milepost.core.notices import logger
from milepost.core.run.attempt_files import AttemptFiles, AttemptView
from milepost.core.run.ending import Ending, GivenWay
from milepost.core.run.guard import GoingBack
from milepost.core.run.guarding.decisions import Decisions
from milepost.core.run.guarding.sentry import Sentry
from milepost.core.run.launch import Launch
from milepost.core.run.mirroring import catch_up
from milepost.core.run.parts import Holdings, Parts
from milepost.core.run.recording.late_media import attach_media
from milepost.core.run.recording.nesting import flat_metrics, is_nested
from milepost.core.run.recording.pooling import PooledRecorder
from milepost.core.run.recording.recorder import Recorder
from milepost.core.run.recording.reduction import Reduction
from milepost.core.run.recording.values import NotScalarError, checked_step, is_only_captured, scalar, uncompiled
from milepost.core.run.sampler import Sampler
from milepost.core.run.saving.run_state import Restored, RunState
from milepost.core.run.signals import Stopped
from milepost.core.run.stepping.counted_steps import CountedSteps
from milepost.core.run.stepping.epoch_loop import EpochLoop
from milepost.core.run.stepping.step_loop import NOWHERE, StepLoop
from milepost.core.run.stepping.updates import Updates
from milepost.core.store import lineage
from milepost.core.store.files import StrPath, refuse_url
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import check_metric_name
from milepost.core.store.side_journals import attach_new

_HOST_NUMBERS = frozenset((float, int))
_open: set["Attempt"] = set()


class Attempt:
    """Drive it through `loop`. Points and artifacts may come from any thread of the process that opened it.

    When the guard goes back, this object becomes the next attempt, since a script holds on to its methods.
    Its loops are then replaced. `go_back` begins that attempt with the same state objects, `Claim.begin` with new ones.
    """

    def __init__(
        self, holdings: Holdings, parts: Parts, restored: Restored | None, go_back: Callable[[], object]
    ) -> None:
        self.name = holdings.name
        self.ranks = holdings.ranks
        self.launch = holdings.launch
        self.go_back = go_back
        self._holdings = holdings
        # Held from reading the step to appending the row, so that steps never go back. A signal handler may log too.
        self._logging = threading.RLock()
        # One for all attempts, since torch compiles an optimizer's step anew for each new hook, and only a few times.
        self._updates = Updates(parts.checkpoints.state.objects)
        self._take_up(parts, restored, holdings.key, copy.deepcopy(parts.result))  # The script may change it in place.
        if self.launch.has_own_loop:
            self._updates.listen(self._step_in_progress, lambda: self.loop.wake())
            holdings.resources.callback(self._updates.close)
        _open.add(self)

    def _step_in_progress(self) -> int | None:
        loop = self.loop
        return loop.step if loop.in_step else None

    def _take_up(self, parts: Parts, restored: Restored | None, key: str, result: Any) -> None:
        holdings = self._holdings
        state = parts.checkpoints.state
        self.resumed = restored is not None or (parts.counted_to is not None and not state.objects)
        self.counted_to = parts.counted_to
        self.files: AttemptFiles | None = parts.files
        self.view: AttemptView | None = parts.files
        self.on_log: Callable[[int, Container[str]], None] | None = None  # It hears each point's step and name.
        self._parts = parts
        self._recorder = parts.recorder
        self._pool = None
        if self.ranks.size > 1:
            self._pool = PooledRecorder(self.ranks, key, parts.recorder)
            self._recorder = self._pool
        place: Mapping[str, Any] = {}
        if restored is not None and not restored.is_fork:
            place = restored.place or {}
        sentry = None
        self.watched: str | None = None
        if parts.guarding is not None:
            base = 0 if restored is None else restored.position.step
            sentry = Sentry(parts.guarding, parts.incidents, place.get("watch"), state, self.ranks, parts.files, base)
            self.watched = sentry.metric
        updates = self._updates
        loop = StepLoop(
            self.name,
            restored,
            parts.checkpoints,
            parts.checker,
            updates,
            holdings.signals,
            self.ranks,
            self._pool,
            self.mark_inexact,
            self._divert,
            Decisions(parts.incidents, state.objects, place.get("passed over")),
            sentry,
            parts.forced_last,
            is_changed=parts.is_changed,
        )
        self.loop = loop
        self.epochs = EpochLoop(loop)
        self.counted = CountedSteps(
            loop, parts.checkpoints, parts.checker, updates, holdings.signals, self.ranks, parts.files
        )
        holdings.of_attempt.callback(loop.bookmark.passes.close)
        if parts.seam is not None:
            parts.seam.is_before_place = lambda: loop.bookmark.awaits_save
        sampler = None
        if holdings.launch.open_gauges is not None and parts.files is not None:
            sampler = Sampler(holdings.launch.open_gauges, self._log_readings)
        self._ending = Ending(holdings, parts, loop, self.epochs, self.counted, self._pool, sampler, result, self._shut)

    @property
    def result(self) -> Any:
        return self._ending.result

    @result.setter
    def result(self, value: Any) -> None:
        self._ending.result = value

    @property
    def is_open(self) -> bool:
        return self.loop.refusal is None

    @property
    def stall(self) -> float:
        """The seconds that training has waited for saves."""
        return self._parts.checkpoints.stall

    @property
    def stop_signal(self) -> int | None:
        return self._holdings.signals.received

    def appear(self) -> None:
        """Show in the run folder, and start the mirrors."""
        if self.files is not None and not self._parts.is_finished:
            self.files.create()

    # Recording.

    def log(self, values: Mapping[str, Any], step: int | None = None) -> None:
        """Record numbers, one-element tensors and media at the current step. The points are drawn at `step`."""
        if is_dynamo_compiling():
            return uncompiled(self.log, values, step)
        try:
            numbers: Any = [*values.values()]
        except AttributeError:
            raise UsageError(f"log() takes a dict of names and values, not a {type(values).__name__}") from None
        on_host = countOf(map(type, numbers), float) == len(numbers)
        if not on_host:
            try:
                # In one expression, since every step that logs a tensor pays for this.
                numbers = [one if type(one) in _HOST_NUMBERS else scalar(name, one) for name, one in values.items()]
            except NotScalarError:
                if is_nested(values):
                    return self.log(flat_metrics(values), step)
                others, media = split_media(values)
                if not media:
                    raise
                return self._log_with_media(others, media, step)
            on_host = _HOST_NUMBERS.issuperset(map(type, numbers))
            if not on_host and is_only_captured():
                pairs = zip(values, numbers, strict=True)
                return self.log({name: one for name, one in pairs if type(one) in _HOST_NUMBERS}, step)
        with self._logging:
            loop = self.loop
            if loop.refusal is not None:
                return loop.refuse("log()")
            current = loop.point_step
            if numbers and current >= loop.first_step:  # Spelled out, since every step pays for a call.
                if step is None or (type(step) is int and step == current):
                    self._recorder.record(current, [*values], numbers, on_host)
                else:
                    self._recorder.record_drawn(current, checked_step(step), [*values], numbers)
                if self.on_log is not None:
                    self.on_log(current, values)
                if self.watched is not None and self.watched in values:
                    loop.watch(numbers[[*values].index(self.watched)])

    def _log_with_media(self, others: Mapping[str, Any], media: Mapping[str, list[Medium]], step: int | None) -> None:
        for name in media:
            check_metric_name(name)
        with self._logging:
            self.log(others, step)  # First, so that a call which is refused stores nothing.
            if self.is_open and not self.loop.repeats_set_up:
                current = self.loop.point_step
                at = None
                if step is not None and checked_step(step) != current:
                    at = checked_step(step)
                for name, items in media.items():
                    for medium in items:
                        self._recorder.add_medium(Logged(current, name, medium, time.time(), at))

    def _log_readings(self, readings: Mapping[str, float]) -> bool:
        """Unlike a script's points, they move no step, are not synced, and are no reason for an attempt."""
        loop = self.loop
        files = self.files
        assert files is not None
        with self._logging:
            step = loop.point_step  # Read first: steps that run ahead of a stop begin only once `stopped_at` is set.
            if not files.exist or not self.is_open or step < loop.first_step or loop.stopped_at is not None:
                return False
            if self._may_rebase:
                return False
            if self._pool is None:
                files.journal.append_dated(step, time.time(), readings)
            else:  # The journal is some steps behind, and takes its rows in order.
                self._pool.record(step, [*readings], [*readings.values()], True)
        return True

    def log_shares(self, values: Mapping[str, Reduction]) -> None:
        """Among several ranks: log this one's share of each point."""
        assert self._pool is not None
        with self._logging:
            if values and not self.loop.repeats_set_up:
                self._pool.record_shares(self.loop.point_step, values)
                if self.on_log is not None:
                    self.on_log(self.loop.point_step, values)
                if self.watched is not None and self.watched in values:
                    self.loop.watch(values[self.watched].value)

    def log_at(self, name: str, value: float, at: int | None) -> int | None:
        """Record a point that is drawn at `at`, by default one past the metric's last. Returns where, if known."""
        with self._logging:
            self.loop.require_open()
            if self.loop.repeats_set_up:
                return at
            if self.on_log is not None:
                self.on_log(self.loop.point_step, [name])
            return self._recorder.record_at(self.loop.point_step, name, value, at)

    def add_artifact(self, name: str, content: bytes | StrPath, **details: Any) -> None:
        """Store bytes, or a copy of the file at a path, with the current step."""
        if not self.is_open:
            return self.loop.refuse("add_artifact()")
        source = artifact_source(name, content)
        if not self.loop.repeats_set_up:
            self._recorder.add_artifact(self.loop.point_step, name, source, **details)

    def alert(self, text: object, title: object = None, level: object = "warning") -> None:
        """Also when the attempt is closed, though it can then no longer be kept."""
        if is_dynamo_compiling():
            return uncompiled(self.alert, text, title, level)
        loop = self.loop
        if loop.stopped_at is None and loop.point_step != NOWHERE:  # Or it is raised when the code runs for real.
            is_set_up = loop.repeats_set_up or not loop.point_step or self._may_rebase
            self._holdings.alerts.from_script(loop.point_step, text, title, level, is_set_up=is_set_up)

    def store_info(self, info: dict[str, Any]) -> None:
        if self.files is not None and self.is_open:
            self.files.update(info=info)

    def store_result(self, result: Any) -> None:
        """Plain data that the run keeps however it ends. Otherwise only a completed one has a `result`."""
        self.result = result
        if self.files is not None and self.is_open:
            self.files.update(result=result)

    def attach_scores(self, values: Mapping[str, Any], checkpoint: Path | int | None) -> None:
        """Add scores at one of the run's checkpoints or steps, or at its last, replacing none. Also when closed."""
        if self.files is None:
            return
        if self.is_open:
            self.files.flush()
        folder = RunFolder(self.files.folder.path)
        if isinstance(checkpoint, Path):
            positions = [one.position for one in folder.checkpoints() if one.path.resolve() == checkpoint.resolve()]
        else:
            step = self.loop.step if checkpoint is None else checkpoint
            positions = [lineage.position_of(folder.branch(), step)]
        if not positions:  # The weights are another run's.
            return
        scores, media = split_media(values)
        attach_new(folder, positions[0], {name: float(value) for name, value in scores.items()})
        if media:
            self.files.sync()
            attach_media(folder, positions[0], media, is_held=self.is_open)
        if not self.is_open:
            catch_up(self._holdings.mirrors, folder)

    # Saving.

    def wait(self) -> None:
        """Return once every save so far, and every point logged, is durable."""
        self.loop.wait()
        if self.files is not None and self.is_open:
            self.files.sync()

    def save_snapshot(self, state: Mapping[str, Any], meta: Mapping[str, Any]) -> None:
        """Store a part of the state as this step's EMA snapshot. Every rank calls this."""
        if self.loop.stopped_at is None:
            self.loop.exchange_points()
            self._parts.checkpoints.save_snapshot(self.loop.step, state, meta)

    # Going back, in a run without a loop.

    @property
    def _has_points(self) -> bool:
        is_in_journal = self.files is not None and self.files.journal.rows > 0
        return is_in_journal or (self._pool is not None and self._pool.has_rows)

    @property
    def _may_rebase(self) -> bool:
        """Whether a relaunch has yet to show where it goes on."""
        return self.counted_to is not None and not self.counted.has_moved and not self._has_points

    def rebase(self, after: int) -> bool:
        """Go on after an earlier step, or afresh if that is negative. Returns False if points are in the way."""
        files = self.files
        with self._logging:
            if self._has_points:
                return False
            if files is not None:
                base = lineage.position_before(RunFolder(files.folder.path).branch(files.record.base), after)
                files.update(base=base)
                files.saved_step = None if base is None else base.step
                files.create()
            self.loop.step = max(after, 0)
            self.loop.point_step = self.loop.step
            if after < 0:
                self.resumed = False
                self.loop.bookmark.in_set_up = True
        return True

    def give_way(self, after: int) -> Launch:
        """End the attempt. Returns the launch of one that goes on `after` an earlier step. Every rank calls this."""
        self.wait()
        self._ending.close(GivenWay())
        if self.stop_signal is not None:
            raise Stopped(self.stop_signal)
        command = self._holdings.resume_command or ""
        return replace(self.launch, name=self.name, goes_on_after=after, resume_command=lambda name: command)

    # Going back for the guard. Every rank makes these calls, in this order.

    @property
    def goes_back_to(self) -> int | None:
        halted = self.loop.halted
        if isinstance(halted, GoingBack):
            return halted.step
        return None

    def end_for_next(self) -> RunState:
        """End the attempt, but keep the lock, the mirrors and the signals. Returns its state."""
        self._ending.close_for_next()
        self.files = None
        return self._parts.checkpoints.state

    def become_next(self, parts: Parts, restored: Restored | None) -> None:
        assert restored is not None
        earlier = self.loop
        self._updates.start_over()
        key = self.ranks.gather(uuid.uuid4().hex)[0]
        with self._logging:
            self._take_up(parts, restored, key, self.result)
        earlier.shut(f"the guard of run {self.name!r} has gone back, and this loop is over")
        self.loop.bookmark.take_over(earlier.bookmark, restored.position.step)

    # Closing.

    def close(self, error: BaseException | None) -> None:
        """End the attempt. `error` is what ends the script's `with` block, and the caller raises it again."""
        if self.is_open:  # It is not in a forked child, whose exit must leave its parent's run alone.
            self._ending.close(error)

    def _shut(self) -> None:
        with self._logging:
            self.loop.shut(f"run {self.name!r} is closed: use it inside its `with` block")
        _open.discard(self)

    def mark_inexact(self, reason: str) -> None:
        warn_inexact(reason)
        if self.files is not None:
            self.files.add_inexact(reason)

    def _divert(self, recorder: Recorder) -> None:
        if self._pool is None:
            self._recorder = recorder
        else:
            self._pool.inner = recorder

    def _disown(self) -> None:
        self._logging = threading.RLock()  # A thread that the child does not have may have held it.
        self._holdings.alerts.disown()
        self.loop.shut(
            f"run {self.name!r} belongs to the process that started it, and this is a forked one, such as a "
            "DataLoader's worker. Send the value to that process, with the batch for one, and log it there"
        )


def warn_inexact(reason: str) -> None:
    logger.warning(f"this attempt is not exact, and may not match an unbroken run: {reason}")


def artifact_source(name: str, content: bytes | StrPath) -> bytes | Path:
    if isinstance(content, bytes):
        return content
    refuse_url(content, f"the artifact {name!r}")
    if not os.path.isfile(content):
        raise NotFoundError(f"cannot add the artifact {name!r}: there is no file {Path(content)}")
    return Path(content)


def _disown_in_child() -> None:
    while _open:
        _open.pop()._disown()


if os.name == "posix":
    os.register_at_fork(after_in_child=_disown_in_child)
