"""What a launch has constructed differently from the run that it continues, and how a fork applies that.

Restoring an object brings back its settings along with its progress. So each checkpoint also has an outline of the
state as it was constructed, and each value is seen three times: as the parent constructed it, as the parent saved it,
and as this launch has constructed it. Where the first and the last differ, the loaded state is edited.
"""

import copy
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from milepost.core.checkpoint.encode import KeyPath, describe
from milepost.core.checkpoint.extras import inner_optimizers
from milepost.core.checkpoint.generators import GLOBAL_GENERATORS, Generator, generators_within, is_generator
from milepost.core.checkpoint.reach import within
from milepost.core.checkpoint.state import RESERVED, capture_object, is_torchdata_loader, objects_in
from milepost.core.checkpoint.values import Values
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.run.batches.batches import Batches
from milepost.core.run.saving.outline import NO_SETTING, is_parameter_group, is_plain, outline
from milepost.core.run.saving.schedules import ConstructedSchedule, is_scheduler_state, schedulers_within
from milepost.core.run.saving.seeds import branch, changed_seeds, mark, with_seeds
from milepost.core.store.volatile import is_volatile

_RATE = re.compile(r"(^|[_.])(lrs?|learning_rates?)$|^_?rate$")
_DERIVED = ("base_lrs", "_last_lr")  # A scheduler has them from its optimizer.
_MAX_LISTED = 20


@dataclass(frozen=True)
class Part:
    """The state of an object, or of an optimizer that a wrapper leaves out of its own."""

    name: str
    place: KeyPath  # Where a checkpoint has it.
    target: Any
    state: Any


def parts_of(objects: Mapping[Any, Any]) -> list[Part]:
    """Every rank calls this, since a `state_dict` may be collective."""
    parts = []
    for path, target in objects_in(objects):
        if is_generator(target) or is_torchdata_loader(target):  # All that these save is progress.
            continue
        name = describe(path)
        parts.append(Part(name, path, target, capture_object(target)))
        for inner, optimizer in inner_optimizers(target).items():
            place = (RESERVED, "extras", name, "inner optimizers", inner)
            parts.append(Part(f"{name}.{inner}", place, optimizer, optimizer.state_dict()))
    return parts


def as_constructed(objects: Mapping[Any, Any]) -> dict[str, Any]:
    """The entry `constructed` of a checkpoint."""
    modules = [one for _, held in objects_in(objects) for _, one in within(held) if isinstance(one, nn.Module)]
    parameters = {p.data_ptr() for module in modules for p in module.parameters() if type(p) is nn.Parameter}
    return {
        "objects": {part.name: outline(part.state, parameters) for part in parts_of(objects)},
        "generators": {name: mark(one) for name, one in (GLOBAL_GENERATORS | _generators(objects)).items()},
    }


def from_format_1(saved: Mapping[Any, Any], parts: list[Part]) -> dict[str, Any]:
    """`as_constructed` for format 1, whose `optimizers` has a dict for each parameter group and torch scheduler."""
    noted = saved[RESERVED]["optimizers"]

    def of_scheduler(key: str, state: Mapping[str, Any]) -> dict[str, Any]:
        settings = dict(noted.get(key, [{}])[0])
        if "base_lrs" in state:
            settings["base_lrs"] = state["base_lrs"]
        if "_schedulers" in state:
            settings["_schedulers"] = [of_scheduler(f"{key}.{i}", one) for i, one in enumerate(state["_schedulers"])]
        return settings

    outlines = {}
    for part in parts:
        key = ".".join(map(str, part.place))
        state = _find(saved, part.place)
        if isinstance(part.target, Optimizer) and key in noted:
            outlines[part.name] = outline({"param_groups": noted[key]})
        elif is_scheduler_state(state) or key in noted:
            outlines[part.name] = outline(of_scheduler(key, state))
    return {"objects": outlines, "generators": {}}


class Treatment(Enum):
    APPLY = auto()
    REFUSE = auto()
    KEEP = auto()  # It may differ by chance. The fork says so, in case it is a setting.
    PASS = auto()  # It is no setting, or it follows from another.


@dataclass(frozen=True)
class Difference:
    """A value that was constructed differently. `old` and `new` are outlines, and `value` is what `new` outlines."""

    part: Part
    keys: KeyPath
    old: Any
    new: Any
    value: Any
    bases: tuple[Any, Any]  # For a rate, the two that it is a multiple of.

    @property
    def key(self) -> str:
        """The nearest key that is a name."""
        return next((key for key in reversed(self.keys) if isinstance(key, str)), "")

    @property
    def holders(self) -> list[Any]:
        """The containers around the value, outermost first."""
        return [_find(self.part.state, self.keys[:depth]) for depth in range(len(self.keys))]

    @property
    def is_of_schedule(self) -> bool:
        return any(map(is_scheduler_state, self.holders))

    @property
    def group(self) -> dict[str, Any]:
        """The parameter group that it belongs to, or an empty dict."""
        return next(filter(is_parameter_group, self.holders), {})

    def text(self) -> str:
        depth = max((depth for depth, key in enumerate(self.keys) if isinstance(key, str)), default=0)
        name = self.key + _subscripts(self.keys[depth + bool(self.key) :])
        owner = self.part.name + _subscripts(self.keys[:depth])
        if isinstance(self.old, tuple) or isinstance(self.new, tuple):
            return f"{name or 'the value'} of {owner}"
        return f"{name or 'the value'}={_shown(self.new)} of {owner} (was {_shown(self.old)})"


class Changes:
    """All that differs between `new`, which outlines `parts`, and the loaded checkpoint `saved`. Nothing is edited yet.

    With `only_optimizers` the caller sees to all other objects and to the seed, as the trainer does by its config.
    """

    def __init__(
        self,
        objects: Mapping[Any, Any],
        parts: list[Part],
        new: Mapping[str, Any],
        saved: Mapping[Any, Any],
        *,
        is_fork: bool,
        only_optimizers: bool,
    ) -> None:
        old = saved[RESERVED]["constructed"]
        self._objects = objects
        self._seeds = {}
        if only_optimizers:
            parts = [part for part in parts if isinstance(part.target, Optimizer | LRScheduler)]
        else:
            self._seeds = changed_seeds(old["generators"], new["generators"], thorough=is_fork)
        draws = {name: one["draws"] for name, one in new["generators"].items()}
        self._drew_alike = all(draws.get(name, one["draws"]) == one["draws"] for name, one in old["generators"].items())

        self._found: dict[Treatment, list[Difference]] = {treatment: [] for treatment in Treatment}
        self._edits: list[tuple[KeyPath, Any]] = []
        for part in parts:
            before = old["objects"].get(part.name, NO_SETTING)
            for one in _differences(part, (), before, new["objects"][part.name]):
                place = (*part.place, *one.keys)
                stored = _find(saved, place)
                if stored is NO_SETTING:  # The parent has dropped it since.
                    continue
                treatment = _judge(one, stored, drew_alike=self._drew_alike)
                if treatment is Treatment.REFUSE and only_optimizers:
                    # What a config says holds, whatever a callback has made of the parent's value.
                    treatment = Treatment.APPLY
                self._found[treatment].append(one)
                if treatment is Treatment.APPLY:
                    self._edits.append((place, _applied(one, stored)))
        self._schedules = self._changed_schedules() if is_fork else []

    def __bool__(self) -> bool:
        return bool(self._edits or self._seeds or self._schedules)

    def refuse_the_impossible(self) -> None:
        refused = [one.text() for one in self._found[Treatment.REFUSE]]
        if refused:
            raise UsageError(
                f"this fork cannot apply {_listed(refused)}: training has changed that since the parent constructed "
                "it, so a new starting value has no meaning here. Construct it as the parent did. To give it another "
                "value from here on, assign that in the fork's first step"
            )

    def edit(self, saved: dict[Any, Any]) -> None:
        """Before `saved` is restored."""
        for place, value in self._edits:
            _replaced(saved, place, copy.deepcopy(value))

    def finish(self, step: int) -> None:
        """After it is restored."""
        for schedule in self._schedules:
            schedule.catch_up()
        for name, generator in _generators(self._objects).items():
            if name not in self._seeds:
                continue
            before, now = self._seeds[name]
            if isinstance(generator, torch.Generator) and mark(generator)["seed"] not in (before, None):
                del self._seeds[name]  # The script seeds it as it goes, so its first seed was no setting.
            else:
                branch(generator, now, step)  # Not by rank: ranks that seed a sampler alike need it to stay alike.

    def seeded(self, rng: dict[str, Any], step: int, rank: int) -> dict[str, Any]:
        return with_seeds(rng, {name: now for name, (_, now) in self._seeds.items()}, step, rank)

    def tell_fork(self) -> None:
        applied = [one.text() for one in self._found[Treatment.APPLY] if _is_worth_naming(one)]
        applied += [_seed_text(name, *seeds) for name, seeds in self._seeds.items()]
        if applied:
            logger.info(f"this fork applies {_listed(applied)}")
        for path, target in objects_in(self._objects):
            if isinstance(target, Values):
                for name in target.state_dict().get("_restoring", {}).get("pickled", ()):
                    logger.info(f"{name} of {describe(path)} is a pickle, and so the parent's in all its settings")
        kept = [one.text() for one in self._found[Treatment.KEEP]]
        if kept:
            logger.warning(
                f"this fork does not apply {_listed(kept)}. Its set-up has drawn other random numbers than its "
                "parent's, so that may differ by chance. If it is a setting, seed both alike"
            )

    def tell_resume(self) -> None:
        found = [one for one in self._found[Treatment.APPLY] + self._found[Treatment.REFUSE] if _is_worth_naming(one)]
        lost = [one.text() for one in found if _is_certain(one) or self._drew_alike]
        lost += [_seed_text(name, *seeds) for name, seeds in self._seeds.items()]
        if lost:
            logger.warning(f"the checkpoint's settings replace {_listed(lost)}. To change them, fork the run.")

    def _changed_schedules(self) -> list[ConstructedSchedule]:
        schedulers = {id(one): one for _, held in objects_in(self._objects) for one in schedulers_within(held)}
        owners = {}
        changed: dict[Any, set[str]] = {}
        for one in self._found[Treatment.APPLY] + self._found[Treatment.PASS]:
            if not one.is_of_schedule:
                continue
            for scheduler in schedulers_within(one.part.target):
                owners[scheduler.optimizer] = one.part.name
                changed.setdefault(scheduler.optimizer, set()).add(one.key)
        return [
            ConstructedSchedule(owners[optimizer], [s for s in schedulers.values() if s.optimizer is optimizer], keys)
            for optimizer, keys in changed.items()
        ]


def _differences(part: Part, keys: KeyPath, old: Any, new: Any) -> Iterator[Difference]:
    if old == NO_SETTING or new == NO_SETTING or _same(old, new):
        return
    value = _find(part.state, keys)
    if not _correspond(old, new, value, is_whole_state=not keys):
        if is_plain(value) or not isinstance(new, dict | list):
            yield Difference(part, keys, old, new, value, (old, new))
    elif isinstance(new, list):
        for index, (before, now) in enumerate(zip(old, new, strict=False)):
            yield from _differences(part, (*keys, index), before, now)
    else:
        for key in new:
            if key == "lr" and all({"lr", "initial_lr"} <= one.keys() for one in (old, new)):
                # Under a scheduler `lr` is only the first value, and `initial_lr` is the rate that was asked for.
                bases = (old["initial_lr"], new["initial_lr"])
                if old[key] != new[key] or bases[0] != bases[1]:
                    yield Difference(part, (*keys, key), old[key], new[key], value[key], bases)
            else:
                yield from _differences(part, (*keys, key), old.get(key, NO_SETTING), new[key])


def _correspond(old: Any, new: Any, value: Any, *, is_whole_state: bool) -> bool:
    """Whether two outlines are compared item by item. What does not fit in a whole state is for `restore` to report."""
    if not (type(old) is type(new) and isinstance(new, dict | list)):
        return False
    if is_whole_state or not is_plain(value) or is_parameter_group(value):
        return True
    if isinstance(new, list):
        return len(old) == len(new) or any(map(is_parameter_group, value))
    return old.keys() == new.keys() or (is_scheduler_state(value) and old.keys() <= new.keys())


def _judge(one: Difference, stored: Any, *, drew_alike: bool) -> Treatment:
    """`stored` is what the parent saved. Unless the two set-ups `drew_alike`, a difference may be mere chance."""
    has_moved = not _same(outline(stored), one.old)
    if _is_rate(one, stored):
        return Treatment.APPLY
    if _is_certain(one):
        if not has_moved:
            return Treatment.APPLY
        is_cycled = one.key in ("momentum", "betas") and "max_momentum" in one.group
        if one.is_of_schedule or is_cycled:
            return Treatment.PASS
        return Treatment.REFUSE
    is_single = not isinstance(one.new, tuple | list) and not any(isinstance(key, int) for key in one.keys)
    if not has_moved:
        # The weights were trained with the parent's random features, masks and orders.
        is_array = isinstance(one.value, torch.Tensor | np.ndarray) and not is_single
        if is_array and not drew_alike:
            return Treatment.KEEP
        return Treatment.APPLY
    if not is_single or is_volatile(one.key) or isinstance(one.part.target, Batches):
        return Treatment.PASS  # It is trained, measured, or data.
    if drew_alike:
        return Treatment.REFUSE
    return Treatment.KEEP


def _is_certain(one: Difference) -> bool:
    """Whether it is a setting, whatever its name and its look."""
    return bool(one.group or one.is_of_schedule or _RATE.search(one.key))


def _is_rate(one: Difference, stored: Any) -> bool:
    are_numbers = all(isinstance(base, int | float) for base in one.bases)
    return bool(_RATE.search(one.key)) and are_numbers and isinstance(outline(stored), int | float)


def _applied(one: Difference, stored: Any) -> Any:
    if not _is_rate(one, stored) or _same(outline(stored), one.old):
        return copy.deepcopy(one.value)
    before, now = one.bases
    if before in (0, now):
        return copy.deepcopy(stored)
    return stored / before * now  # The new rate goes on from the same point of the schedule.


def _is_worth_naming(one: Difference) -> bool:
    return one.key not in _DERIVED and not (one.key == "lr" and "initial_lr" in one.group)


def _generators(objects: Mapping[Any, Any]) -> dict[str, Generator]:
    return {
        f"{describe(place)}.{path}".rstrip("."): generator
        for place, held in objects_in(objects)
        for path, generator in generators_within(held).items()
    }


def _find(state: Any, keys: KeyPath) -> Any:
    for key in keys:
        has_key = isinstance(state, Mapping) and key in state
        has_index = isinstance(state, list | tuple | deque) and key in range(len(state))
        if not (has_key or has_index):
            return NO_SETTING
        state = state[key]
    return state


def _replaced(state: Any, keys: KeyPath, value: Any) -> Any:
    """`state` with `value` at `keys`. It is changed in place, but for its tuples."""
    if not keys:
        return value
    key = keys[0]
    item = _replaced(state[key], keys[1:], value)
    if isinstance(state, tuple):
        return (*state[:key], item, *state[key + 1 :])
    state[key] = item
    return state


def _same(old: Any, new: Any) -> bool:
    return bool(old == new) or repr(old) == repr(new)  # NaN does not equal itself.


def _seed_text(name: str, before: Any, now: Any) -> str:
    if before is None:
        before = "not set"
    return f"seed={now} of {name} (was {before})"


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    return f"{value!r:.60}"


def _subscripts(keys: KeyPath) -> str:
    return describe(keys).removeprefix("state")


def _listed(texts: list[str]) -> str:
    listed = ", ".join(texts[:_MAX_LISTED])
    if len(texts) > _MAX_LISTED:
        listed += f" and {len(texts) - _MAX_LISTED} more"
    return listed
