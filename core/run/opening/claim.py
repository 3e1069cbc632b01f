"""The one way to open a run: `claim` it, build the state, and `begin` the attempt."""

import dataclasses
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from milepost.core.errors import StateError, UsageError
from milepost.core.ranks.group import Ranks, current_ranks
from milepost.core.run.alerting.alerts import Alerts
from milepost.core.run.attempt import Attempt, artifact_source
from milepost.core.run.capture import OutputCapture
from milepost.core.run.ending import is_failure
from milepost.core.run.guard import cannot_go_back
from milepost.core.run.launch import Launch
from milepost.core.run.mirroring import Mirrors, NoNotifier
from milepost.core.run.opening.naming import resume_command, settle_name
from milepost.core.run.opening.ordered import follow_order
from milepost.core.run.opening.purpose import Purpose, SetUp
from milepost.core.run.opening.recorded import RecordedRun
from milepost.core.run.opening.replayed import ReplayedRun
from milepost.core.run.parts import Holdings, Parts
from milepost.core.run.recording.recorder import DiscardingRecorder
from milepost.core.run.saving.checkpoints import UnsavedCheckpoints
from milepost.core.run.saving.run_state import Adapter, RunState
from milepost.core.run.saving.saved_checkpoints import SaveListener
from milepost.core.run.signals import StopSignals, raise_stop_behind
from milepost.core.run.stepping.pausing import Pauser
from milepost.core.store.checkpoints.holding import holding_run
from milepost.core.store.files import StrPath
from milepost.core.store.orders import CheckOrder, SweepOrder


def claim(launch: Launch, mirrors: Mirrors) -> "Claim":
    """Settle the run's name, take its lock, and find where it continues. Every rank calls this.

    What cannot be granted is refused here, before the caller has built any state. Use the result in a `with` block.
    """
    ranks = current_ranks()
    launch, mirrors, order = follow_order(launch, mirrors)
    name = settle_name(launch)
    command = resume_command(launch, name)
    if launch.name_key is not None:
        launch = dataclasses.replace(launch, config={**launch.config, launch.name_key: name})
    is_recorded = launch.recorded and launch.replay is None
    if is_recorded and (launch.has_state or launch.may_count):
        mirrors.fetch(launch, name)
    key = _agree_on_key(ranks)

    with ExitStack() as resources:
        signals = StopSignals(has_state=launch.has_state)
        resources.callback(signals.close)
        parting = resources.enter_context(ExitStack())
        notifier = mirrors.notifier() if is_recorded else NoNotifier()
        alerts = Alerts(name, ranks, key, notifier)
        resources.callback(alerts.close)  # After the lock is given back, so that no slow service holds up a relaunch.
        purpose: Purpose | None = None
        try:
            ranks.once(notifier.open)
            if launch.replay is not None:
                resources.enter_context(holding_run(launch.replay.folder.path))
                purpose = ReplayedRun(launch, ranks)
            elif is_recorded:
                check = order if isinstance(order, CheckOrder) else None
                purpose = RecordedRun(launch, name, ranks, resources, check)
        except Exception as error:
            raise_stop_behind(error)
            raise
        output = OutputCapture(keep=is_recorded and ranks.first)
        resources.callback(output.stop)
        resources.callback(alerts.stop_keeping)
        of_attempt = resources.enter_context(ExitStack())
        taken = resources.pop_all()
    holdings = Holdings(name, launch, mirrors, ranks, key, signals, command, output, alerts, taken, parting, of_attempt)
    trial = order if isinstance(order, SweepOrder) else None
    return Claim(holdings, purpose, trial)


def _agree_on_key(ranks: Ranks) -> str:
    # After this gather every rank has read the run as it was, before the first one changes it.
    return ranks.gather(uuid.uuid4().hex)[0]


class Claim:
    """A run that this launch holds. Leaving its `with` block closes the attempt, or gives the run back as it was."""

    def __init__(self, holdings: Holdings, purpose: Purpose | None, trial: SweepOrder | None) -> None:
        self.name = holdings.name
        self.launch = holdings.launch
        self.ranks = holdings.ranks
        self.resume_command = holdings.resume_command
        self.folder = None if purpose is None else purpose.folder  # None if nothing is recorded or replayed.
        self.has_history = purpose is not None and purpose.has_history  # Whether `begin` will restore a checkpoint.
        self.attempt: Attempt | None = None
        self._holdings = holdings
        self._purpose = purpose
        self._trial = trial
        self._waiting: list[Callable[[Attempt], object]] = []
        self._process = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(error)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that holds the run."""
        return os.getpid() != self._process

    def begin(
        self,
        objects: Mapping[Any, Any],
        *,
        adapt: Adapter | None = None,
        listener: SaveListener | None = None,
        arithmetic: Mapping[str, Any] | None = None,
        strategies: Sequence[str] = (),
        unchecked: Sequence[str] = (),
    ) -> Attempt:
        """Register what checkpoints hold, restore it if there is something to continue, and start the attempt.

        `arithmetic` is what decides the bits of a step, apart from the code, the config and the machine.
        The objects named in `unchecked` may differ between attempts that train alike, and get no fingerprint.
        It may be called again only once the guard has halted the loop to go back.
        """
        earlier = None
        if self.attempt is not None:
            earlier = self._end_for_next(self.attempt)
        state = RunState(objects, undoes_set_up=self.launch.has_own_loop)
        if earlier is not None:
            state.go_back_from(earlier)
        restored = None
        if self._purpose is None:
            parts = Parts(DiscardingRecorder(), UnsavedCheckpoints(state))
        else:
            start = self._purpose.find_start(state)
            if start is not None:
                try:
                    restored = state.restore(self.name, start, self.ranks, adapt)
                except StateError as error:
                    if earlier is None:
                        raise
                    raise cannot_go_back("training has changed the form of the state") from error
            set_up = SetUp(state, restored, listener, arithmetic or {}, strategies, unchecked)
            parts = self._purpose.build_parts(self._holdings, set_up)
        # From here on, a failure is the attempt's to record.
        if self.attempt is None:
            again = partial(self.begin, objects, adapt=adapt, listener=listener)
            go_back = partial(again, arithmetic=arithmetic, strategies=strategies, unchecked=unchecked)
            self.attempt = Attempt(self._holdings, parts, restored, go_back)
        else:
            self.attempt.become_next(parts, restored)
        self.ranks.once(self.attempt.appear)
        if self._trial is not None:
            self.attempt.on_log = Pauser(self._trial, self.attempt.loop, self._holdings.signals, state).on_log
        for action in self._waiting:
            action(self.attempt)
        self._waiting.clear()
        return self.attempt

    def _end_for_next(self, attempt: Attempt) -> RunState:
        step = attempt.goes_back_to
        if step is None:
            raise UsageError(f"run {self.name!r} has been trained by this launch already. Start another run")
        state = attempt.end_for_next()
        if self.has_history:  # It may have come from a bucket, with its newest checkpoint alone.
            self._holdings.mirrors.fetch_step(self.launch.root, self.name, step)
        return state

    def when_begun(self, action: Callable[[Attempt], object]) -> None:
        """Call `action` with the attempt, now or once there is one. Set-up code may log before it has a state."""
        if self.attempt is None:
            self._waiting.append(action)
        else:
            action(self.attempt)

    def add_artifact(self, name: str, content: bytes | StrPath, **details: Any) -> None:
        """As the attempt's method, also before there is one."""
        source = artifact_source(name, content)
        # The script may change or remove its file meanwhile. A resource is an input, and may be a whole data set.
        if self.attempt is None and isinstance(source, Path) and details.get("kind") != "resource":
            source = source.read_bytes()
        self.when_begun(lambda attempt: attempt.add_artifact(name, source, **details))

    def close(self, error: BaseException | None) -> None:
        if self.attempt is not None:
            self.attempt.close(error)
        elif not self.is_inherited:
            with self._holdings.resources:
                raise_stop_behind(error)
                if error is not None and is_failure(error, self.launch):
                    self._holdings.alerts.failed(0, error)
