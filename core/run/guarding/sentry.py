"""The guard at work in one attempt: from a bad value to an incident, and from its second try to a decision.

Every rank watches its own values. Once one has a suspect, all learn of it, and all come to the same decision.
"""

import math
import socket
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import torch

from milepost.core.checkpoint.shards import local
from milepost.core.errors import suggest
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.guard import GoingBack, GuardError, Guarding
from milepost.core.run.guarding.decisions import parameters_in
from milepost.core.run.guarding.watch import Bad, Watch
from milepost.core.run.recording.values import Scalar
from milepost.core.run.saving.run_state import RunState
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Decision, Incident

# A fault in an optimizer's state reaches the weights in the next step, and the loss in the one after that.
LATENT_STEPS = 2
QUIET_STEPS = 20  # After an incident that training goes on from, its aftermath is no new one.
PATIENCE_STEPS = 100  # By then, a curve that has never been logged is likely to be misspelt.


class LoopView(Protocol):
    first_step: int
    step: int

    @property
    def floor(self) -> int: ...

    def save_spare(self) -> None: ...
    def compare_now(self) -> str: ...
    def halt(self, error: BaseException) -> NoReturn: ...


class _Suspect(NamedTuple):
    step: int
    cause: Literal["non-finite", "spike"]
    seen: str  # Empty if it is the weights that are not finite.
    sound_step: int
    rank: int
    host: str
    device: str


class Sentry:
    """`incidents` are the run's so far. Only the first rank has `files`."""

    def __init__(
        self,
        guarding: Guarding,
        incidents: Sequence[Incident],
        saved: Any,
        state: RunState,
        ranks: Ranks,
        files: AttemptFiles | None,
        base: int,
    ) -> None:
        self.metric = guarding.guard.metric
        self._guarding = guarding
        self._incidents = list(incidents)
        self._state = state
        self._ranks = ranks
        self._files = files
        self._watch = Watch(self.metric, saved, self._decided)
        self._judging = threading.RLock()  # Any thread may log.
        self._warn_at = math.inf if self._watch.has_seen_any else base + PATIENCE_STEPS
        self._pending = self._find_pending()
        guarding.sound_step = self._safe_step(self._watch.sound_step)

    @property
    def next_step(self) -> float:
        """Unless `see` says otherwise, it has nothing to do before this step."""
        return 0 if self._pending else self._warn_at

    def see(self, step: int, value: Scalar) -> bool:
        """Returns whether there is a bad value, be it that of an earlier step."""
        with self._judging:
            self._watch.add(step, value)
            return self._watch.first_bad(wait=False) is not None

    def to_store(self) -> dict[str, Any]:
        with self._judging:
            self._guarding.sound_step = self._safe_step(self._watch.sound_step)
            return self._watch.to_store()

    # Between two steps.

    def is_suspicious(self, loop: LoopView, *, is_last: bool) -> bool:
        """It waits for the device only in a second try, and when no later step could tell."""
        return self._own_suspect(loop, wait=is_last or bool(self._pending)) is not None

    def act(self, loop: LoopView, *, is_suspicious: bool, is_last: bool) -> None:
        """Every rank calls this, with what `is_suspicious` has told any of them. It may halt the loop."""
        while is_suspicious:
            suspects = [one for one in self._ranks.gather(self._own_suspect(loop, wait=True)) if one is not None]
            is_suspicious = bool(suspects)
            if suspects:
                suspect = min(suspects, key=lambda one: (one.step, not one.seen))
                self._clear(loop, up_to=suspect.step - 1)
                self._meet(loop, suspect)
        # A step's values may still come after its end, as after an epoch.
        self._clear(loop, up_to=loop.step if is_last else loop.step - 1)
        if any(one.step == loop.step + 1 for one in self._pending):
            loop.save_spare()  # If it recurs, this is where to stop, or to go back to.
        if loop.step >= self._warn_at:
            self.warn_if_unseen()

    def warn_if_unseen(self) -> None:
        files = self._files
        if self._warn_at < math.inf and not self._watch.has_seen_any and files is not None and files.exist:
            files.flush()
            names = set(RunFolder(files.folder.path, warn=False).metric_names())
            hint = suggest(self.metric, names)
            if self.metric in names:
                hint = " It takes a loop over run.steps or run.batches."
            logger.warning(f"the guard has seen no {self.metric!r} in any step so far, and so guards nothing.{hint}")
        self._warn_at = math.inf

    def _own_suspect(self, loop: LoopView, *, wait: bool) -> _Suspect | None:
        with self._judging:
            bad = self._watch.first_bad(wait=wait)
        where = self._watch.sound_step, self._ranks.rank
        if bad is not None:
            return _Suspect(bad.step, bad.finding.cause, self._words(bad), *where, socket.gethostname(), self._device())
        # A loss shows bad weights only a step later, or when it is next logged.
        seeks_cause = loop.step > loop.first_step and any(one.cause == "non-finite" for one in self._pending)
        if seeks_cause and not self._are_weights_finite() and not self._is_let_through(loop.step, "non-finite"):
            return _Suspect(loop.step, "non-finite", "", *where, socket.gethostname(), self._device())
        return None

    def _meet(self, loop: LoopView, suspect: _Suspect) -> None:
        for incident in self._pending:
            if incident.step == suspect.step:
                return self._decide(loop, incident, suspect)
        if suspect.seen:
            self._open(loop, suspect)
        effect = next(one for one in self._pending if one.cause == "non-finite")
        seen = f"the weights were not finite after this step, and then {effect.seen}"
        self._replace(effect, replace(effect, step=suspect.step, seen=seen, kind="open", decision="go on"))
        self._try_again(loop, suspect.step, suspect.step - 1, seen)

    def _open(self, loop: LoopView, suspect: _Suspect) -> NoReturn:
        # A rank that does not log the curve has no sound step, so this is the one of the rank that has the suspect.
        number = self._ranks.once(lambda: 0 if self._files is None else self._files.record.number)
        where = suspect.host, suspect.device, suspect.rank
        incident = Incident(suspect.step, self.metric, suspect.cause, suspect.seen, number, *where, time.time())
        self._replace(None, incident)
        if suspect.sound_step > self._guarding.furthest:
            self._guarding.tries = 0
        target = max(self._safe_step(suspect.sound_step), loop.floor)
        self._try_again(loop, suspect.step, min(target, suspect.step - 1), suspect.seen)

    def _try_again(self, loop: LoopView, step: int, target: int, seen: str) -> NoReturn:
        guarding = self._guarding
        guarding.tries += 1
        guarding.furthest = max(guarding.furthest, step)
        self._record(goes_back_to=target)
        if guarding.tries > guarding.guard.tries:
            loop.halt(
                GuardError(
                    f"the guard has stopped run {guarding.name!r}, after {guarding.guard.tries} incidents with no "
                    f"sound step after them. At step {step}, {seen}. The same command tries again from before that"
                )
            )
        logger.warning(f"at step {step} of run {guarding.name!r}, {seen}. The guard goes back to try again")
        loop.halt(GoingBack())

    def _decide(self, loop: LoopView, incident: Incident, suspect: _Suspect) -> None:
        guarding = self._guarding
        decision = guarding.guard.decision(suspect.cause)
        settled = replace(incident, kind="reproducible", decision=decision, evidence=loop.compare_now())
        if suspect.cause != incident.cause:  # A glitch has hidden what the step itself does.
            settled = replace(settled, cause=suspect.cause, seen=suspect.seen or "the weights were not finite")
        self._replace(incident, settled)
        step = incident.step
        self._record(goes_back_to=None if decision == "go on" else step - 1)
        if decision == "stop":  # Its alert is that of the failure.
            loop.halt(
                GuardError(
                    f"the guard has stopped run {guarding.name!r}: at step {step}, {settled.seen}, also when it was "
                    f"tried again. Step {step - 1} is saved. To see it happen, with whatever you add to the script:\n"
                    f"  {guarding.replay_command(step)}"
                )
            )
        guarding.alert(settled)
        if decision != "go on":
            loop.halt(GoingBack())

    def _clear(self, loop: LoopView, *, up_to: int) -> None:
        """The steps `up_to` this one have been sound."""
        for incident in [one for one in self._pending if one.step <= up_to]:
            evidence = loop.compare_now()
            if incident.kind == "open":
                settled = replace(incident, kind="transient", evidence=evidence)
                self._guarding.alert(settled)
            else:  # The script or its data has been mended since the stop.
                settled = replace(incident, decision="go on", evidence="it has not recurred in a later launch")
            self._replace(incident, settled)
            self._record()

    # The list of incidents.

    def _replace(self, old: Incident | None, new: Incident) -> None:
        self._incidents = sorted([*(one for one in self._incidents if one is not old), new], key=lambda one: one.step)
        self._pending = self._find_pending()

    def _find_pending(self) -> list[Incident]:
        """A relaunch after a stop tries the step again, since the script or the guard may have changed."""
        return [one for one in self._incidents if one.kind == "open" or one.decision == "stop"]

    def _record(self, goes_back_to: int | None = None) -> None:
        """No rank goes on before it is durable. From then on, a kill and a relaunch do what this launch would."""

        def write() -> None:
            assert self._files is not None
            self._files.update(incidents=list(self._incidents), goes_back_to=goes_back_to)

        self._ranks.once(write)

    def _decided(self, bad: Bad) -> Decision | None:
        if any(one.step == bad.step and one.decision == "skip" for one in self._incidents):
            return "skip"
        return "go on" if self._is_let_through(bad.step, bad.finding.cause) else None

    def _is_let_through(self, step: int, cause: str) -> bool:
        for one in self._incidents:
            goes_on = one.kind == "reproducible" and one.decision == self._guarding.guard.decision(one.cause) == "go on"
            if goes_on and cause in ("spike", one.cause) and 0 <= step - one.step <= QUIET_STEPS:
                return True
        return False

    def _safe_step(self, sound_step: int) -> int:
        """The last step whose state is beyond doubt. Two tries that end alike vouch for the steps before."""
        repeated = [
            one.step - 1 for one in self._incidents if one.kind == "reproducible" and one.step <= sound_step + 1
        ]
        return max(sound_step - LATENT_STEPS, *repeated, 0)

    # What this rank knows.

    def _words(self, bad: Bad) -> str:
        if bad.finding.cause == "spike":
            return f"{self.metric} jumped to {bad.value:.4g}, from about {bad.finding.usual:.4g}"
        return f"{self.metric} was {bad.value}"

    def _are_weights_finite(self) -> bool:
        weights = [local(one).detach() for one in parameters_in(self._state.objects) if one.requires_grad]
        return all(bool(one.isfinite().all()) for one in weights)

    def _device(self) -> str:
        """An index alone would say little, since it counts only the GPUs that the job was given."""
        devices = self._state.placement.in_use()
        if not devices:
            return "cpu"
        if devices[0].type != "cuda":
            return str(devices[0])
        properties = torch.cuda.get_device_properties(devices[0])
        return f"{devices[0]}, {properties.name}, GPU-{properties.uuid}"
