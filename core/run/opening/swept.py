"""Which of a script's runs becomes a sweep's trial, and what that changes about its launch."""

import math
import os
import shlex
from dataclasses import replace
from pathlib import Path

from milepost.core.errors import UsageError
from milepost.core.run.launch import Launch
from milepost.core.run.opening.naming import asked_name, count_own_runs, is_scripts_own
from milepost.core.store.folder import RunFolder
from milepost.core.store.orders import VARIABLE, SweepOrder, current_order
from milepost.core.store.sweeps import SweepFolder, TrialNote

_taken: tuple[SweepOrder, str | None] | None = None  # With the script's own name for the trial.


def awaited_trial() -> SweepOrder | None:
    """The order of a sweep that has launched this process, until a run has taken it."""
    order = current_order()
    return order if isinstance(order, SweepOrder) else None


def under_sweep(launch: Launch) -> tuple[Launch, SweepOrder | None]:
    """The launch, and its order if it is a trial."""
    global _taken
    if not launch.recorded or launch.replay is not None:
        return launch, None
    order = awaited_trial()
    if order is not None and _is_addressed(launch, order):
        _taken = order, launch.name
        del os.environ[VARIABLE]  # Or a process that the script starts would take its own run for the trial.
        return _as_trial(launch, order), order
    if _taken is not None:
        order, own_name = _taken
        if launch.name == order.trial or (launch.name == own_name and own_name is not None):  # It is opened again.
            return _as_trial(launch, order), order
        _refuse_doubt(launch, order, own_name)
    if order is not None:  # Trials that run side by side all open it.
        launch = replace(launch, lock_seconds=math.inf)
    return launch, None


def _is_addressed(launch: Launch, order: SweepOrder) -> bool:
    if not is_scripts_own(launch):
        return False
    name = asked_name(launch)
    if order.run is not None:
        return name in (order.run, order.trial)
    return count_own_runs() == order.runs_before or (name is not None and name in (order.parent, order.trial))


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


def _refuse_doubt(launch: Launch, order: SweepOrder, own_name: str | None) -> None:
    """Of two runs that follow each other, the first may be the second's teacher. A fork's parent tells which it is."""
    if order.run is not None or order.fork is not None or not is_scripts_own(launch):
        return
    root = Path(order.root)
    if RunFolder(root / order.trial).lock.is_held():  # This one lies within the trial.
        return
    refusal = (
        f"the command opens the run {own_name!r} and then {launch.name!r}. Say which is to be the trial, with --run. "
        f"Unless that is the first, remove what has been made of it: milepost rm {shlex.quote(order.sweep + '-*')}"
    )
    SweepFolder(root, order.sweep).write_note(order.trial, TrialNote(refusal=refusal))
    raise UsageError(refusal)
