"""Warning, long before it happens, that a run's checkpoints will fill the disk."""

import shutil
from contextlib import suppress

from milepost.core.notices import logger
from milepost.core.run.launch import Launch
from milepost.core.store.files import size_of
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import Position
from milepost.core.store.retention import checkpoints_to_come

# A loop that saves its best model does so at every step at first, which says little about later.
_SAVES_FOR_A_RATE = 3


class DiskWatch:
    """Serves one attempt, and warns once."""

    def __init__(self, folder: RunFolder, launch: Launch) -> None:
        self._folder = folder
        self._launch = launch
        self._first = 0
        self._last = 0
        self._has_many_loops = False
        self._saves = 0
        self._has_warned = False

    def expect(self, first: int, last: int) -> None:
        """The attempt began at step `first`, and its loop runs to `last`."""
        self._has_many_loops |= self._last not in (0, last)
        self._first = first
        self._last = last

    def after_save(self, position: Position, held: int) -> None:
        """Looks at each checkpoint that was asked for, since an optimizer's state only appears after the first.

        `held` is the number of checkpoints that the run has.
        """
        steps_done = position.step - self._first
        steps_left = self._last - position.step
        if self._has_many_loops:  # One for each epoch, say. Nobody has told how many, so take as many again.
            steps_left = max(steps_left, steps_done)
        self._saves += steps_done > 0
        if self._has_warned or steps_left <= 0:
            return
        saves = self._saves_to_come(steps_done, steps_left)
        with suppress(OSError):
            size = size_of(self._folder.checkpoint_path(position))
            free = shutil.disk_usage(self._folder.path).free
            needed = size * checkpoints_to_come(self._launch.retention, saves, steps_left, held)
            if needed > free:
                self._has_warned = True
                logger.warning(
                    f"at this rate the checkpoints of run {self._folder.name!r} take {_gib(needed)} more by "
                    f"step {position.step + steps_left}, and the disk has {_gib(free)} free. "
                    "Set keep_last, or save less often"
                )

    def _saves_to_come(self, steps_done: int, steps_left: int) -> float:
        saves = 1.0  # The last step is always saved.
        if self._launch.save_every:
            saves = max(saves, steps_left / self._launch.save_every)
        enough = 1 if self._launch.save_minutes else _SAVES_FOR_A_RATE
        if self._saves >= enough:
            saves = max(saves, steps_left * self._saves / steps_done)
        return saves


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
