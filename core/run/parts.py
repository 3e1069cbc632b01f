"""What an attempt is made of: what its launch holds, and the parts that differ between attempts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from milepost.core.ranks.group import Ranks
from milepost.core.run.alerting.alerts import Alerts
from milepost.core.run.attempt_files import AttemptFiles
from milepost.core.run.capture import OutputCapture
from milepost.core.run.checking.checker import Checker, NoChecker
from milepost.core.run.guard import Guarding
from milepost.core.run.launch import Launch
from milepost.core.run.mirroring import Mirrors
from milepost.core.run.recording.recorder import Recorder
from milepost.core.run.recording.seam import Seam
from milepost.core.run.saving.checkpoints import Checkpoints
from milepost.core.run.signals import StopSignals
from milepost.core.run.stepping.step_loop import StepLoop
from milepost.core.store.records import Incident, Position


@dataclass(frozen=True)
class Holdings:
    """What `claim` has taken, and the attempt gives back."""

    name: str
    launch: Launch
    mirrors: Mirrors
    ranks: Ranks
    key: str  # Unique to this launch, and the same on all ranks.
    signals: StopSignals
    resume_command: str | None
    output: OutputCapture
    alerts: Alerts
    # Closing it gives all back, the last taken first: mirrors, captured output, the lock, and the signal handlers.
    resources: ExitStack
    parting: ExitStack  # The part of `resources` that is closed just before the signal handlers are given back.
    of_attempt: ExitStack  # The part that each attempt has anew. It is closed just after the mirrors.


@dataclass(frozen=True)
class Parts:
    """What differs between attempts. The step loop is built on these."""

    recorder: Recorder
    checkpoints: Checkpoints
    files: AttemptFiles | None = None  # Only the first rank of a recorded run has them.
    result: Any = None  # That of the last attempt, if it stopped where this one begins.
    is_finished: bool = False  # Whether the run is complete, and gets this attempt only if it adds something.
    checker: Checker = field(default_factory=NoChecker)
    seam: Seam | None = None  # On the first rank of a script's resumed run.
    counted_to: Position | None = None  # Where it goes on, if the steps up to there were counted without a loop.
    incidents: Sequence[Incident] = ()  # The run's so far, whose decisions it repeats.
    is_changed: bool = False  # Whether the steps before its first may have had other code, settings or length.
    guarding: Guarding | None = None
    forced_last: int | None = None
    conclude: Callable[[StepLoop], Any] | None = None  # Called if the attempt ends well, and gives its result.
