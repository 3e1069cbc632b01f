"""Whether a command line that names a stored run has anything left to do, before its main function is called."""

from enum import Enum, auto

from milepost.core.errors import DamageError
from milepost.core.notices import logger
from milepost.core.run.launch import Launch
from milepost.core.run.opening.claim import Claim
from milepost.core.run.opening.resuming import finished_at, is_new_rewind
from milepost.core.store.checkpoints.checkpoint_file import verify_checkpoint
from milepost.core.store.folder import RunFolder
from milepost.experiments.launch import messages


class Relaunch(Enum):
    HAS_WORK = auto()
    FINISHED = auto()
    OUTGROWN = auto()  # An attempt would store the line's old length, and so end the run's extension.


def judge_relaunch(claimed: Claim, folder: RunFolder) -> Relaunch:
    """It also says why a line does less than it seems to ask for."""
    launch = claimed.launch
    if not folder.exists() or is_new_rewind(folder.attempts(), launch.rewind):
        return Relaunch.HAS_WORK
    if launch.rewind is not None:
        logger.info(messages.repeated_rewind(claimed.name, launch.rewind))
    if _is_finished(folder, launch):
        return Relaunch.FINISHED
    max_iter = launch.config["trainer"]["max_iter"]
    if _is_outgrown(folder, max_iter):
        logger.info(messages.outgrown(claimed.name, max_iter, claimed.resume_command))
        return Relaunch.OUTGROWN
    return Relaunch.HAS_WORK


def _is_finished(folder: RunFolder, launch: Launch) -> bool:
    checkpoint = finished_at(folder, launch)
    if checkpoint is None:
        return False
    try:
        verify_checkpoint(checkpoint.path)
    except DamageError:  # An attempt will pass over it, and train those steps again.
        return False
    return True


def _is_outgrown(folder: RunFolder, max_iter: int) -> bool:
    """Whether this repeats an earlier line of a run that has reached that line's last step and been extended since."""
    checkpoints = folder.checkpoints()
    if not checkpoints or checkpoints[-1].step < max_iter:
        return False
    lengths = [one.config["trainer"]["max_iter"] for one in folder.attempts() if one.inherited_from is None]
    return max_iter in lengths and max_iter < lengths[-1]
