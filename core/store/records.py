"""What a run folder says about the run and its attempts, as typed values."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

from milepost.core.errors import DamageError
from milepost.core.store.callback_names import migrate_names
from milepost.core.store.names import check_stored_name
from milepost.core.store.record_files import BULK
from milepost.core.store.validation import Count, Seconds, parse_record

RUNNING = "RUNNING"
COMPLETED = "COMPLETED"
INTERRUPTED = "INTERRUPTED"
FAILED = "FAILED"
DEAD = "DEAD"

VERIFIED = "verified"
CLOSE = "close"
DIVERGED = "diverged"
UNCHECKED = "unchecked"

IMAGE = "image"
HISTOGRAM = "histogram"
TEXT = "text"
# The kinds of artifact that are media, each with the ending and the content type of its files.
MEDIA_FILES = {IMAGE: (".png", "image/png"), HISTOGRAM: (".json", "application/json"), TEXT: (".txt", "text/plain")}
DEAD_AFTER_SECONDS = 120  # Without a heartbeat, where there is no lock to look at. This is Omniboard's rule.


class Position(NamedTuple):
    """A step as one attempt reached it. A rewind can reach the same step twice."""

    attempt: Count
    step: Count


@dataclass(frozen=True)
class Checkpoint:
    """One saved state of a run.

    Attributes:
        step: The step after which it was saved.
        path: Its file, or its folder if several ranks wrote it. `milepost.load_checkpoint` reads both.
    """

    attempt: int
    step: int
    path: Path

    @property
    def position(self) -> Position:
        return Position(self.attempt, self.step)


@dataclass(frozen=True)
class Parent:
    """The run that a fork branched from. `request` is what the user typed, such as `a@best`."""

    name: str
    uid: str
    step: Count
    request: str


@dataclass(frozen=True)
class Manifest:
    """What never changes about a run. `inputs` maps a role, such as `teacher`, to its source and digest."""

    uid: str
    name: str
    created: Seconds
    experiment: str
    method: str | None = None
    parent: Parent | None = None
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)

    def to_record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_record(cls, record: Any, where: object) -> Self:
        manifest = parse_record(record, cls, where)
        if manifest.parent is not None:
            parse_record(record["parent"], Parent, where)  # Only an outermost record is searched for unknown fields.
        return manifest


@dataclass(frozen=True)
class Retention:
    """Without `keep_last` every checkpoint is kept. The other rules protect more than the last few."""

    keep_last: Count | None = None
    keep_every: Count | None = None  # Steps that are multiples of this.
    keep_best: Count = 1
    keep_first: bool = True  # The branch's first checkpoint, from which every later step can be reached.
    best_metric: str | None = None
    best_mode: str = "min"


@dataclass(frozen=True)
class Alert:
    """An alert that a run has raised.

    Attributes:
        step: The step that raised it.
        text: What it says.
        title: Its title, which may be empty.
        level: "info", "warning" or "error".
        kind: "script" for `run.alert`, or else "failure", "divergence", "non-finite" or "incident".
        time: When it was raised, in seconds since the epoch.
    """

    step: Count
    text: str
    title: str
    level: str  # info, warning or error
    kind: str
    time: Seconds
    curves: list[str] = field(default_factory=list)  # Those that are not finite.

    def __str__(self) -> str:
        return f"{self.title}: {self.text}" if self.title else self.text


Decision = Literal["go on", "stop", "skip", "other data"]


@dataclass(frozen=True)
class Incident:
    """A value that made the guard go back.

    Attributes:
        step: The step in which it was first seen.
        metric: The curve that had it.
        time: When it was first seen, in seconds since the epoch.
        kind: "transient" or "reproducible", or "open" until the second try has passed its step.
        cause: "non-finite" or "spike".
        seen: The value, and what was usual, in words.
        decision: "go on", "stop", "skip" or "other data".
        host: The machine on which it struck.
        device: The device on which it struck. A GPU is named with its UUID.
        rank: The rank on which it struck.
        attempt: The number of the attempt that met it, whose abandoned tail has the bad points.
        evidence: How the second try compared with the first.
    """

    step: Count
    metric: str
    cause: Literal["non-finite", "spike"]
    seen: str  # The value, and what was usual, in words.
    attempt: Count  # The one that met it. Its abandoned tail has the points.
    host: str
    device: str
    rank: Count
    time: Seconds
    kind: Literal["open", "transient", "reproducible"] = "open"
    decision: Decision = "go on"
    evidence: str = ""  # How the second try compared with the first.

    def __str__(self) -> str:
        where = f"on {self.host} ({self.device})"
        if self.kind == "open":
            return f"{self.seen} {where}. It has yet to be tried again"
        if self.kind == "transient":
            return f"{self.seen} {where}, and not when it was tried again"
        return f"{self.seen} {where}, and also when it was tried again. {_DECIDED[self.decision]}"


_DECIDED = {
    "go on": "Training went on",
    "stop": "Training was stopped",
    "skip": "The step's update is skipped",
    "other data": "The step is given other data",
}


class _Code(TypedDict, total=False):
    digest: str
    mainfile: str | None
    sources: list[tuple[str, str]]
    dependencies: list[str]
    repositories: list[dict[str, Any]]


class _Invocation(TypedDict, total=False):
    """What it takes, besides its `command`, to launch a script as an attempt was launched."""

    directory: str
    python: str
    root: str  # MILEPOST_ROOT, if it was set.
    names_run: bool  # Otherwise the name came from MILEPOST_RUN, or was made up.
    ranks: Count  # These two only under torchrun.
    local_ranks: Count


@dataclass(frozen=True)
class AttemptRecord:
    """One launch of a run. Times are seconds since the epoch.

    Attributes:
        number: Its place among the run's attempts, from 1.
        status: RUNNING, COMPLETED, INTERRUPTED, FAILED or DEAD (killed).
        base: The `attempt` and `step` of the checkpoint that it started from, or None.
        config: Its config, without secrets.
        strategies: The strategies that it trained with, such as a precision.
        verdict: How the steps that it executed again compared with the record: "verified", "close", "diverged" or
            "unchecked". An attempt that resumed nothing is "unchecked".
        evidence: What it compared, where it differs, or why it is unchecked.
        inexact: The reasons why it may not match an unbroken run.
        meta: More about its launch, such as the sweep that it belongs to.
    """

    number: Count
    started: Seconds
    base: Position | None  # The checkpoint it started from. Without a loop and a state, only a step.
    config: dict[str, Any]
    command: list[str] = field(default_factory=list)
    invocation: dict[str, Any] = field(default_factory=dict)
    host: dict[str, Any] = field(default_factory=dict)
    code: dict[str, Any] = field(default_factory=dict)  # digest, mainfile, sources, dependencies, repositories
    free_keys: list[str] = field(default_factory=list)  # Config keys that do not steer training.
    retention: dict[str, Any] = field(default_factory=dict)
    strategies: list[str] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)  # Why it may not match an unbroken run.
    # How its first steps compared with those that the attempt of its base had recorded, and in words what was found.
    verdict: Literal["verified", "close", "diverged", "unchecked"] = "unchecked"
    evidence: str = ""
    volatile: list[str] = field(default_factory=list)  # Patterns of the curves that it named as reading the clock.
    rewind: str | None = None  # The step, or `best`, that it was asked to go back to.
    inherited_from: str | None = None  # In a fork's copy of its history: the run that made this attempt.
    saved: bool = False
    loopless: bool = False  # Whether its script has counted the steps, by its calls of `log`.
    status: str = RUNNING
    stopped: Seconds | None = None
    step: Count | None = None  # Where it stopped; unknown after a kill.
    result: Any = None
    fail_trace: list[str] = field(default_factory=list)
    info: dict[str, Any] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    # What was durable at its newest save, or at its end. A file that was cut short cannot tell that by itself.
    journal_rows: Count = 0
    artifact_count: Count = 0
    autosaves: list[Count] = field(default_factory=list)  # The steps of checkpoints that nobody asked for.
    late_saves: list[Count] = field(default_factory=list)  # Those that stand in for a multiple of `keep_every`.
    holes: list[str] = field(default_factory=list)  # In a fork or an export: the damage that its original had.
    alerts: list[Alert] = field(default_factory=list)
    # All of the run's so far, by step. Each attempt takes them over from the last, and repeats their decisions.
    incidents: list[Incident] = field(default_factory=list)
    goes_back_to: Count | None = None  # If the guard has ended it: the next attempt starts no later than this step.
    follows_decision: bool = False  # The guard began it in the same process, to skip a step or give it other data.
    sound_step: Count | None = None  # With a guard: the last step that was beyond doubt, as of the newest save.

    @property
    def went_back(self) -> bool:
        """Whether the guard ended it in order to try again. One that it has stopped for good is FAILED."""
        return self.status == INTERRUPTED and self.goes_back_to is not None

    def to_record(self) -> dict[str, Any]:
        # A list of runs reads only the start of an older record, and passes over the end of the newest.
        start = "number", "base", "verdict", "inherited_from", "follows_decision", "started"
        record = dict.fromkeys(start) | vars(self)
        record["alerts"] = [vars(alert) for alert in self.alerts]
        record["incidents"] = [vars(incident) for incident in self.incidents]
        record[BULK] = record.pop(BULK)
        return record

    @classmethod
    def from_record(cls, record: Any, where: object) -> Self:
        attempt = parse_record(record, cls, where)
        # These stay the dicts that were stored, since mirrors and Sacred's observers get them as they are.
        parse_record(attempt.retention, Retention, where)
        parse_record(attempt.code, _Code, where)
        parse_record(attempt.invocation, _Invocation, where)
        check_stored_name(attempt.code.get("digest", ""), where)
        base = attempt.base
        if base is not None and base.attempt >= attempt.number:  # Following the bases would never end.
            raise DamageError(f"{where} is damaged: attempt {attempt.number} cannot build on attempt {base.attempt}")
        # Folders, mirrors and exports are all read through here, so their copies of a record still compare as equal.
        return dataclasses.replace(attempt, config=migrate_names(attempt.config))


class _MediumMetadata(TypedDict):
    number: Count
    time: Seconds
    caption: NotRequired[str]
    at: NotRequired[int]


def medium_metadata(number: int, time: float, caption: str | None, at: int | None) -> dict[str, Any]:
    metadata: dict[str, Any] = {"number": number, "time": time}
    if caption is not None:
        metadata["caption"] = caption
    if at is not None:
        metadata["at"] = at
    return metadata


@dataclass(frozen=True)
class Artifact:
    """A file that an attempt stored at a step. Sacred's resources have the kind `resource`, and media their own."""

    name: str
    attempt: Count
    step: Count
    file: str  # Relative to the run folder.
    digest: str
    kind: str = "artifact"
    content_type: str | None = None
    metadata: dict[str, Any] | None = None

    @property
    def is_medium(self) -> bool:
        return self.kind in MEDIA_FILES

    @property
    def number(self) -> int:
        """How many media of its name came before it in its step. 0 for any other artifact."""
        if self.metadata and self.kind in MEDIA_FILES:
            return self.metadata["number"]
        return 0

    @property
    def drawn_at(self) -> int:
        """Its step, unless it is a medium that was logged with another, as a point may be."""
        if self.metadata and self.kind in MEDIA_FILES:
            return self.metadata.get("at", self.step)
        return self.step

    @property
    def caption(self) -> str | None:
        if self.metadata and self.kind in MEDIA_FILES:
            return self.metadata.get("caption")
        return None

    @property
    def logged_at(self) -> float:
        """Only a medium has this time."""
        return (self.metadata or {})["time"]

    @property
    def slot(self) -> tuple[int, int, str, str, int]:
        """Of several artifacts in one slot, only the last is kept."""
        return self.attempt, self.step, self.kind, self.name, self.number

    @classmethod
    def from_record(cls, record: Any, where: object) -> Self:
        artifact = parse_record(record, cls, where)
        check_stored_name(artifact.kind, where)
        if artifact.is_medium:
            parse_record(artifact.metadata, _MediumMetadata, where)
        return artifact


class JournalId(NamedTuple):
    """An attempt's own journal (`side` is empty), or one that a replay or an evaluation attached to it."""

    attempt: int
    side: str = ""
