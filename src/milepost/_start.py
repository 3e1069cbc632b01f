"""`milepost.start`: the way in for a loop of one's own."""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal

from milepost._options import Options, checked_state
from milepost.core.errors import UsageError
from milepost.core.run.active_run import ActiveRun
from milepost.core.run.counting.step_counter import StepCounter
from milepost.core.run.guard import Guard
from milepost.core.store.files import StrPath
from milepost.core.store.folder import RunFolder


def start(
    name: str | None = None,
    config: Any = None,
    state: Mapping[str, Any] | None = None,
    *,
    root: StrPath | None = None,
    mongo: str | None = None,
    bucket: str | None = None,
    tags: Iterable[str] | None = None,
    notes: str | None = None,
    group: str | None = None,
    project: str | None = None,
    save_every: int | None = None,
    save_minutes: float | None = None,
    keep_last: int | None = None,
    keep_every: int | None = None,
    keep_best: int = 1,
    keep_first: bool = True,
    best_metric: str | None = None,
    best_mode: Literal["min", "max"] = "min",
    store_once: bool = False,
    may_change: Iterable[str] = (),
    volatile: Iterable[str] = (),
    guard: Guard | None = None,
    fork: StrPath | None = None,
    rewind: int | str | None = None,
    deterministic: bool = False,
    alone: bool = False,
    system: bool = False,
    tensorboard: bool | StrPath = False,
    wandb: bool | Mapping[str, Any] = False,
) -> ActiveRun:
    """Start the run `name`, or resume it and restore `state`. Use the result in a `with` block.

    `state` maps names to anything with `state_dict` and `load_state_dict`. A resume with another `config` is
    refused, except for the dotted keys in `may_change`. `fork="a@500"` starts a new run from another's checkpoint,
    and `rewind=500` takes this one back; repeating either call continues the branch that it began.
    `tags`, `notes`, `group` and `project` label the run. A relaunch applies those that it changes, and undoes no edit.
    A resume is compared with what was recorded, except for the curves that `volatile` names, such as `["rate/*"]`.
    `guard=milepost.Guard("loss")` goes back and tries again when that curve is not finite, or has a spike.
    With `store_once`, a tensor that does not change, as of a frozen model, is written once and not at every save.
    With `bucket="s3://…"` the run is mirrored there, and resumed from there if this machine lacks it.
    `system` logs the load of the CPU, the memory and the GPU. `tensorboard` (True, or a folder) and `wandb` (True, or
    the arguments of `wandb.init`) forward the run there.
    Under torchrun every rank calls this, and they share one run; with `alone`, the run is this process's own.
    """
    options = Options.checked({key: value for key, value in locals().items() if key in Options.model_fields})
    objects = checked_state(state)
    if guard is not None and not objects:
        raise UsageError("a guard goes back to a checkpoint, so it needs a `state` such as {'model': model, …}")
    open_attempt = partial(options.open_attempt, objects)
    attempt = open_attempt(dataclasses.replace(options.launch(name, config), may_count=True))
    return ActiveRun(StepCounter(attempt, open_attempt), RunFolder(attempt.launch.root / attempt.name).path)
