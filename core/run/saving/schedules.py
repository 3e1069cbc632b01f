"""Putting a fork on the learning rate schedule that it has constructed.

Most of torch's schedulers compute a rate from the one before, so new settings alone would not get them there.
"""

import copy
import inspect
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from milepost.core.checkpoint.reach import within
from milepost.core.errors import UsageError

# A change in these alone needs no catching up: a decay by steps goes on from the rate that it has reached.
_GO_ON = {"base_lrs", "_last_lr", "gamma", "step_size", "milestones"}
_BOUNDS = ("eta_min", "max_lrs", "total_steps")  # With one of these, the rate is no multiple of the base rate.


def is_scheduler_state(value: Any) -> bool:
    return isinstance(value, dict) and ("base_lrs" in value or "_schedulers" in value)


def schedulers_within(target: Any) -> list[LRScheduler]:
    return [one for _, one in within(target) if isinstance(one, LRScheduler)]


class ConstructedSchedule:
    """The schedulers of one optimizer, before any state is loaded. `changed` names what differs in their states."""

    def __init__(self, owner: str, schedulers: Iterable[LRScheduler], changed: Collection[Any]) -> None:
        self._owner = owner
        self._all = list(schedulers)
        self._optimizer = self._all[0].optimizer
        self._rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        parts = [part for one in self._all for part in schedulers_within(one)[1:]]
        outermost = [one for one in self._all if one not in parts]
        is_bounded = "base_lrs" in changed and any(getattr(one, name, None) for one in self._all for name in _BOUNDS)
        self._starts = []
        if (is_bounded or not _GO_ON.issuperset(changed)) and all(map(_steps_unaided, outermost)):
            self._starts = [(one, _position(one), copy.deepcopy(one.state_dict())) for one in outermost]

    def catch_up(self) -> None:
        """Once the parent's state is loaded: go through the new schedule, as far as the parent had come in its own."""
        groups = self._optimizer.param_groups
        behind = [(_position(one) - first, one, state) for one, first, state in self._starts]
        if any(steps > 0 for steps, _, _ in behind):
            added = groups[len(self._rates) :]  # No schedule tells where the rate of a later group would be.
            kept = [float(group["lr"]) for group in added]
            _set_rates(groups, self._rates)
            for steps, one, state in sorted(behind, key=lambda entry: entry[0]):  # A warm-up comes first.
                one.load_state_dict(copy.deepcopy(state))
                self._step(one, steps)
            _set_rates(added, kept)
        for one in self._all:
            if hasattr(one, "_last_lr"):
                one._last_lr = [copy.deepcopy(group["lr"]) for group in groups]

    def _step(self, scheduler: LRScheduler, steps: int) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # torch would warn that the optimizer has not stepped.
                for _ in range(steps):
                    scheduler.step()
        except Exception as error:
            raise UsageError(
                f"the new schedule of {self._owner} does not reach its step {steps}, where this fork begins: {error}. "
                "Make the schedule longer, or fork from an earlier step"
            ) from error


def _steps_unaided(scheduler: LRScheduler) -> bool:
    """ReduceLROnPlateau does not: it needs the metrics of the past."""
    inputs = inspect.signature(scheduler.step).parameters.values()
    return not any(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in inputs)


def _position(scheduler: LRScheduler) -> int:
    """A ChainedScheduler leaves the counting to its parts."""
    return next((int(one.last_epoch) for one in schedulers_within(scheduler) if hasattr(one, "last_epoch")), 0)


def _set_rates(groups: list[dict[str, Any]], rates: list[float]) -> None:
    for group, rate in zip(groups, rates, strict=False):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)  # A compiled step holds on to this very tensor.
        else:
            group["lr"] = rate
