"""What one launch asks for. Every way in builds one, and hands it to `claim`."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from milepost.core.run.guard import Guard
from milepost.core.store.folder import RunFolder
from milepost.core.store.labels import Wanted
from milepost.core.store.orders import ReplayOrder
from milepost.core.store.plain_data.plain import Difference
from milepost.core.store.records import Position, Retention

MEASURES = "measures"  # In `meta`: settings outside the config, which a resume may add or drop but not change.


class Replay(NamedTuple):
    """Re-execute a run's branch up to `end`, and attach the points and media that it lacks from step `first` on.

    With `checkpoint` nothing is attached, and the state at `end` is written to that path.
    With `order` the process ends with the replay, and `milepost replay` attaches what it has found.
    """

    folder: RunFolder
    first: int
    end: Position
    checkpoint: Path | None = None
    order: ReplayOrder | None = None


def _fork_with_start(reference: str, changes: Sequence[Difference]) -> str:
    return f"milepost.start(NEW_NAME, fork={reference!r}, …). If it does not alter training, name it in `may_change`"


@dataclass(frozen=True)
class Launch:
    name: str | None
    root: Path
    config: dict[str, Any]
    experiment: str
    method: str | None = None
    classes: dict[str, dict[str, Any]] = field(default_factory=dict)  # Those that sampling needs, for the checkpoints.
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    meta: dict[str, Any] = field(default_factory=dict)
    labels: Wanted = field(default_factory=dict)  # Besides the config's `tags` and the comment in `meta`.
    recorded: bool = True  # False leaves nothing on disk.
    has_state: bool = True  # Without state there are no checkpoints, and so nothing to resume.
    has_own_loop: bool = False  # Whether the script drives the steps, so that nothing is known of how it does.
    may_count: bool = False  # Whether the script may do without a loop, and go on from the run's last point.
    must_be_new: bool = False
    is_teacher: bool = False  # Whether another run opens it for its own use. No order is addressed to such a run.
    lock_seconds: float = 1  # How long it waits for another launch to give the run back.
    guard: Guard | None = None
    volatile: tuple[str, ...] = ()  # Patterns of the curves that read the clock or the machine.
    # Gives the function that reads the machine, if that is to be sampled.
    open_gauges: Callable[[], Callable[[], Mapping[str, float]]] | None = None

    # Where it begins, if not at step 0 or at the run's newest checkpoint.
    fork: str | None = None
    rewind: str | None = None  # A step's digits, or `best`.
    goes_on_after: int | None = None  # A step that needs no checkpoint, or -1. Nothing is restored.
    replay: Replay | None = None
    warm_start: str | None = None  # A checkpoint that the caller loads by itself, and that a mirror may have to fetch.
    # Re-executes a run up to a step that has no checkpoint, and writes one to the path.
    reach: Callable[[RunFolder, Position, Path], None] | None = None

    # How the config is compared with that of the last attempt.
    given_config: Any = field(default=None, repr=False)  # What `config` was made from. Format 1 stored it otherwise.
    free_keys: tuple[str, ...] = ()  # These keys, and all below them, may change on resume.
    # Keys at their defaults. One that an older run lacks was added to the code since, and is no change.
    default_keys: frozenset[str] = frozenset()
    # Curves of running means, each with the free keys that say over which steps. Such a change is no divergence.
    averaged_by: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Values that follow from free keys and must stay the same all the same, such as the global batch.
    invariants: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda config: {}
    name_key: str | None = None  # The top-level key that gets the run's name.
    length_key: str | None = None  # The dotted key that holds the last step.

    # When it saves, and what it keeps.
    save_every: int | None = None
    save_minutes: float | None = None
    retention: Retention = field(default_factory=Retention)
    store_once: bool = False  # Whether its checkpoints share the tensors that they have alike.
    clock: Callable[[], float] = time.monotonic

    # How it ends, and what the user is then told to type.
    interruptions: tuple[type[BaseException], ...] = ()  # Exceptions that, like a stop signal, are no failure.
    resume_command: Callable[[str], str] | None = None  # From the run's name. By default, this process's command.
    fork_command: Callable[[str, Sequence[Difference]], str] = _fork_with_start
