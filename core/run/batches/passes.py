"""An attempt's passes over the loaders of its script, and what a checkpoint holds of them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.encode import describe
from milepost.core.checkpoint.generators import generators_within, is_generator
from milepost.core.checkpoint.placement import Placement
from milepost.core.checkpoint.state import is_torchdata_loader, objects_in
from milepost.core.notices import logger
from milepost.core.run.batches.loader_pass import LoaderPass, resumed_count
from milepost.core.run.batches.loader_state import Noted, note_attributes, set_attributes
from milepost.core.run.batches.own_draws import ReportingWorkers
from milepost.core.run.guard import cannot_go_back


class _Found(NamedTuple):
    source: Any
    attributes: Mapping[str, Noted]

    def put_back(self) -> None:
        set_attributes(self.source, {key: one.value for key, one in self.attributes.items()})


class Passes:
    """A loader is known by its slot: how many loops come before its own in an epoch.

    Of each, only the attributes that have been seen to change are stored. The others are the script's to set.
    """

    def __init__(
        self, saved: Mapping[str, Any] | None, objects: Mapping[Any, Any], placement: Placement, *, is_fork: bool
    ) -> None:
        saved = saved or {}
        self._objects = objects
        self._placement = placement
        self._is_fork = is_fork
        self._saved_pass = saved.get("current")
        self._first: dict[int, dict[str, int]] = dict(saved.get("first", {}))  # Digests, as the run first saw them.
        self._changing: dict[int, list[str]] = dict(saved.get("changing", {}))
        self._moved: dict[int, dict[str, Any]] = dict(saved.get("moved", {}))  # What the slot's last pass changed.
        self._latest: dict[int, LoaderPass] = {}
        self._left: dict[int, dict[str, int]] = {}  # Digests, as the slot's last pass left them.
        self._slot = 0
        self._at_start: dict[str, Noted] | None = None  # While a pass is open.
        # For a guard that goes back: each slot's loader as this launch found it, and as the pass that it left did.
        self._untouched: dict[int, _Found] = {}
        self._left_open: _Found | None = None
        # By slot, the source of a pass that cannot be made again: in this attempt, and in the one before.
        self._used_up: dict[int, Any] = {}
        self._spent: list[Any] = []

    @property
    def index(self) -> int:
        if self._slot not in self._latest:
            return 0
        return max(self._latest[self._slot].count - 1, 0)

    @property
    def was_in_pass(self) -> bool:
        """Whether the checkpoint was taken within a pass, and not after it."""
        return self._saved_pass is not None

    def saved_count(self, source: Any) -> int:
        if self._saved_pass is None:
            return 0
        return resumed_count(self._saved_pass, source)

    def begin(self, source: Any, slot: int, *, is_resumed: bool, keeps_draws: bool = False) -> LoaderPass:
        self.end()
        saved = self._saved_pass if is_resumed else None
        found = note_attributes(source)
        self._untouched.setdefault(slot, _Found(source, found))
        first = self._first.setdefault(slot, {key: one.digest for key, one in found.items()})
        carried: Mapping[str, Any] = {}
        if saved is not None:
            carried = saved["at start"]
        elif slot not in self._latest:  # An earlier attempt made its last pass. What the script has set since, stands.
            moved = self._moved.get(slot, {})
            carried = {key: moved[key] for key in moved.keys() & found.keys() if found[key].digest == first.get(key)}
        elif self._latest[slot].source is source:
            self._note_changing(slot, [key for key in found if self._left[slot].get(key) != found[key].digest])
        else:  # Another loader, which may share a sampler or a generator with the last.
            self._changing[slot] = sorted(self._moved[slot])
        set_attributes(source, carried)
        self._at_start = note_attributes(source) if carried else found
        self._slot = slot
        current = self._next_pass(source, self._latest.get(slot), keeps_draws=keeps_draws)
        self._latest[slot] = current
        if not current.is_repeatable:
            if any(source is one for one in self._spent):
                raise cannot_go_back(f"its data is a {type(source).__name__}, which cannot be read again")
            self._used_up[slot] = source
        if saved is not None:
            current.load_state_dict(saved)
            set_attributes(source, saved["data set"])
            if self._is_fork:
                self._apply_new_seeds(source, found, first, carried)
        return current

    def end(self) -> None:
        before = self._at_start
        if before is None:
            return
        self._at_start = None
        slot = self._slot
        self._latest[slot].close()
        is_first_pass = slot not in self._moved
        self._moved[slot] = {}
        found = note_attributes(self._latest[slot].source)
        self._left[slot] = {key: one.digest for key, one in found.items()}
        for key, now in found.items():
            if key in before and now.digest != before[key].digest:
                self._note_changing(slot, [key])
                is_reset_by_script = not is_first_pass and before[key].digest == self._first[slot].get(key)
                if not is_reset_by_script:
                    self._moved[slot][key] = now.value

    def close(self) -> None:
        """End all workers."""
        for one in self._latest.values():
            one.close()
            if one.kept_workers is not None:
                one.kept_workers.close()
                one.kept_workers = None

    def refuse_held_iterators(self) -> None:
        """For a guard that goes back. Such a loader loads its state into a new iterator, and the script has the old."""
        ours = [one.source for one in self._latest.values()]
        for path, loader in objects_in(self._objects):
            if not is_torchdata_loader(loader) or loader._iterator is None or any(loader is one for one in ours):
                continue
            if not (loader._iterator._finished or loader._initial_iter_for_state_dict):
                raise cannot_go_back(f"the script holds an iterator of {describe(path)}")

    def take_over(self, earlier: "Passes") -> None:
        """From the attempt which the guard has ended."""
        self._untouched = earlier._untouched
        if earlier._at_start is not None:
            self._left_open = _Found(earlier._latest[earlier._slot].source, earlier._at_start)
        self._spent = [*earlier._spent, *earlier._used_up.values()]

    def put_back(self, *, in_epoch: bool) -> None:
        """Make the loaders what a resume would find. `in_epoch`, the code that leads into the pass is not run again."""
        if not in_epoch:
            for found in self._untouched.values():
                found.put_back()
        elif self._left_open is not None:
            self._left_open.put_back()

    def state_dict(self) -> dict[str, Any] | None:
        if not self._first:
            return None
        current = None
        if self._at_start is not None:
            changing = self._changing.get(self._slot, ())
            changed = {key: one.value for key, one in self._at_start.items() if key in changing}
            latest = self._latest[self._slot]
            current = {**latest.state_dict(), "at start": changed, "data set": {}}
            if latest.is_map_style:  # A resume skips the samples that have changed it.
                for key, now in note_attributes(latest.source, of_dataset=True).items():
                    if key in self._at_start and now.digest != self._at_start[key].digest:
                        current["data set"][key] = now.value
        return {"first": self._first, "changing": self._changing, "moved": self._moved, "current": current}

    def _note_changing(self, slot: int, keys: list[str]) -> None:
        self._changing[slot] = sorted({*self._changing.get(slot, ()), *keys})

    def _next_pass(self, source: Any, last: LoaderPass | None, *, keeps_draws: bool) -> LoaderPass:
        kept = None
        if last is not None and last.source is source:
            if isinstance(source, Iterator):
                last.count = 0
                return last
            kept = last.kept_workers
            if isinstance(kept, ReportingWorkers):
                kept.end_pass()
        elif last is not None and last.kept_workers is not None:
            last.kept_workers.close()
        generators = generators_within(source)
        held = set(map(id, generators.values()))
        for path, one in objects_in(self._objects):  # A stream may use one by its global name.
            if is_generator(one) and id(one) not in held:
                generators[describe(path)] = one
        is_first = self._slot not in self._moved
        cuda_order = self._placement.cuda_order()
        return LoaderPass(source, generators, cuda_order, kept, is_first=is_first, keeps_draws=keeps_draws)

    def _apply_new_seeds(
        self, source: Any, found: Mapping[str, Noted], first: dict[str, int], carried: Mapping[str, Any]
    ) -> None:
        """The rest of this epoch keeps its order, so that no sample comes twice."""
        for key in generators_within(source).keys() & found.keys():
            # The script may seed it for each epoch, and then it is as the parent's was at the start of this one.
            if found[key].digest not in (first.get(key), state_digest(carried.get(key))):
                set_attributes(source, {key: found[key].value})
                first[key] = found[key].digest
                logger.info(f"the fork applies the new seed of the loader's {key}")
