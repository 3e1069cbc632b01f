"""What `self.log` may do in each part of a run."""

from typing import NamedTuple


class Level(NamedTuple):
    """The kinds of logging that a hook allows, and the one that a bare `self.log(name, value)` means."""

    step: bool
    epoch: bool
    step_by_default: bool

    def describe(self) -> str:
        if self.step and self.epoch:
            return "allows on_step and on_epoch"
        if self.step:
            return "allows on_step only"
        if self.epoch:
            return "allows on_epoch only"
        return "allows no logging"


SETUP = Level(step=True, epoch=False, step_by_default=True)
TRAINING = Level(step=True, epoch=True, step_by_default=True)
EVALUATION = Level(step=True, epoch=True, step_by_default=False)
EPOCH = Level(step=False, epoch=True, step_by_default=False)
# Whether these hooks fire depends on the save cadence or on kills, so their points could not be reproduced.
NOTHING = Level(step=False, epoch=False, step_by_default=False)
