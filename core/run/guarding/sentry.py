"""The guard at work in one attempt: from a bad value to an incident, and from its second try to a decision.

Every rank watches its own values. Once one has a suspect, all learn of it, and all come to the same decision.
"""

import math
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

import torch

from milepost.core.checkpoint.shards import local
from milepost.core.errors import suggest
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.guard import GoingBack, GuardError, Guarding
from milepost.core.run.guarding.decisions import moments_in, parameters_in
from milepost.core.run.guarding.watch import Bad, Watch
from milepost.core.run.recording.values import Scalar
from milepost.core.run.saving.run_state import RunState
from milepost.core.store.folder import RunFolder
from milepost.core.store.lineage import OPEN_END
from milepost.core.store.records import Decision, Incident

QUIET_STEPS = 20  # After an incident that training goes on from, its aftermath is no new one.
PATIENCE_STEPS = 100  # By then, a curve that has never been logged is likely to be misspelt.
_BAD_WEIGHTS = "the weights or their moments were not finite after the step"

# After a step that another follows, after a loop's last, or when the script is done and may have changed the state.
Moment = Literal["step", "last step", "end"]


class LoopView(Protocol):
    first_step: int
    step: int

    @property
    def floor(self) -> int: ...

    @property
    def steps_per_update(self) -> int: ...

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
        self._watch = Watch(self.metric, saved, base, self._decided)
        self._judging = threading.RLock()  # Any thread may log.
        self._warn_at: float = base + PATIENCE_STEPS
        self._pending = self._find_pending()
        self._sound_everywhere = base
        self._vouched_for = guarding.sound_step  # By the attempts before.

    @property
    def next_step(self) -> float:
        """The guard has nothing to do before this step, unless `see` finds a bad value."""
        return 0 if self._pending else self._warn_at

    @property
    def sound_step(self) -> int:
        """That of this rank's newest sound value. A rank that does not log the curve holds no other back."""
        if not self._watch.has_seen_any:
            return OPEN_END
        return self._watch.sound_step

    def see(self, step: int, value: Scalar) -> bool:
        """Returns whether there is a bad value, be it that of an earlier step."""
        with self._judging:
            self._watch.add(step, value)
            return self._watch.first_bad(wait=False) is not None

    def to_store(self) -> dict[str, Any]:
        with self._judging:
            return self._watch.to_store()

    # Between two steps.

    def is_suspicious(self, loop: LoopView, moment: Moment) -> bool:
        """It waits for the device only in a second try, and when no later step could tell."""
        return self._own_suspect(loop, moment, wait=moment != "step" or bool(self._pending)) is not None

    def act(self, loop: LoopView, moment: Moment, *, is_suspicious: bool, sound_step: int) -> None:
        """Every rank calls this, with whether any `is_suspicious`, and the least `sound_step`. It may halt the loop."""
        if sound_step != OPEN_END:
            self._sound_everywhere = sound_step
            self._warn_at = math.inf
        while is_suspicious:
            suspects = [one for one in self._ranks.gather(self._own_suspect(loop, moment, wait=True)) if one]
            if not suspects:
                break
            suspect = min(suspects, key=lambda one: (one.step, one.cause == "spike", not one.seen))
            self._clear(loop, up_to=suspect.step - 1)
            self._meet(loop, suspect)
        self._guarding.sound_step = self._safe_step(loop, self._sound_everywhere)
        # A step's values may still come after its end, as after an epoch.
        last_whole = loop.step - 1 if moment == "step" else loop.step
        self._clear(loop, up_to=last_whole)
        if any(one.step == loop.step + 1 for one in self._pending):
            loop.save_spare()  # If it recurs, this is where to stop, or to go back to.
        if loop.step >= self._warn_at:
            self.warn_if_unseen()

    def warn_if_unseen(self) -> None:
        files = self._files
        if self._warn_at < math.inf and files is not None and files.exist:
            files.flush()
            names = set(RunFolder(files.folder.path, warn=False).metric_names())
            hint = suggest(self.metric, names)
            if self.metric in names:
                hint = " It takes a loop over run.steps or run.batches."
            logger.warning(f"the guard has seen no {self.metric!r} in any step so far, and so guards nothing.{hint}")
        self._warn_at = math.inf

    def _own_suspect(self, loop: LoopView, moment: Moment, *, wait: bool) -> _Suspect | None:
        with self._judging:
            bad = self._watch.first_bad(wait=wait)
        if bad is not None:
            return _Suspect(bad.step, bad.finding.cause, self._words(bad), self._watch.sound_step, *self._where())
        # A loss shows bad weights only when it is next logged. So a second try seeks the step that has spoilt them,
        # and a loop's last step has nothing else to tell of them.
        seeks_cause = moment == "step" and any(one.cause == "non-finite" for one in self._pending)
        is_in_doubt = (seeks_cause or moment == "last step") and loop.step > loop.first_step
        if is_in_doubt and not self._are_weights_finite() and not self._is_let_through(loop.step, "non-finite"):
            return _Suspect(loop.step, "non-finite", "", self._sound_everywhere, *self._where())
        return None

    def _meet(self, loop: LoopView, suspect: _Suspect) -> None:
        for incident in self._pending:
            if incident.step == suspect.step:
                return self._decide(loop, incident, suspect)
        effect = next((one for one in self._pending if one.cause == "non-finite"), None)
        if suspect.seen or effect is None:
            self._open(loop, suspect)
        # It is the same incident, at an earlier step. That cannot go on for ever, so it costs no try.
        seen = effect.seen
        if _BAD_WEIGHTS not in seen:
            seen = f"{_BAD_WEIGHTS}, and then {seen}"
        cause = replace(effect, step=suspect.step, seen=seen, kind="open", decision="go on")
        self._replace(effect, cause)
        self._try_again(loop, cause, suspect.step - 1)

    def _open(self, loop: LoopView, suspect: _Suspect) -> NoReturn:
        guarding = self._guarding
        step = suspect.step
        seen = suspect.seen or _BAD_WEIGHTS
        own_number = 0 if self._files is None else self._files.record.number
        number = self._ranks.once(lambda: own_number)
        where = suspect.host, suspect.device, suspect.rank
        incident = Incident(step, self.metric, suspect.cause, seen, number, *where, time.time())
        self._replace(None, incident)
        target = min(self._safe_step(loop, suspect.sound_step), step - 1)
        if suspect.sound_step > guarding.furthest:
            guarding.tries = 0
        guarding.tries += 1
        guarding.furthest = max(guarding.furthest, step)
        if guarding.tries <= guarding.guard.tries:
            self._try_again(loop, incident, target)
        self._record(goes_back_to=target)
        loop.halt(
            GuardError(
                f"the guard has stopped run {guarding.name!r}, since it has had {guarding.tries} incidents with no "
                f"sound step after them. At step {step}, {seen}. The same command tries again from before that"
            )
        )

    def _try_again(self, loop: LoopView, incident: Incident, target: int) -> NoReturn:
        self._record(goes_back_to=target)
        name = self._guarding.name
        logger.warning(f"at step {incident.step} of run {name!r}, {incident.seen}. The guard goes back to try again")
        loop.halt(GoingBack(target))

    def _decide(self, loop: LoopView, incident: Incident, suspect: _Suspect) -> None:
        guarding = self._guarding
        decision = guarding.guard.decision(suspect.cause)
        settled = replace(incident, kind="reproducible", decision=decision, evidence=loop.compare_now())
        if suspect.cause != incident.cause:  # A glitch has hidden what the step itself does.
            settled = replace(settled, cause=suspect.cause, seen=suspect.seen or _BAD_WEIGHTS)
        self._replace(incident, settled)
        step = incident.step
        goes_back_to = None if decision == "go on" else step - 1
        self._record(goes_back_to)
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
            loop.halt(GoingBack(step - 1))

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
        if self._is_let_through(bad.step, bad.finding.cause):
            return "go on"
        return None

    def _is_let_through(self, step: int, cause: str) -> bool:
        for one in self._incidents:
            goes_on = one.kind == "reproducible" and one.decision == self._guarding.guard.decision(one.cause) == "go on"
            if goes_on and cause in ("spike", one.cause) and 0 <= step - one.step <= QUIET_STEPS:
                return True
        return False

    def _safe_step(self, loop: LoopView, sound_step: int) -> int:
        """The step to go back to, at the latest. Two tries that end alike vouch for the steps before."""
        # A fault in an optimizer's state reaches the weights with the next update, and the loss a step after that.
        latent_steps = loop.steps_per_update + 1
        repeated = [
            one.step - 1 for one in self._incidents if one.kind == "reproducible" and one.step <= sound_step + 1
        ]
        return max(sound_step - latent_steps, *repeated, self._vouched_for, loop.floor)

    # What this rank knows.

    def _words(self, bad: Bad) -> str:
        if bad.finding.cause == "spike":
            return f"{self.metric} jumped to {bad.value:.4g}, from about {bad.finding.usual:.4g}"
        return f"{self.metric} was {bad.value}"

    def _are_weights_finite(self) -> bool:
        objects = self._state.objects
        if not all(one.isfinite().all() for one in _dense(one for one in parameters_in(objects) if one.requires_grad)):
            return False
        # A NaN there spoils the weights with the next update. A second moment may well overflow, though.
        return not any(one.isnan().any() for one in _dense(moments_in(objects)))

    def _where(self) -> tuple[int, str, str]:
        return self._ranks.rank, socket.gethostname(), self._device()

    def _device(self) -> str:
        """An index alone would say little, since it counts only the GPUs that the job was given."""
        devices = self._state.placement.in_use()
        if not devices:
            return "cpu"
        if devices[0].type != "cuda":
            return str(devices[0])
        properties = torch.cuda.get_device_properties(devices[0])
        return f"{devices[0]}, {properties.name}, GPU-{properties.uuid}"


def _dense(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """This rank's parts. torch cannot look for NaN in a sparse tensor, nor in most floats of one byte."""
    return [local(one).detach() for one in tensors if one.layout is torch.strided and one.itemsize > 1]
