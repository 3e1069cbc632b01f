"""Which of a script's runs becomes a sweep's trial, and what that changes about its launch."""

import math
import os
from dataclasses import replace
from pathlib import Path

from milepost.core.errors import UsageError
from milepost.core.ranks.group import place
from milepost.core.run.launch import Launch
from milepost.core.run.opening.naming import asked_name, count_own_runs
from milepost.core.store.files import StrPath
from milepost.core.store.folder import RunFolder
from milepost.core.store.orders import VARIABLE, SweepOrder, current_order
from milepost.core.store.sweeps import SweepFolder, TrialNote

_taken: tuple[SweepOrder, Launch] | None = None  # With the launch as the script has asked for it.


def trial_for(name: str | None) -> SweepOrder | None:
    """The order that the script's next run will take, if the script gives that run this name."""
    order = current_order()
    if not isinstance(order, SweepOrder):
        return None
    if order.run is not None:
        return order if name in (order.run, order.trial) else None
    if count_own_runs() == order.runs_before or (name is not None and name in (order.parent, order.trial)):
        return order
    return None


def trials_folder(folder: StrPath, run: str) -> str:
    """A subfolder, if the run is a trial. All trials have the same command, and would replace each other's files."""
    if _taken is None or _taken[0].trial != run or Path(folder).name == run:
        return os.fspath(folder)
    return os.path.join(folder, run)


def under_sweep(launch: Launch) -> tuple[Launch, SweepOrder | None]:
    """The launch, and its order if it is a trial."""
    global _taken
    if not launch.recorded or launch.replay is not None or launch.is_teacher:
        return launch, None
    order = trial_for(asked_name(launch))
    if order is not None and (launch.has_state or _may_do_without_state(order)):
        _taken = order, launch
        del os.environ[VARIABLE]  # Or a process that the script starts would take its own run for the trial.
        if not launch.has_state:
            is_again = RunFolder(Path(order.root, order.trial)).exists()  # With nothing saved, it begins afresh.
            goes_on_after = -1 if is_again else None
            launch = replace(launch, must_be_new=False, may_count=True, goes_on_after=goes_on_after)
        return _as_trial(launch, order), order
    if _taken is not None:
        order, first = _taken
        if launch.name == order.trial or (launch.has_state and launch.name is not None and launch.name == first.name):
            return _as_trial(launch, order), order  # It is opened again.
        if launch.has_state:
            _refuse_doubt(order, first, launch)
    if launch.has_state and (_taken is not None or current_order() is not None):
        launch = replace(launch, lock_seconds=math.inf)  # Trials that run side by side all open it.
    return launch, None


def _may_do_without_state(order: SweepOrder) -> bool:
    """As a run of `track` or `milepost.wandb` must. Under torchrun, each rank may have one of those."""
    return order.fork is None and order.share is None and place()[0] == 0


def _as_trial(launch: Launch, order: SweepOrder) -> Launch:
    return replace(
        launch,
        name=order.trial,
        root=Path(order.root),
        fork=order.fork or launch.fork,
        rewind=None,
        labels={**launch.labels, "group": (order.sweep,)},
        meta={**launch.meta, "sweep": {"name": order.sweep, "values": order.values}},
        resume_command=lambda name: order.resume_command,
    )


def _refuse_doubt(order: SweepOrder, first: Launch, second: Launch) -> None:
    """Of two runs that follow each other, the first may be the second's teacher. A fork's parent tells which it is."""
    if order.run is not None or order.fork is not None:
        return
    root = Path(order.root)
    if first.has_state and RunFolder(root / order.trial).lock.is_held():  # The second lies within the trial.
        return
    folder = SweepFolder(root, order.sweep)
    refusal = (
        f"the command opens the run {first.name!r} and then {second.name!r}. Say which is to be the trial, with --run. "
        f"Unless that is the first, remove what has been made of it: {folder.removal_command()}"
    )
    folder.write_note(order.trial, TrialNote(refusal=refusal))
    raise UsageError(refusal)
