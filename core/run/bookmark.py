"""Where a script stands in its loops, and finding the way back to the place of a checkpoint."""

from typing import Any, NamedTuple

from milepost.core.checkpoint.digest import state_digest
from milepost.core.rng import capture_rng, restore_rng
from milepost.core.run.batches.passes import Passes
from milepost.core.run.saving.run_state import Restored, RunState

OUTSIDE = -1
AT_HEAD = 2**31  # In place of the number of a `run.save()` between two loops: after all of them.


class Address(NamedTuple):
    """Later places compare as greater. Loops over `run.steps` share one, since their step numbers tell them apart.

    `run.batches` outside `run.epochs` counts as an outer loop of one epoch.
    """

    outer: int = 0  # How many outer loops came before.
    epoch: int = OUTSIDE  # By index.
    inner: int = OUTSIDE  # How many loops came before in this epoch. `OUTSIDE` is before the epoch's first line.


class Bookmark:
    """A resumed script runs from its first line. The loops before the checkpoint's place are empty, and on arriving
    there the state and the random generators become the checkpoint's.
    """

    def __init__(self, restored: Restored | None, state: RunState) -> None:
        place = {} if restored is None else restored.place or {}
        self.address = Address()
        self.in_epochs = False
        self.in_set_up = True
        self.saved_address = Address(*place.get("address", ()))
        self.passes = Passes(place.get("passes"), state.objects, is_fork=restored is not None and restored.is_fork)
        self._settle = state.settle
        self._outer_loops = 0
        self._rng = None if restored is None else restored.rng  # Until it is restored. Set-up saves none.
        self._undrawn = None if self._rng is None or restored is None else restored.undrawn
        self._rng_after_loop: dict[str, Any] | None = None
        # A `run.save()` outside the loops is a place too. They are counted from the end of the last loop.
        self._saves = 0
        self._awaited_save: int = place.get("saves", 0)

    @property
    def is_before_place(self) -> bool:
        return self._rng is not None

    @property
    def awaits_save(self) -> bool:
        return self._saves < self._awaited_save

    @property
    def has_missed_save(self) -> bool:
        return self.awaits_save and self._awaited_save != AT_HEAD

    @property
    def is_passed_over(self) -> bool:
        """Whether the loop at this address was over when the checkpoint was taken."""
        return self.is_before_place and self.address < self.saved_address

    def begin_outer(self) -> int | None:
        """Returns the index of the epoch to begin with, or None if the whole loop is to be passed over."""
        outer = self._outer_loops
        self._outer_loops += 1
        if self.is_before_place and outer < self.saved_address.outer:
            return None
        self.in_epochs = True
        self._move(Address(outer))
        if self.is_before_place and outer == self.saved_address.outer:
            return max(self.saved_address.epoch, 0)
        return 0

    def begin_epoch(self, index: int) -> None:
        self._move(self.address._replace(epoch=index, inner=OUTSIDE))

    def end_outer(self, epochs_done: int) -> None:
        self.in_epochs = False
        self.begin_epoch(epochs_done)

    def begin_inner(self) -> None:
        if self.in_epochs:
            self._move(self.address._replace(inner=self.address.inner + 1))
        else:
            self._move(Address(self._outer_loops))

    def arrive(self, *, goes_on: bool) -> None:
        """At the head of a loop that is not passed over. It `goes_on` if it has steps left."""
        if goes_on and (self.is_before_place or self.in_set_up):
            self._saves = self._awaited_save = 0  # Any saves came after a `break` from this loop, or in set-up.
        if self._rng is not None:
            self._settle()
            restore_rng(self._rng)  # Only now, so that set-up code draws the same numbers in every attempt.
            self._rng = None
        self.in_set_up = False

    def reach_head(self) -> bool:
        """A loop that has steps left begins. Returns whether the step is to be saved once more, with this as its place.

        That is so after a `run.save()` between two loops. A resume may never get to that call again, if it depends
        on the state, as on a new best score. It does get here.
        """
        if self._awaited_save == AT_HEAD:
            self._settle()
        elif self._saves:
            self._saves = AT_HEAD
        self._awaited_save = 0
        return self._saves == AT_HEAD

    def begin_steps(self) -> None:
        self._rng_after_loop = None
        self._saves = 0

    def end_loop(self) -> None:
        # A resume runs the code after a loop again, so what that code draws must not count twice.
        if self._rng_after_loop is None and not self.in_epochs:
            self._rng_after_loop = capture_rng()

    def count_save(self) -> bool:
        """For a `run.save()` outside the loops. Returns whether an earlier attempt has made this one already."""
        if self.is_before_place:
            return True
        self._saves += 1
        if self._saves == self._awaited_save:
            self._settle()
        return self._saves <= self._awaited_save

    def to_store(self) -> dict[str, Any]:
        rng = self._rng or self._rng_after_loop
        if rng is None and not self.in_set_up:
            rng = capture_rng()
        if rng is not None:  # `milepost diff` leaves out the generators that no step has drawn from.
            digests = {name: state_digest(state) for name, state in rng.items()}
            before = digests if self._undrawn is None else self._undrawn
            self._undrawn = {name: digest for name, digest in before.items() if digests.get(name) == digest}
        place = {"address": tuple(self.address), "saves": self._saves, "passes": self.passes.state_dict()}
        return {"rng": rng, "undrawn": self._undrawn or {}, "place": place}

    def _move(self, address: Address) -> None:
        if address != self.address:
            self.address = address
            self._rng_after_loop = None
