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
    """When a curve is not finite or has a spike, go back to a checkpoint and execute the steps again.

    If the value is then sound, training goes on as if nothing had happened. If it is bad again, you have four choices.
    `"stop"` fails the run. `"go_on"` trains on as if there were no guard. `"skip"` leaves out that step's update.
    `"other_data"` gives the step the next batch.

    Args:
        metric: The curve to watch, such as `"loss"`.
        on_nan: The choice for a NaN or an infinity that comes again.
        on_spike: The choice for a spike that comes again.
        tries: After so many incidents with no sound step after them, training stops.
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

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step  # That attempt starts no later than this.


def cannot_go_back(reason: str) -> GuardError:
    return GuardError(
        f"the guard cannot go back within this process, since {reason}. Run the same command again, and it goes back"
    )
