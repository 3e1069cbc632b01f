"""Where a script stands in its loops, and finding the way back to the place of a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.encode import describe
from milepost.core.checkpoint.generators import generator_state, is_generator, set_generator_state
from milepost.core.checkpoint.state import objects_in
from milepost.core.rng import capture_rng, restore_rng
from milepost.core.run.batches.first_passes import FirstPasses
from milepost.core.run.batches.passes import Passes
from milepost.core.run.saving.run_state import Restored, RunState
from milepost.core.run.stepping.accumulation import Accumulation

OUTSIDE = -1
AT_HEAD = 2**31  # In place of the number of a `run.save()` between two loops: after all of them.


class Address(NamedTuple):
    """Later places compare as greater. Loops over `run.steps` share one, since their step numbers tell them apart.

    `run.batches` outside `run.epochs` counts as an outer loop of one epoch.
    """

    outer: int = 0  # How many outer loops came before.
    epoch: int = OUTSIDE  # By index.
    inner: int = OUTSIDE  # How many loops came before in this epoch. `OUTSIDE` is before the epoch's first line.


class Stand(NamedTuple):
    """Where a script stood as one of its loops began."""

    address: Address
    in_epochs: bool
    outer_loops: int


class _Randomness(NamedTuple):
    """What decides the next numbers that a script draws."""

    rng: dict[str, Any]  # The global generators.
    begun: list[str]  # The loaders that are past their first pass.


class Bookmark:
    """A resumed script runs from its first line. The loops before the checkpoint's place are empty, and on arriving
    there the state and the random generators become the checkpoint's.
    """

    def __init__(
        self,
        restored: Restored | None,
        state: RunState,
        mark_inexact: Callable[[str], None],
        *,
        is_guarded: bool,
        is_changed: bool,
    ) -> None:
        place = {} if restored is None else restored.place or {}
        self.address = Address()
        self.in_epochs = False
        self.in_set_up = True
        self.saved_address = Address(*place.get("address", ()))
        self.is_fork = restored is not None and restored.is_fork
        self.passes = Passes(place.get("passes"), state.objects, state.placement, is_fork=self.is_fork)
        # What else an adapter needs to get back to the place. Unlike the state, it may hold paths and clock readings.
        self.take_notes: Callable[[], Any] | None = None
        self.saved_notes: Any = place.get("notes")
        self._first_passes = FirstPasses(state.objects, mark_inexact)
        self._accumulation = Accumulation(state.objects)
        self._saved_accumulation: int = place.get("accumulated", 0)
        self._settle = state.settle
        self._start_over = state.start_over
        self._placement = state.placement
        self._outer_loops = 0
        self._rng: _Randomness | None = None  # Until it is restored. Set-up saves none.
        self._undrawn: dict[str, int] | None = None
        if restored is not None and restored.rng is not None:
            self._rng = _Randomness(restored.rng, place.get("begun", []))
            self._undrawn = restored.undrawn
        self._rng_after_loop: _Randomness | None = None
        # How things stood before the code that leads into the current loop, which may shuffle its data.
        self._lead_in: dict[str, Any] | None = place.get("lead-in")
        self._next_lead_in: dict[str, Any] | None = None
        self._objects = state.objects
        self._left_of = place.get("left of")  # The length of a loop that has ended for good, as by `break`.
        # A `run.save()` outside the loops is a place too. They are counted from the end of the last loop.
        self._saves = 0
        self._awaited_save: int = place.get("saves", 0)
        # A guard cannot go back into a loop that is over, nor apply a fork's changes a second time, and must not redo
        # old steps with a changed script. So it has the head of each of these saved, and goes back no further.
        self.floor = 0
        self._wants_floor = is_guarded and (self.is_fork or is_changed)
        self._rng_at_floor: _Randomness | None = None
        self._has_had_loop = False

    @property
    def is_before_place(self) -> bool:
        return self._rng is not None

    @property
    def is_after_loop(self) -> bool:
        return self._rng_after_loop is not None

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

    @property
    def lead_in_step(self) -> int | None:
        """Before the checkpoint's place in a loop over epochs, the step that the script saw there the first time."""
        if self.is_before_place and self.in_epochs and self._lead_in is not None:
            return self._lead_in["step"]
        return None

    def was_left(self, length: Any) -> bool:
        """Whether this outer loop has ended for good. With another length, it goes on."""
        return self.is_before_place and self.address.outer == self.saved_address.outer and self._left_of == length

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

    def end_outer(self, epochs_done: int, *, left_of: int | None = None) -> None:
        self.in_epochs = False
        if not self.is_before_place:
            self._left_of = left_of
        self.begin_epoch(epochs_done)

    def end_here(self, length: Any) -> None:
        """As `end_outer`, but the place stays where it is, which may be within a pass."""
        self.in_epochs = False
        self._left_of = length
        self._rng_after_loop = None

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
            self._accumulation.set_batches(self._saved_accumulation)
            self._restore_rng(self._rng)  # Only now, so that set-up code draws the same numbers in every attempt.
            self._rng = self._rng_after_loop = None
        self.in_set_up = False

    def reach_head(self, step: int) -> bool:
        """A loop that has steps left begins. Returns whether the step is to be saved once more, with this as its place.

        That is so after a `run.save()` between two loops. A resume may never get to that call again, if it depends
        on the state, as on a new best score. It does get here.
        """
        if self._awaited_save == AT_HEAD:
            self._settle()
        elif self._saves:
            self._saves = AT_HEAD
        self._awaited_save = 0
        self._left_of = None
        self._lead_in = self._next_lead_in or self._lead_in
        if not self._wants_floor:
            return self._saves == AT_HEAD
        self._wants_floor = False
        self.floor = step
        if self.is_after_loop and not self.in_epochs:
            self._saves = AT_HEAD
            self._rng_at_floor = self._capture_rng()  # The checkpoint has that before the code between the loops.
        return True

    def begin_steps(self) -> None:
        self._rng_after_loop = None
        self._saves = 0

    def end_loop(self) -> None:
        # A resume runs the code after a loop again, so what that code draws must not count twice.
        if self._rng_after_loop is None:
            self._rng_after_loop = self._capture_rng()

    def end_epoch(self) -> None:
        if self.awaits_save:
            self._settle()
        self._saves = self._awaited_save = 0

    def lead_in(self, step: int) -> None:
        """A loop is over or an epoch begins, so the code that follows leads into the next loop."""
        own = {describe(path): one for path, one in objects_in(self._objects) if is_generator(one)}
        if not self.is_before_place:
            states = {name: generator_state(one) for name, one in own.items()}
            self._next_lead_in = {"step": step, **self._capture_rng()._asdict(), "generators": states}
        elif self._lead_in is not None:  # Of all the times that this is done, the last one counts.
            self._restore_rng(_Randomness(self._lead_in["rng"], self._lead_in["begun"]))
            for name in own.keys() & self._lead_in["generators"].keys():
                set_generator_state(own[name], self._lead_in["generators"][name])

    def count_save(self) -> bool:
        """For a `run.save()` outside the loops. Returns whether an earlier attempt has made this one already."""
        if self.is_before_place:
            return True
        self._saves += 1
        if self._saves == self._awaited_save:
            self._settle()
        return self._saves <= self._awaited_save

    # Going back within a launch.

    def begin_outermost(self) -> None:
        self._wants_floor |= self._has_had_loop
        self._has_had_loop = True
        self._rng_at_floor = None

    def stand(self) -> Stand:
        return Stand(self.address, self.in_epochs, self._outer_loops)

    def take_over(self, earlier: "Bookmark", step: int) -> None:
        """From the attempt which the guard has ended. This one has restored `step`."""
        self.floor = earlier.floor
        self._has_had_loop = earlier._has_had_loop
        self._rng_at_floor = earlier._rng_at_floor
        if step == self.floor and self._rng_at_floor is not None:
            self._rng = self._rng_at_floor
        self.passes.take_over(earlier.passes)

    def is_place_next(self, stand: Stand) -> bool:
        """Whether the checkpoint lies in the loop that begins next in that epoch."""
        return self.saved_address == stand.address._replace(inner=stand.address.inner + 1)

    def return_to(self, stand: Stand) -> None:
        self.address, self.in_epochs, self._outer_loops = stand
        if not stand.in_epochs:  # The code that leads into the checkpoint's epoch is about to run again.
            self._start_over()
        self.passes.put_back(in_epoch=stand.in_epochs)
        self._first_passes.take_back()

    def to_store(self) -> dict[str, Any]:
        randomness = self._rng or self._rng_after_loop
        if randomness is None and not self.in_set_up:
            randomness = self._capture_rng()
        rng, begun = randomness or (None, [])
        if rng is not None:  # `milepost diff` leaves out the generators that no step has drawn from.
            digests = {name: state_digest(state) for name, state in rng.items()}
            before = digests if self._undrawn is None else self._undrawn
            self._undrawn = {name: digest for name, digest in before.items() if digests.get(name) == digest}
        place = {
            "address": tuple(self.address),
            "saves": self._saves,
            "lead-in": self._lead_in,
            "left of": self._left_of,
            "passes": self.passes.state_dict(),
            "begun": begun,
        }
        accumulated = self._saved_accumulation
        if not (self.is_before_place or self.in_set_up):  # Set-up has yet to prepare the optimizers.
            accumulated = self._accumulation.batches()
        if accumulated:
            place["accumulated"] = accumulated
        if self.take_notes is not None:
            place["notes"] = self.take_notes()
        return {"rng": rng, "undrawn": self._undrawn or {}, "place": place}

    def _capture_rng(self) -> _Randomness:
        return _Randomness(capture_rng(self._placement.cuda_order()), self._first_passes.begun())

    def _restore_rng(self, randomness: _Randomness) -> None:
        self._first_passes.begin(randomness.begun)
        restore_rng(randomness.rng, self._placement.cuda_order())

    def _move(self, address: Address) -> None:
        if address != self.address:
            self.address = address
            self._rng_after_loop = None
