"""Whether a command line that names a stored run has anything left to do, before its main function is called."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from milepost.core.errors import DamageError
from milepost.core.notices import logger
from milepost.core.run.launch import Launch
from milepost.core.run.opening.claim import Claim
from milepost.core.run.opening.resuming import finished_at, is_new_rewind
from milepost.core.store import lineage
from milepost.core.store.checkpoints.checkpoint_file import verify_checkpoint
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import COMPLETED, AttemptRecord
from milepost.experiments.launch import messages


class Relaunch(Enum):
    HAS_WORK = auto()
    FINISHED = auto()
    OUTGROWN = auto()  # An attempt would store the line's old length, and so end the run's extension.


def judge_relaunch(claimed: Claim, folder: RunFolder) -> Relaunch:
    """It also says why a line does less than it seems to ask for."""
    launch = claimed.launch
    if not folder.exists():
        return Relaunch.HAS_WORK
    attempts = folder.attempts()
    if is_new_rewind(attempts, launch.rewind):
        return Relaunch.HAS_WORK
    if launch.rewind is not None:
        logger.info(messages.repeated_rewind(claimed.name, launch.rewind))
    if _is_finished(folder, attempts, launch):
        return Relaunch.FINISHED
    length = _length(launch.config)
    if _is_outgrown(folder, attempts, length):
        logger.info(messages.outgrown(claimed.name, length, claimed.resume_command))
        return Relaunch.OUTGROWN
    return Relaunch.HAS_WORK


def _is_finished(folder: RunFolder, attempts: Sequence[AttemptRecord], launch: Launch) -> bool:
    checkpoint = finished_at(folder, attempts, launch)
    if checkpoint is None:
        return False
    try:
        verify_checkpoint(checkpoint.path)
    except DamageError:  # An attempt will pass over it, and train those steps again.
        return False
    return True


def _length(config: Mapping[str, Any]) -> dict[str, int]:
    trainer = config["trainer"]
    return {key: trainer[key] for key in ("max_iter", "max_epochs") if trainer.get(key) is not None}


def _is_outgrown(folder: RunFolder, attempts: Sequence[AttemptRecord], length: dict[str, int]) -> bool:
    """Whether this repeats an earlier line of a run that has reached that line's last step and been extended since."""
    checkpoints = lineage.branch_checkpoints(lineage.branch(attempts), folder.all_checkpoints())
    attempts = [one for one in attempts if one.inherited_from is None]
    alike = [one for one in attempts if _length(one.config) == length]
    if not checkpoints or not alike:
        return False
    if "max_epochs" in length:  # Only an attempt that got there tells in which step they end.
        ends = [one.step for one in alike if one.status == COMPLETED and one.step is not None]
    else:
        ends = [length["max_iter"]]
    latest = _length(attempts[-1].config)
    is_extended = any(latest.get(key, math.inf) > count for key, count in length.items())
    return is_extended and any(end <= checkpoints[-1].step for end in ends)
