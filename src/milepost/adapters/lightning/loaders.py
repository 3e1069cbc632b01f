"""The loaders of training or of validation, each read through a pass that can be taken up again.

Lightning puts a loop's loaders into a `CombinedLoader`, which calls `iter` on each when it sees fit: for the first
epoch before any hook, and for a short loader again within the epoch. A pass begins at just those calls, so it draws
what the loader would have drawn. The script still finds its own loaders in `trainer.train_dataloader`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any

from milepost.adapters.lightning.reaching import Wraps
from milepost.core.checkpoint.placement import Placement
from milepost.core.checkpoint.state import is_torchdata_loader
from milepost.core.run.batches.loader_pass import LoaderPass
from milepost.core.run.batches.loader_state import Noted, note_attributes, set_attributes
from milepost.core.run.batches.own_draws import ReportingWorkers
from milepost.core.run.batches.passes import Passes


class Feed:
    """The passes over one loader. `saved` is what `state_dict` gave."""

    def __init__(self, make_passes: Callable[[Any], Passes], saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {}
        self.current: LoaderPass | None = None
        self.saved_workers = saved.get("workers")  # Persistent ones go on drawing from where their last pass ended.
        self._passes = make_passes(saved.get("passes"))
        self._is_resumed = self._passes.was_in_pass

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
        workers = None if self.current is None else self.current.kept_workers
        if isinstance(workers, ReportingWorkers):
            workers.end_pass()

    def close(self) -> None:
        self._passes.close()

    def state_dict(self) -> dict[str, Any]:
        passes = self._passes.state_dict()
        workers = None if self.current is None else self.current.kept_workers
        if isinstance(workers, ReportingWorkers) and passes is not None and passes["current"] is None:
            return {"passes": passes, "workers": workers.state_dict()}
        return {"passes": passes, "workers": self.saved_workers}


class Loaders:
    """Those of one loop. `objects` is the script's own state, which may have generators that they draw from.

    Until `load_state_dict`, a resume is `rehearsing`: its set-up is to draw what the first launch's drew, and to leave
    the loaders as they were. Validation's are read even then, for the sanity check.
    """

    def __init__(self, trainer: Any, objects: Mapping[Any, Any], wraps: Wraps, *, is_training: bool) -> None:
        self.rehearsing = False
        self._trainer = trainer
        self._objects = objects
        self._wraps = wraps
        self._is_training = is_training
        self._is_fork = False
        self._combined: Any = None
        self._feeds: dict[int, Feed] = {}
        self._rehearsed: list[tuple[Feed, Any, dict[str, Noted]]] = []
        wraps.callback(self._close)

    @property
    def batches_done(self) -> int | None:
        """In this epoch, if one loader tells that."""
        current = self._feeds[0].current if len(self._feeds) == 1 else None
        return None if current is None else current.count

    def take_over(self, combined: Any) -> None:
        if combined is None or combined is self._combined:
            return
        self._combined = combined
        if not self.rehearsing:
            for feed in self._feeds.values():
                feed.saved_workers = None  # They belonged to the loader before this one.
        kind = getattr(combined, "plain_class", type(combined))
        methods = {"plain_class": kind, "__iter__": lambda one: self._iterate(one, kind), "_state_dicts": _own_states}
        combined.__class__ = type(kind.__name__, (kind,), methods)  # Python looks for `__iter__` on the class alone.
        self._wraps.callback(setattr, combined, "__class__", kind)

    def end(self) -> None:
        for feed in self._feeds.values():
            feed.end()
        while self._rehearsed:
            feed, loader, before = self._rehearsed.pop()
            feed.close()
            now = note_attributes(loader)
            moved = [key for key in before.keys() & now.keys() if before[key].digest != now[key].digest]
            set_attributes(loader, {key: before[key].value for key in moved})

    def state_dict(self) -> dict[int, Any]:
        return {number: feed.state_dict() for number, feed in self._feeds.items()}

    def load_state_dict(self, saved: Mapping[int, Any], *, is_fork: bool) -> None:
        self.rehearsing = False
        self._is_fork = is_fork
        self._feeds = {number: Feed(self._make_passes, one) for number, one in saved.items()}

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
                self._feeds[number] = Feed(self._make_passes)
            return self._feeds[number].open(loader)
        feed = Feed(self._make_passes)
        self._rehearsed.append((feed, loader, note_attributes(loader)))
        batches = feed.open(loader)
        if not self._is_training:
            return batches
        self.end()
        return repeat(None)  # For Lightning to read ahead. An iterator could not be given its batch back.

    def _make_passes(self, saved: Mapping[str, Any] | None) -> Passes:
        """The run's own placement is not there yet when Lightning first asks. It only tells the order of GPUs."""
        model = {"model": self._trainer.lightning_module}
        return Passes(saved, self._objects, Placement(model, {}), is_fork=self._is_fork)

    def _close(self) -> None:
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


def _own_states(combined: Any) -> list[Any]:
    """For Lightning's checkpoints. Asking a loader of torchdata's that a pass reads in its stead would draw a seed."""
    if any(is_torchdata_loader(one) and one._iterator is None for one in combined.flattened):
        return []
    return combined.plain_class._state_dicts(combined)
