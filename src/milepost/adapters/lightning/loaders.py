"""The loaders of training or of validation, each read through a pass that can be taken up again.

Lightning puts a loop's loaders into a `CombinedLoader`, which calls `iter` on each when it sees fit: for the first
epoch before any hook, and for a short loader again within the epoch. A pass begins at just those calls, so it draws
what the loader would have drawn. The script still finds its own loaders in `trainer.train_dataloader`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any

from torch.utils.data import IterableDataset

from milepost.adapters.lightning.pickling import Wraps, reduced_to
from milepost.core.checkpoint.placement import Placement
from milepost.core.checkpoint.reach import has_state, within
from milepost.core.checkpoint.state import is_torchdata_loader
from milepost.core.errors import UsageError
from milepost.core.run.batches.loader_pass import LoaderPass
from milepost.core.run.batches.loader_state import Noted, note_attributes, set_attributes
from milepost.core.run.batches.own_draws import ReportingWorkers
from milepost.core.run.batches.passes import Passes
from milepost.core.run.guard import cannot_go_back


class Feed:
    """The passes over one of a loop's loaders, and over those that Lightning reloads in its place."""

    def __init__(self, passes: Passes, saved_workers: Any = None) -> None:
        self.current: LoaderPass | None = None
        self.saved_workers = saved_workers  # Persistent ones go on drawing from where their last pass ended.
        self._passes = passes
        self._is_resumed = passes.was_in_pass

    def open(self, loader: Any) -> LoaderPass:
        current = self.current = self._passes.begin(loader, 0, is_resumed=self._is_resumed, keeps_draws=True)
        if self.saved_workers is not None and isinstance(current.kept_workers, ReportingWorkers):
            current.kept_workers.load_state_dict(self.saved_workers)
        self._is_resumed = False
        self.saved_workers = None
        current.start()
        return current

    def end(self) -> None:
        self._passes.end()
        if self._kept_workers is not None:
            self._kept_workers.end_pass()

    def close(self) -> None:
        self._passes.close()

    def put_back(self) -> None:
        """Close it, and leave its loader as it was found."""
        if self.current is not None and not self.current.is_repeatable:
            raise cannot_go_back(f"its data is a {type(self.current.source).__name__}, which cannot be read again")
        self.close()
        self._passes.put_back(in_epoch=False)

    def state_dict(self, loader: Any) -> dict[str, Any]:
        passes = self._passes.state_dict()
        if passes is None or passes["current"] is not None:
            return {"passes": passes, "workers": None, "left": {}}
        # What has `moved` would be given to the next pass's loader, which may be a new one. It belongs to this one.
        changing = passes["changing"].get(0, ())
        left = {}
        if changing:
            left = {key: one.value for key, one in note_attributes(loader).items() if key in changing}
        workers = self.saved_workers
        if self._kept_workers is not None:
            workers = self._kept_workers.state_dict()
        return {"passes": {**passes, "moved": {0: {}}}, "workers": workers, "left": left}

    @property
    def _kept_workers(self) -> ReportingWorkers | None:
        if self.current is not None and isinstance(self.current.kept_workers, ReportingWorkers):
            return self.current.kept_workers
        return None


class Loaders:
    """Those of one loop. `objects` is the script's own state, which may have generators that they draw from.

    Until `load_state_dict`, a resume is `rehearsing`: its set-up is to draw what the first launch's drew, and to leave
    the loaders as they were.
    """

    def __init__(self, trainer: Any, objects: Mapping[Any, Any], wraps: Wraps, *, is_training: bool) -> None:
        self.rehearsing = False
        self._trainer = trainer
        self._objects = objects
        self._wraps = Wraps()  # Those on the present loaders.
        self._is_training = is_training
        self._is_fork = False
        self._combined: Any = None
        self._feeds: dict[int, Feed] = {}
        self._rehearsed: list[tuple[Feed, Any, dict[str, Noted]]] = []
        wraps.callback(self._close)

    @property
    def present(self) -> list[Any]:
        return [] if self._combined is None else self._combined.flattened

    @property
    def batches_done(self) -> int | None:
        """In this epoch, if one loader tells that."""
        if len(self._feeds) != 1 or self._feeds[0].current is None:
            return None
        return self._feeds[0].current.count

    def take_over(self, combined: Any) -> None:
        if combined is None or combined is self._combined:
            return
        self._combined = combined
        if not self.rehearsing:
            for feed in self._feeds.values():
                feed.saved_workers = None  # They belonged to the loader before this one.
        self._wraps.close()
        kind = type(combined)
        loaders = combined.flattened
        methods = {
            "__iter__": lambda one: self._iterate(one, kind),
            "__reduce__": lambda one: reduced_to(kind, one, _flattened=loaders, _iterator=None),
        }
        combined.__class__ = type(kind.__name__, (kind,), methods)  # Python looks for `__iter__` on the class alone.
        self._wraps.callback(setattr, combined, "__class__", kind)
        for loader in loaders:
            if self._is_training and not getattr(loader, "in_order", True) and loader.num_workers > 1:
                raise UsageError(
                    "attach() cannot make this trainer exact, since in_order=False leaves batches to chance"
                )
            # Our pass knows the position. Asking the loader for its state would begin a pass, which draws a seed.
            if is_torchdata_loader(loader) and not isinstance(loader.dataset, IterableDataset):
                self._wraps.replace(loader, "state_dict", dict)

    def end(self) -> None:
        for feed in self._feeds.values():
            feed.end()
        while self._rehearsed:
            feed, loader, before = self._rehearsed.pop()
            feed.close()
            now = note_attributes(loader)
            moved = [key for key in before.keys() & now.keys() if before[key].digest != now[key].digest]
            set_attributes(loader, {key: before[key].value for key in moved})

    def put_back(self) -> None:
        for feed in self._feeds.values():
            feed.put_back()
        self._feeds = {}
        self._combined = None

    def state_dict(self) -> dict[int, Any]:
        feeds = self._feeds
        return {number: feeds[number].state_dict(one) for number, one in enumerate(self.present) if number in feeds}

    def load_state_dict(self, saved: Mapping[int, Any], *, is_fork: bool) -> None:
        self.rehearsing = False
        self._is_fork = is_fork
        for number, loader in enumerate(self.present):
            if number in saved:
                self._feeds[number] = Feed(self._make_passes(saved[number]["passes"]), saved[number]["workers"])
                set_attributes(loader, saved[number]["left"])

    def _iterate(self, combined: Any, kind: Any) -> Any:
        loaders = combined.flattened
        # Its public setter would also show the stand-ins to the script.
        combined._flattened = [_StandIn(one, partial(self._open, number)) for number, one in enumerate(loaders)]
        try:
            return kind.__iter__(combined)
        finally:
            combined._flattened = loaders

    def _open(self, number: int, loader: Any) -> Iterator[Any]:
        if not self.rehearsing:
            if number not in self._feeds:
                self._feeds[number] = Feed(self._make_passes(None))
            return self._feeds[number].open(loader)
        feed = Feed(self._make_passes(None))
        self._rehearsed.append((feed, loader, note_attributes(loader)))
        parts = [part for path, part in within(loader) if "_iterator" not in path]
        batches = feed.open(loader)
        if self._is_training and any(isinstance(part, Iterator) and not has_state(part) for part in parts):
            return repeat(None)  # Lightning may read one ahead, which an iterator could not be given back.
        return batches

    def _make_passes(self, saved: Mapping[str, Any] | None) -> Passes:
        """The run's own placement is not there yet when Lightning first asks. It only tells the order of GPUs."""
        model = {"model": self._trainer.lightning_module}
        return Passes(saved, self._objects, Placement(model, {}), is_fork=self._is_fork)

    def _close(self) -> None:
        self._wraps.close()
        for feed in [*self._feeds.values(), *(one[0] for one in self._rehearsed)]:
            feed.close()


class _StandIn:
    def __init__(self, loader: Any, open_pass: Callable[[Any], Iterator[Any]]) -> None:
        self._loader = loader
        self._open_pass = open_pass

    def __iter__(self) -> Iterator[Any]:
        return self._open_pass(self._loader)

    def __len__(self) -> int:
        return len(self._loader)
