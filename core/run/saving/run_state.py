"""The objects that a run's checkpoints hold: capturing their state, and restoring it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.optim import Optimizer

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.encode import KeyPath, check_storable, describe
from milepost.core.checkpoint.extras import Extras
from milepost.core.checkpoint.placement import Placement
from milepost.core.checkpoint.pretrained.description import ENTRY, describe_models
from milepost.core.checkpoint.state import RESERVED, capture, capture_object, objects_in, restore
from milepost.core.checkpoint.values import Values
from milepost.core.errors import UsageError
from milepost.core.notices import logger
from milepost.core.ranks.group import Ranks
from milepost.core.rng import branched_rng
from milepost.core.run.saving.origin import Origin, Start, load_start
from milepost.core.run.saving.settings import Changes, Part, as_constructed, from_format_1, parts_of
from milepost.core.store.records import Checkpoint, Position

# Edits the loaded state before it is restored. The flag says whether this is where a fork leaves its parent.
Adapter = Callable[[Origin, bool], None]


class Restored(NamedTuple):
    """The checkpoint that the state now has. The step loop takes up its generators and its place, as late as it can."""

    position: Position
    meta: dict[str, Any]
    rng: dict[str, Any] | None
    place: dict[str, Any] | None
    undrawn: dict[str, int]
    is_fork: bool


@dataclass
class _Source:
    """What it takes to restore a second time."""

    run: str
    start: Start
    ranks: Ranks
    adapt: Adapter | None
    is_fork: bool
    late: set[Any]  # The names that the first restore has left alone.
    changes: Changes | None = None  # Those of a fork.


class RunState:
    """With `undoes_set_up`, `settle` also takes back what code has done to the state since it was restored."""

    def __init__(self, objects: Mapping[Any, Any], *, undoes_set_up: bool = False) -> None:
        if RESERVED in objects:
            raise UsageError(f"the name {RESERVED!r} in `state` is reserved")
        self.objects = objects
        self._undoes_set_up = undoes_set_up
        self._extras = {path: Extras(target, objects) for path, target in objects_in(objects)}
        self._source: _Source | None = None
        self._digests: dict[KeyPath, int] = {}
        self._has_told = False
        self._totals: set[Any] = set()  # The names that a restore for the guard leaves to `start_over` or `settle`.
        constructed = capture(objects)
        check_storable(constructed)  # Now, and not at the first save.
        self.placement = Placement(objects, constructed)
        self._restored_on = self.placement.in_use()
        self._constructed = as_constructed(objects)

    def take_over(self, earlier: "RunState") -> None:
        """For a launch's second attempt, which opens after set-up code has had the objects and the generators."""
        self._constructed = earlier._constructed

    def go_back_from(self, earlier: "RunState") -> None:
        """Before restoring objects that have been trained in this launch. What counts is how they were constructed."""
        self.take_over(earlier)
        self._has_told = True
        self._extras = earlier._extras
        # The rest of an epoch may run first, and divide by a count that the checkpoint has as zero.
        self._totals = {name for name, one in self.objects.items() if isinstance(one, Values)}
        for one in self._current_extras().values():
            one.forget_training()

    def capture(self, of_loop: Mapping[str, Any], accumulating: Collection[Any] = ()) -> dict[Any, Any]:
        """`of_loop` is what the step loop needs back. The gradients of the `accumulating` optimizers are kept too."""
        extras = {}
        for path, one in self._current_extras().items():
            found = one.capture(accumulating)
            if found:
                extras[describe(path)] = found
        own = {**of_loop, "extras": extras, "constructed": self._constructed, "devices": self.placement.to_store()}
        models = describe_models(self.objects)
        if models:
            own[ENTRY] = models
        return {**capture(self.objects), RESERVED: own}

    def restore(self, run: str, start: Start, ranks: Ranks, adapt: Adapter | None) -> Restored:
        """From the newest good checkpoint of `start`. Every rank calls this."""
        with ExitStack() as closing:
            origin = load_start(run, start, self.objects, ranks, closing)
            own = origin.state[RESERVED]
            late: set[Any] = set()
            if self._undoes_set_up:
                # Set-up code may add the same parameter group again, which torch refuses if it is there already.
                extras = own.get("extras", {})
                late = {path[0] for path in self._extras if "parameters" in extras.get(describe(path), ())}
                late |= self._totals
            self._source = _Source(
                run,
                Start([Checkpoint(*origin.position, origin.path)], chosen=True),
                ranks,
                adapt,
                is_fork=origin.position.attempt in start.inherited,
                late=late,
            )
            parts = parts_of(self.objects)
            ranks.each(lambda: self._take_first(origin, parts))
            rng = own["rng"]
        if rng is not None and ranks.rank >= origin.meta.get("world_size", 1):
            rng = branched_rng(rng, ranks.rank)  # This rank is new, and was given another's generators.
        if rng is not None and self._source.changes is not None:
            rng = self._source.changes.seeded(rng, origin.position.step, ranks.rank)
        if self._undoes_set_up:
            self._digests = self._digest_each()
        return Restored(
            origin.position, origin.meta, rng, own.get("place"), own.get("undrawn", {}), self._source.is_fork
        )

    def settle(self) -> None:
        """The script has reached the checkpoint's place: make the state what that holds. Every rank calls this."""
        source = self._source
        if source is None or not self._undoes_set_up:
            return
        here = [path for path, digest in self._digest_each().items() if self._digests.get(path, digest) != digest]
        changed = list(dict.fromkeys(path for paths in source.ranks.gather(here) for path in paths))
        names = {path[0] for path in changed} | source.late
        # A model that has been moved since `start` has left its optimizer's state behind.
        [has_moved] = source.ranks.highest(self.placement.in_use() != self._restored_on)
        self._restored_on = self.placement.in_use()
        if not names and not has_moved:
            return
        if source.is_fork or has_moved:  # A fork's changes tie several objects together.
            names = set(self.objects)
        self.placement.update(capture(self.objects))
        with ExitStack() as closing:
            origin = load_start(source.run, source.start, self._only(names), source.ranks, closing, only_these=True)
            source.ranks.each(lambda: self._take(origin, names))
        undone = [describe(path) for path in changed if path[0] not in source.late]
        if undone and not self._has_told:
            self._has_told = True
            logger.info(f"code that ran again has changed {', '.join(undone)}; the checkpoint's values are back")
        source.late = set()
        self._digests = self._digest_each()

    def start_over(self) -> None:
        """After the guard has gone back: make the state what a relaunch has before it reaches the place."""
        assert self._source is not None
        regrouped = self._source.late - self._totals
        self.settle()
        self._source.late = regrouped
        for path, one in self._current_extras().items():
            if path[0] in regrouped and isinstance(one.target, Optimizer):
                one.regroup(None)

    def _take_first(self, origin: Origin, parts: list[Part]) -> None:
        source = self._source
        assert source is not None
        own = origin.state[RESERVED]
        if "constructed" not in own:
            own["constructed"] = from_format_1(origin.state, parts)
            order = self.placement.cuda_order()
            if own["rng"] is not None and order:  # Format 1 has CUDA's generators by index.
                by_index = own["rng"]["cuda"]
                own["rng"]["cuda"] = [by_index[index] for index in order if index < len(by_index)]
        if source.adapt is not None:
            source.adapt(origin, source.is_fork)
        changes = Changes(
            self.objects,
            parts,
            self._constructed,
            origin.state,
            is_fork=source.is_fork,
            only_optimizers=source.adapt is not None,
        )
        if source.is_fork:
            changes.refuse_the_impossible()
            source.changes = changes
        self._take(origin, self.objects.keys() - source.late)
        if source.is_fork:
            changes.tell_fork()
        else:
            changes.tell_resume()
        if source.ranks.rank >= origin.meta.get("world_size", 1):
            own["constructed"]["generators"] = {}  # Those are the first rank's.
        if not (source.is_fork and changes):  # The run goes on as it was constructed then, and its checkpoints say so.
            self._constructed = {kind: now | own["constructed"][kind] for kind, now in self._constructed.items()}

    def _take(self, origin: Origin, names: Collection[Any]) -> None:
        source = self._source
        assert source is not None
        self.placement.place(origin.state, origin.devices, origin.state[RESERVED].get("devices"))
        if source.changes is not None:
            source.changes.edit(origin.state)
        stored = origin.state[RESERVED].get("extras")
        extras = {}
        if stored is not None:  # Format 1 has none.
            is_new_rank = source.ranks.rank >= origin.meta.get("world_size", 1)
            for path, one in self._current_extras().items():
                if path[0] in names:
                    extras[path] = (one, stored.get(describe(path), {}))
                    if is_new_rank:  # It has the first rank's, which would count twice.
                        extras[path][1].pop("metrics", None)
        for path, (one, values) in extras.items():
            one.prepare(values, _find(origin.state, path))
        waiting = source.late - set(names)
        saved = {name: value for name, value in origin.state.items() if name not in waiting}
        restore(self._only(names), saved, str(origin.path))
        for one, values in extras.values():
            one.restore(values)
        if source.changes is not None:
            source.changes.finish(origin.position.step)

    def _only(self, names: Collection[Any]) -> dict[Any, Any]:
        return {name: target for name, target in self.objects.items() if name in names}

    def _current_extras(self) -> dict[KeyPath, Extras]:
        """The script may have put another object into its dict since."""
        known = self._extras
        self._extras = {}
        for path, target in objects_in(self.objects):
            if path in known and known[path].target is target:
                self._extras[path] = known[path]
            else:
                self._extras[path] = Extras(target, self.objects)
        return self._extras

    def _digest_each(self) -> dict[KeyPath, int]:
        extras = self._current_extras()
        return {path: state_digest([capture_object(one.target), one.capture()]) for path, one in extras.items()}


def _find(saved: Any, path: KeyPath) -> Any:
    """An empty dict if the checkpoint lacks it, which `restore` will then report."""
    for key in path:
        if not isinstance(saved, Mapping):
            return {}
        saved = saved.get(key, {})
    return saved
