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

    Args:
        name: The run's name, and that of its folder. Without one, each launch is a new run, unless `MILEPOST_RUN` names
            it or SLURM has requeued the job.
        config: The settings: a dict, a dataclass, a namespace, Hydra's config or any other object that holds settings.
            A resume with other values is refused, except for secrets and the keys in `may_change`.
        state: What checkpoints hold, by name: objects with `state_dict` and `load_state_dict`, random generators, and
            dicts of those. The global generators are always saved. Plain variables go into a `Values`.
        root: The folder that holds the runs. The default is `MILEPOST_ROOT`, or else `./runs`.
        mongo: The URL of a MongoDB database that mirrors the run. The default is `MILEPOST_MONGO_URL`.
        bucket: An `s3://BUCKET/PREFIX` that mirrors the run. A machine that lacks the run resumes it from there. The
            default is `MILEPOST_BUCKET_URL`.
        tags: Words to select the run by. A resume does not compare this label or the next three. It applies those that
            the script has changed, and undoes no edit that was made elsewhere.
        notes: Free text about the run.
        group: The name of a set of related runs.
        project: The name of the project that the run belongs to.
        save_every: Save a checkpoint every so many steps.
        save_minutes: Save a checkpoint every so many minutes. With neither option, the run saves about every ten
            minutes and keeps the last two of those checkpoints.
        keep_last: Keep only so many of the newest checkpoints, and those that the next three options protect. Without
            it, every checkpoint that you asked for is kept.
        keep_every: Also keep the checkpoints whose step is a multiple of this.
        keep_best: Also keep so many of the best checkpoints by `best_metric`.
        keep_first: Also keep the first checkpoint, from which every later step can be replayed.
        best_metric: The curve that ranks checkpoints. Only a checkpoint whose step has a point of it competes.
        best_mode: Whether the least or the greatest value of `best_metric` is best.
        store_once: Write a tensor that does not change, such as a frozen model's, once per run and not at every save.
        may_change: The dotted keys of `config` that a resume may change, such as `["data.workers"]`.
        volatile: Names or patterns of curves that read the clock or the machine, such as `["rate/*"]`. A resume does
            not compare them. The usual names for time, speed and memory are known already.
        guard: A `Guard`, which goes back and tries again when a curve is not finite or has a spike.
        fork: Start this run from another run's checkpoint, such as `"a@500"`. The same call again resumes the fork.
        rewind: Take this run back to its checkpoint at this step, or to `"best"`. The later steps become an abandoned
            tail. The same call again continues the new branch.
        deterministic: Use deterministic kernels only, which an exact resume on CUDA needs.
        alone: Under torchrun, make a run of this process only. Otherwise every rank calls `start`, and they share one
            run.
        system: Log the load of the CPU, the memory and the GPU under `system/`.
        tensorboard: Forward the run to TensorBoard. `True` writes to `tensorboard/` in the run's folder. A folder or an
            `s3://BUCKET/PREFIX` gets a subfolder with the run's name.
        wandb: Forward the run to W&B. Give `True`, or a dict with arguments of `wandb.init`.
    """
    options = Options.checked({key: value for key, value in locals().items() if key in Options.model_fields})
    objects = checked_state(state)
    if guard is not None and not objects:
        raise UsageError("a guard goes back to a checkpoint, so it needs a `state` such as {'model': model, …}")
    open_attempt = partial(options.open_attempt, objects)
    attempt = open_attempt(dataclasses.replace(options.launch(name, config), may_count=True))
    return ActiveRun(StepCounter(attempt, open_attempt), RunFolder(attempt.launch.root / attempt.name).path)
