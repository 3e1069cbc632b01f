"""The objects that a run's checkpoints hold: capturing their state, and restoring it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from milepost.core.checkpoint.encode import check_storable
from milepost.core.checkpoint.state import RESERVED, capture, restore
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.rng import branched_rng
from milepost.core.run.saving.hyperparameters import apply_changes, changed_settings, constructed_settings
from milepost.core.run.saving.origin import Origin, Start, load_start
from milepost.core.run.saving.progress import moved_since, progress_of
from milepost.core.store.records import Position

# Edits the loaded state before it is restored. The flag says whether this is where a fork leaves its parent.
Adapter = Callable[[Origin, bool], None]


class Restored(NamedTuple):
    """The checkpoint that the state now has. The step loop restores its generators, as late as it can."""

    position: Position
    meta: dict[str, Any]
    rng: dict[str, Any] | None


class RunState:
    def __init__(self, objects: Mapping[Any, Any]) -> None:
        if RESERVED in objects:
            raise UsageError(f"the name {RESERVED!r} in `state` is reserved")
        self.objects = objects
        self._settings = constructed_settings(objects)
        self._restored_progress: dict[str, int] = {}
        check_storable(capture(objects))  # Now, and not at the first save.

    def capture(self, rng: dict[str, Any] | None) -> dict[Any, Any]:
        return {**capture(self.objects), RESERVED: {"rng": rng, "optimizers": self._settings}}

    def restore(self, run: str, start: Start, ranks: Ranks, adapt: Adapter | None) -> Restored:
        """From the newest good checkpoint of `start`. Every rank calls this."""
        with ExitStack() as closing:
            origin = load_start(run, start, self.objects, ranks, closing)
            forking = origin.position.attempt in start.inherited
            ranks.each(lambda: self._take(origin, adapt, forking=forking))
            rng = origin.state[RESERVED]["rng"]
        if rng is not None and ranks.rank >= origin.meta.get("world_size", 1):
            rng = branched_rng(rng, ranks.rank)  # This rank is new, and was given another's generators.
        return Restored(origin.position, origin.meta, rng)

    def moved_since_restore(self) -> list[str]:
        """The data streams and schedules that no longer stand where the checkpoint left them."""
        return moved_since(self._restored_progress, self.objects)

    def _take(self, origin: Origin, adapt: Adapter | None, *, forking: bool) -> None:
        if adapt is not None:
            adapt(origin, forking)
        restore(self.objects, origin.state, str(origin.path))
        stored_settings = origin.state[RESERVED]["optimizers"]
        changes = changed_settings(stored_settings, self._settings)
        if forking:
            apply_changes(self.objects, changes)
        elif changes:
            self._settings = stored_settings
            listed = ", ".join(f"{change.key}={change.new!r} of {change.owner!r}" for change in changes)
            logger.warning(f"the checkpoint's settings replace {listed}. To change them, fork the run.")
        self._restored_progress = progress_of(self.objects)
