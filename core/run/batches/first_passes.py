"""Loaders whose first pass draws other random numbers than their later ones, such as one for validation.

Persistent workers get their seed in the first pass alone, and Accelerate has a loader of torchdata's draw for that pass
in advance. A relaunch would have a first pass again, and shift every number that training draws after it. So which of
these loaders have begun is part of the random state.
"""

import gc
import multiprocessing
import sys
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.generators import generator_state, generators_within, set_generator_state
from milepost.core.checkpoint.reach import within
from milepost.core.checkpoint.state import objects_in
from milepost.core.rng import capture_rng, private_rng
from milepost.core.run.batches.fetching import Fetcher
from milepost.core.run.batches.own_draws import Reporter

_restarted: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()


def restart_workers(loader: DataLoader[Any]) -> None:
    """Give its next pass new persistent workers. Each pass that begins so is a first one, in any launch."""
    loader._iterator = None
    _restarted.add(loader)


class FirstPasses:
    """A script never shows us such a loader, so it is found among the process's objects, and known by its looks."""

    def __init__(self, objects: Mapping[Any, Any], mark_inexact: Callable[[str], None]) -> None:
        self._mark_inexact = mark_inexact
        self._objects = objects
        self._loaders: list[weakref.ref[DataLoader[Any]]] = []
        self._signs: set[object] = set()

    def begun(self) -> list[str]:
        signs = _signs_of_loaders()
        if not signs <= self._signs:  # A search visits every object, which takes some hundredths of a second.
            self._loaders = [weakref.ref(one) for one in _all_loaders()]
        self._signs = signs
        loaders = [reference() for reference in self._loaders]
        return sorted({_looks(one) for one in loaders if one is not None and not _awaits_first_pass(one)})

    def begin(self, begun: Collection[str]) -> None:
        """Take these loaders past their first pass. The next one starts from the first batch all the same."""
        if not begun:
            return
        # Those in the state have been given their own position, which a new pass would lose.
        restored = {id(part) for _, target in objects_in(self._objects) for _, part in within(target)}
        for loader in _all_loaders():
            if id(loader) in restored or not _awaits_first_pass(loader) or _looks(loader) not in begun:
                continue
            states = [(one, generator_state(one)) for one in generators_within(loader).values()]
            with private_rng():
                iter(loader)
                has_lost_draws = loader.persistent_workers and _draws_random_numbers(loader)
            for generator, state in states:
                set_generator_state(generator, state)
            if has_lost_draws:
                self._mark_inexact(
                    f"a loader over {type(loader.dataset).__name__} draws random numbers in persistent workers, which "
                    "have started afresh. Turn persistent workers off for loaders other than the training's"
                )

    def take_back(self) -> None:
        """For a guard that goes back: as in a relaunch, they all have their first pass to come."""
        for loader in _all_loaders():
            if loader.persistent_workers:
                loader._iterator = None


def _signs_of_loaders() -> set[object]:
    signs: set[object] = {child.pid for child in multiprocessing.active_children()}
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is not None and accelerate.is_initialized():
        signs.add("accelerate")
    return signs


def _all_loaders() -> list[DataLoader[Any]]:
    kinds: list[type] = [DataLoader]
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    found = []
    for one in gc.get_referrers(*kinds):  # An object refers to its class.
        # Accelerate's wrapper has no iterator, and the loader inside it is found too.
        if type(one) not in kinds or "_iterator" not in vars(one):
            continue
        if isinstance(one.collate_fn, Reporter):  # Its pass knows whether it is the first.
            continue
        if one.persistent_workers or "_initial_iter_for_state_dict" in vars(one):
            found.append(one)
    return found


def _draws_random_numbers(loader: DataLoader[Any]) -> bool:
    """Loads one sample to find out. Its workers must exist already, or they would inherit the files that this opens."""
    dataset = loader.dataset
    own = generators_within((dataset, loader.collate_fn)).values()

    def randomness() -> Any:
        return state_digest([capture_rng(), [generator_state(one) for one in own]])

    before = randomness()
    with suppress(Exception):  # A data set may work only in a worker. What it has drawn until then still tells.
        if isinstance(dataset, IterableDataset):
            loader.collate_fn([next(iter(dataset))])
        elif loader.batch_sampler is None:
            loader.collate_fn(dataset[0])
        else:
            Fetcher(dataset, loader.collate_fn).fetch([0])
    return randomness() != before


def _awaits_first_pass(loader: DataLoader[Any]) -> bool:
    if loader in _restarted:
        return True
    return loader._iterator is None or getattr(loader, "_initial_iter_for_state_dict", False)


def _looks(loader: DataLoader[Any]) -> str:
    data = loader.dataset
    words: list[object] = [type(data).__name__, type(loader.sampler).__name__, loader.batch_size]
    with suppress(TypeError, NotImplementedError):
        words.append(len(loader))
    if isinstance(data, Subset):  # The splits for validation and testing often have one size.
        words.extend(data.indices[:1])
    return " ".join(map(str, words))
