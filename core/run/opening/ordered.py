"""What becomes of a launch in a process that has an order from one of Milepost's commands."""

import dataclasses
import math
import os
from pathlib import Path
from typing import NamedTuple

from milepost.core.run.launch import Launch, Replay
from milepost.core.run.mirroring import Mirrors, NoMirrors
from milepost.core.run.opening.naming import asked_name, count_own_runs, is_scripts_own
from milepost.core.run.opening.swept import under_sweep
from milepost.core.store.folder import RunFolder
from milepost.core.store.orders import CheckOrder, Order, ReplayOrder, current_order
from milepost.core.store.records import Retention
from milepost.core.store.references import parse_reference

_is_taken = False


class Ordered(NamedTuple):
    launch: Launch
    mirrors: Mirrors
    order: Order | None = None  # Only for the run that it is addressed to.


def follow_order(launch: Launch, mirrors: Mirrors) -> Ordered:
    """The launch as this process's order wants it. Every rank calls this."""
    order = current_order()
    if isinstance(order, CheckOrder):
        return _under_check(launch, order)
    if isinstance(order, ReplayOrder):
        return _under_replay(launch, order)
    launch, trial = under_sweep(launch)
    return Ordered(launch, mirrors, trial)


def _takes_order(launch: Launch) -> bool:
    """An order is for one run: the first that the script itself opens with a state."""
    global _is_taken
    if _is_taken or not is_scripts_own(launch):
        return False
    _is_taken = True
    return True


def _under_check(launch: Launch, order: CheckOrder) -> Ordered:
    if launch.root == order.root and launch.goes_on_after is not None:  # A second attempt: set-up was counted as steps.
        return Ordered(launch, NoMirrors(), order)
    if not _takes_order(launch):
        return _set_aside(launch, order.scratch, f"others-{order.number}")
    rewind = None if order.resume is None else str(order.resume)
    changed = dataclasses.replace(
        _moved(launch, order.root),
        name=launch.name or "check",
        rewind=rewind,
        save_every=None,
        save_minutes=math.inf,
        retention=Retention(),
        guard=None,
    )
    return Ordered(changed, NoMirrors(), order)


def _under_replay(launch: Launch, order: ReplayOrder) -> Ordered:
    folder = RunFolder(Path(order.run))
    name = asked_name(launch)
    if (name == folder.name or count_own_runs() == order.runs_before) and _takes_order(launch):
        replay = Replay(folder, order.first, order.end, order=order)
        changed = dataclasses.replace(launch, name=folder.name, root=folder.path.parent, replay=replay)
        return Ordered(changed, NoMirrors(), order)
    if name is not None and is_scripts_own(launch) and not launch.root.is_relative_to(order.scratch):
        earlier = RunFolder(launch.root / name)
        if earlier.exists() and earlier.checkpoints():  # A stage before the one that is replayed is not trained again.
            launch = dataclasses.replace(launch, fork=name)
    return _set_aside(launch, order.scratch, "others")


def _set_aside(launch: Launch, scratch: Path, folder: str) -> Ordered:
    """Another run of the script is recorded in the scratch folder, so that the real one stays as it is."""
    if not launch.recorded or launch.replay is not None or launch.root.is_relative_to(scratch):
        return Ordered(launch, NoMirrors())
    return Ordered(_moved(launch, scratch / folder), NoMirrors())


def _moved(launch: Launch, root: Path) -> Launch:
    fork = launch.fork
    if fork is not None and RunFolder(launch.root / parse_reference(fork).run).exists():
        fork = os.path.abspath(launch.root / fork)
    return dataclasses.replace(launch, root=root, fork=fork, rewind=None)
