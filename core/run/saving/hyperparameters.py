"""Keeping the changed settings of optimizers and schedulers from being overwritten by the state that a fork restores.

Restoring an optimizer brings back its learning rate along with its moments. So each checkpoint also notes how
optimizers and schedulers were constructed, and whatever a fork constructs differently is applied after the restore.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, LRScheduler

# A path in the state, then a dict per parameter group of an optimizer, or one dict for a scheduler.
Settings = dict[str, list[dict[str, Any]]]
_NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable")
# A scheduler's progress, and the rates that it takes from its optimizer.
_PROGRESS = ("last_epoch", "base_lrs", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i")
# Settings that SequentialLR and OneCycleLR keep only under private names.
_PRIVATE = ("_milestones", "_schedule_phases", "_anneal_func_type")


class Change(NamedTuple):
    owner: str
    group: int
    key: str
    old: Any
    new: Any


def constructed_settings(state: Mapping[Any, Any]) -> Settings:
    settings: Settings = {}
    for path, target in _leaves(state):
        if isinstance(target, Optimizer):
            settings[path] = [_settings_in(group, _NOT_SETTINGS) for group in target.param_groups]
        elif isinstance(target, LRScheduler):
            public = {key: value for key, value in vars(target).items() if key[0] != "_" or key in _PRIVATE}
            settings[path] = [_settings_in(public, _PROGRESS)]
    return settings


def changed_settings(old: Settings, new: Settings) -> list[Change]:
    return [
        Change(path, index, key, before[key], value)
        for path, groups in new.items()
        for index, (before, after) in enumerate(zip(old.get(path, ()), groups, strict=False))
        for key, value in after.items()
        # Under a scheduler `lr` is only the schedule's first value, and `initial_lr` is the rate that was asked for.
        if before.get(key, value) != value and not (key == "lr" and "initial_lr" in before and "initial_lr" in after)
    ]


def apply_changes(state: Mapping[Any, Any], changes: list[Change]) -> None:
    leaves = dict(_leaves(state))
    for change in changes:
        owner = leaves[change.owner]
        if isinstance(owner, LRScheduler):
            setattr(owner, change.key, copy.copy(change.new))
            if isinstance(owner, CosineAnnealingWarmRestarts) and change.key == "T_0":  # It steps by T_i alone.
                owner.T_i = owner.T_i // change.old * change.new
            continue
        group = owner.param_groups[change.group]
        if change.key != "lr":
            _assign(group, change.key, change.new)
        if change.key in ("lr", "initial_lr"):
            # Where a schedule has moved the rate since, the new rate continues from the same point of it.
            _assign(group, "lr", float(group["lr"]) / change.old * change.new if change.old else change.new)
            for scheduler in leaves.values():
                if isinstance(scheduler, LRScheduler) and scheduler.optimizer is owner:
                    _follow(scheduler, change)


def _follow(scheduler: LRScheduler, change: Change) -> None:
    group = scheduler.optimizer.param_groups[change.group]
    for attribute, key in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
        if hasattr(scheduler, attribute) and key in group:
            getattr(scheduler, attribute)[change.group] = copy.deepcopy(group[key])


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), Tensor):
        group[key].fill_(value)  # A compiled step holds on to this very tensor.
    else:
        group[key] = value


def _settings_in(values: Mapping[str, Any], but: tuple[str, ...]) -> dict[str, Any]:
    read = {
        key: value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        for key, value in values.items()
    }
    return {key: copy.deepcopy(value) for key, value in read.items() if key not in but and _is_plain(value)}


def _leaves(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, target in state.items():
        if isinstance(target, Mapping) and not hasattr(target, "state_dict"):
            yield from _leaves(target, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", target
            if isinstance(target, LRScheduler):
                yield from _leaves(dict(enumerate(getattr(target, "_schedulers", ()))), f"{prefix}{name}.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | Counter):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    return value is None or isinstance(value, bool | int | float | str)
