"""Accelerate's count of the batches since the last update. It decides which step has the next, and is in no state."""

import gc
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from milepost.core.checkpoint.optimizers import optimizers_within
from milepost.core.checkpoint.state import objects_in


class Accumulation:
    """A script never shows us its `Accelerator`, so it is found among the process's objects, by its optimizers."""

    def __init__(self, objects: Mapping[Any, Any]) -> None:
        self._objects = objects

    def batches(self) -> int:
        return max((one.step % one.gradient_accumulation_steps for one in self._accelerators), default=0)

    def set_batches(self, count: int) -> None:
        for one in self._accelerators:
            one.step = count
            one.sync_gradients = not count

    @cached_property
    def _accelerators(self) -> list[Any]:
        module = sys.modules.get("accelerate.accelerator")
        if module is None or not module.AcceleratorState._shared_state:
            return []
        kinds = [module.Accelerator, *module.Accelerator.__subclasses__()]
        ours = [one for _, target in objects_in(self._objects) for one in optimizers_within(target).values()]
        found = [one for one in gc.get_referrers(*kinds) if type(one) in kinds]  # An object refers to its class.
        return [one for one in found if any(its in ours for its in _optimizers_of(one))]


def _optimizers_of(accelerator: Any) -> list[Any]:
    return [one for wrapper in getattr(accelerator, "_optimizers", ()) for one in optimizers_within(wrapper).values()]
