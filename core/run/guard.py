"""`milepost.Guard`: which curve to watch, and what to do about a bad value that recurs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from milepost.core.errors import MilepostError, UsageError, require_whole, suggest
from milepost.core.store.names import check_metric_name
from milepost.core.store.records import Decision, Incident

Choice = Literal["stop", "go_on", "skip", "other_data"]
_DECISIONS: dict[str, Decision] = {"stop": "stop", "go_on": "go on", "skip": "skip", "other_data": "other data"}


@dataclass(frozen=True)
class Guard:
    """When the curve `metric` is not finite or has a spike, go back to a checkpoint and execute the steps again.

    If the value is then sound, training goes on as if nothing had happened. If not, `on_nan` or `on_spike` decides:
    "stop", "go_on", "skip" that step's update, or give the step "other_data". After `tries` incidents with no sound
    step after them, training stops.
    """

    metric: str
    on_nan: Choice = "stop"
    on_spike: Choice = "go_on"
    tries: int = 5

    def __post_init__(self) -> None:
        check_metric_name(self.metric)
        for key, choice in (("on_nan", self.on_nan), ("on_spike", self.on_spike)):
            if not isinstance(choice, str) or choice not in _DECISIONS:
                raise UsageError(f"the guard's {key} cannot be {choice!r}.{suggest(str(choice), _DECISIONS)}")
        require_whole("the guard's tries", self.tries, least=1)

    def decision(self, cause: str) -> Decision:
        return _DECISIONS[self.on_spike if cause == "spike" else self.on_nan]


@dataclass
class Guarding:
    """What the attempts of one launch have in common."""

    guard: Guard
    name: str
    alert: Callable[[Incident], None]
    replay_command: Callable[[int], str]  # For a step.
    sound_step: int = 0  # The checkpoints from the newest one up to this step on may be needed, and are not pruned.
    tries: int = 0  # The incidents since a sound step came after all of them,
    furthest: int = 0  # and the highest of their steps.


class GuardError(MilepostError):
    """The guard has stopped training."""


class GoingBack(BaseException):
    """Leaves the loop between two steps. Whoever drives the loop begins the next attempt, and enters it again."""


def cannot_go_back(reason: str) -> GuardError:
    return GuardError(
        f"the guard cannot go back within this process, since {reason}. Run the same command again, and it goes back"
    )
