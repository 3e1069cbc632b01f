"""How far the data and the schedules of a state have got, to notice code that moves them again after a resume."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from milepost.core.checkpoint.encode import describe
from milepost.core.checkpoint.state import objects_in
from milepost.core.run.batches.batches import Batches


def progress_of(state: Mapping[Any, Any]) -> dict[str, int]:
    return {
        describe(path): target.position if isinstance(target, Batches) else target.last_epoch
        for path, target in objects_in(state)
        if isinstance(target, Batches) or (isinstance(target, LRScheduler) and hasattr(target, "last_epoch"))
    }


def moved_since(before: Mapping[str, int], state: Mapping[Any, Any]) -> list[str]:
    return [name for name, now in progress_of(state).items() if before.get(name, now) != now]
