"""One pass over a script's own loader, which can be taken up again at any batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory as pinned
from tqdm import tqdm  # Importing tqdm.auto warns in every notebook that lacks ipywidgets.

from milepost.core.checkpoint.generators import GLOBAL_GENERATORS, Generator, generator_state, set_generator_state
from milepost.core.checkpoint.reach import has_state, within
from milepost.core.checkpoint.state import is_torchdata_loader
from milepost.core.errors import StateError
from milepost.core.notices import logger
from milepost.core.ranks.group import place
from milepost.core.rng import derive_seed, gpu_generators, private_rng
from milepost.core.run.batches.fetching import fetcher_of, index_sampler
from milepost.core.run.batches.first_passes import restart_workers
from milepost.core.run.batches.loader_state import is_hugging_faces, is_stock
from milepost.core.run.batches.own_draws import ReportingWorkers
from milepost.core.run.batches.tape import States, Tape
from milepost.core.run.batches.workers import FetchingWorkers, Workers, worker_options

_GLOBAL = {f"the global {name} generator": generator for name, generator in GLOBAL_GENERATORS.items()}
_END = object()


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except TypeError:
        return None


def resumed_count(saved: Mapping[str, Any], source: Any) -> int:
    """How many batches of a saved pass are done. With another batch size, it is the same share of the epoch."""
    length = length_of(source)
    if _is_map_style(_loader_behind(source)) and length and saved["length"]:
        return saved["count"] * length // saved["length"]
    return saved["count"]


class LoaderPass:
    """`generators` are those that the loader may draw from, besides the global ones. Nothing is drawn before `start`.

    There are three ways back to a batch. For a map-style data set the sampler runs again, and nothing is loaded.
    A stream that has a state is given it back. Any other is read again.

    Workers get a seed for each batch, so that their number may change. With `keeps_draws` they are left to draw as
    the loader's own would.
    """

    def __init__(
        self,
        source: Any,
        generators: Mapping[str, Generator],
        cuda_order: Sequence[int],
        kept: FetchingWorkers | ReportingWorkers | None,
        *,
        is_first: bool,
        keeps_draws: bool,
    ) -> None:
        self.source = source
        self.count = 0  # The batches given in this epoch.
        self.kept_workers = kept  # Persistent ones, which outlive the pass.
        self._taken = 0  # More than that, if the source is an iterator that earlier epochs have read from.
        self._generators = generators
        self._all_generators = {**_GLOBAL, **gpu_generators(cuda_order), **generators}
        self._tape = Tape(self._all_generators)
        self._loader = _loader_behind(source)
        self.is_map_style = _is_map_style(self._loader)
        self._stateful = self._find_stateful()
        # Accelerate has a loader of torchdata's make its first iterator in advance, and that has drawn its order.
        self._takes_over = is_first and self._loader is not source and not getattr(self._loader, "num_workers", 0)
        self._batches: Iterator[Any] | None = None
        self._workers: Workers | FetchingWorkers | ReportingWorkers | None = None
        self._reporting: ReportingWorkers | None = None
        if keeps_draws and self._loader is not None and self._loader.num_workers and self._stateful is None:
            if not isinstance(kept, ReportingWorkers):
                kept = ReportingWorkers(self._loader)
            self._reporting = kept
            if self._loader.persistent_workers:
                self.kept_workers = self._reporting
            else:
                self._workers = self._reporting
        self._to_skip = 0
        self._before_fetch: States | None = None  # That of the batch which Accelerate has fetched ahead.
        self._waiting: Mapping[str, Any] | None = None  # A stream's state, until the first batch is asked for.

    def __iter__(self) -> "LoaderPass":
        return self

    @property
    def is_repeatable(self) -> bool:
        """Whether this process could make the pass a second time."""
        if self._takes_over and getattr(self._loader, "_initial_iter_for_state_dict", False):
            return False
        return not isinstance(self.source, Iterator) or has_state(self.source)

    def start(self) -> None:
        """Do what `iter(source)` does: draw a seed, and start the workers. Otherwise the first `next` does that."""
        if self._batches is None and self._waiting is None:
            self._batches = self._begin()

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._begin()
        batch = next(self._batches)
        self.count += 1
        self._taken += 1
        if self._reporting is not None:
            self._reporting.note_taken()
        return batch

    def close(self) -> None:
        """It may go on after this only if its source is an iterator."""
        if self._workers is not None:
            self._workers.close()
        stream: Any = self.source if self._loader is None else self._loader.dataset
        if self._stateful is not None and is_hugging_faces(stream):
            stream._starting_state_dict = None
        if not isinstance(self.source, Iterator):
            self._batches = None

    def state_dict(self) -> dict[str, Any]:
        if self._waiting is not None:
            return dict(self._waiting)
        state = {
            "count": self.count,
            "taken": self._taken,
            "length": length_of(self.source),
            "generators": {name: generator_state(one) for name, one in self._generators.items()},
            "tape": self._tape.state_dict(),
            "before fetch": self._before_fetch,
        }
        if self._reporting is not None:
            state["workers"] = self._reporting.state_dict()
        if self._stateful is not None and self._taken:
            state["stream"] = self._stateful.state_dict()
            # For a last batch that is not full, a loader has read the stream to its end, where that may start over.
            fetcher = getattr(self._batches, "_dataset_fetcher", None)
            state["ended"] = self._stateful is not self.source and getattr(fetcher, "ended", False)
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._tape.load_state_dict(saved["tape"])
        self._before_fetch = saved["before fetch"]
        if self._reporting is not None and "workers" in saved:
            self._reporting.load_state_dict(saved["workers"])
        taken = saved["taken"]
        count = resumed_count(saved, self.source)
        length = length_of(self.source)
        if self.is_map_style and length and saved["length"] and length != saved["length"]:
            taken = count
            logger.warning(f"an epoch had {saved['length']} batches and now has {length}; this one goes on at {count}")
        if "stream" in saved and self._stateful is not None:
            self._waiting = saved  # The stream may be in the run's state too, which is yet to be settled.
            self._taken = taken
        else:
            self._fast_forward(taken)
        self.count = count
        self._set_generators(saved["generators"])

    def _set_generators(self, states: States) -> None:
        for name in states.keys() & self._generators.keys():
            set_generator_state(self._generators[name], states[name])

    def _fast_forward(self, batches: int) -> None:
        self._to_skip = batches
        is_quiet = self.is_map_style or not batches or place()[0] > 0
        with private_rng():
            for number in tqdm(range(batches), "milepost: fast-forwarding the stream", unit="batch", disable=is_quiet):
                if next(self, _END) is _END:
                    raise StateError(f"the data ends after {number} batches, and the checkpoint had read {batches}")

    def _find_stateful(self) -> Any:
        source = self.source
        if any(type(part).__name__ == "BufferShuffledExamplesIterable" for _, part in within(source)):
            return None  # Hugging Face's state leaves the shuffle buffer out, and would lose the samples in it.
        if not isinstance(source, DataLoader):
            return source if has_state(source) else None
        if self.is_map_style or source is not self._loader or not has_state(source.dataset):
            return None
        if is_torchdata_loader(source):
            return source
        if source.num_workers:
            return None
        return source.dataset

    def _begin(self) -> Iterator[Any]:
        loader = self._loader
        if self._stateful is not None:
            return self._continue_stream()
        if loader is None or not (self.is_map_style or loader.num_workers):
            return self._taped(partial(iter, self.source))
        if self._reporting is not None:
            begin = partial(self._reporting.read, self._to_skip)
        elif self.is_map_style:
            begin = partial(self._fetch_each, loader)
        else:
            begin = partial(self._open_stream, loader)
        if loader is not self.source:
            begin = partial(_through_wrapper, self.source, begin)
        if self.is_map_style and self._reporting is None:  # `_fetch_each` tapes the sampler by itself.
            return begin()
        return self._taped(begin)

    def _taped(self, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        return self._watched(self._tape.watch(begin))

    def _watched(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            item = self._tape.watch(partial(next, iterator, _END))
            if item is _END:
                return
            yield item

    # Streams.

    def _open_stream(self, source: Any) -> Iterator[Any]:
        if self._loader is None or not source.num_workers:
            return iter(source)
        if source.persistent_workers:
            restart_workers(source)  # Old workers would go on drawing from where the last epoch left them.
        self._workers = Workers(source)
        return self._workers

    def _continue_stream(self) -> Iterator[Any]:
        saved = self._waiting
        self._waiting = None
        if saved is None:
            return self._tape.watch(partial(self._open_stream, self.source))
        with private_rng():
            self._stateful.load_state_dict(saved["stream"])
            batches: Iterator[Any] = iter(())
            if not saved["ended"]:
                batches = self._open_stream(self.source)
        self._set_generators(saved["generators"])
        return batches

    # Map-style data sets.

    def _fetch_each(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Without workers, this draws what the loader's own iterator would, in the same order."""
        sampler = index_sampler(loader)
        seeds = []

        def begin() -> Iterator[Any]:
            if self._takes_over and getattr(loader, "_initial_iter_for_state_dict", False):
                waiting: Any = loader._iterator
                seeds.append(waiting._base_seed)
                return waiting._sampler_iter
            indices = iter(sampler)
            seeds.append(int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator)))
            return indices

        def numbered(order: Iterator[Any]) -> Iterator[tuple[int, Any]]:
            for number, indices in enumerate(order):
                if number == 0 and all(is_stock(one) for _, one in within(sampler) if _is_sampler(one)):
                    self._tape.generators = dict(self._generators)  # From here on they leave the global ones alone.
                yield number, indices

        requests = numbered(self._taped(begin))
        return self._fetched(loader, requests, seeds[0])

    def _fetched(self, loader: DataLoader[Any], requests: Iterator[tuple[int, Any]], seed: int) -> Iterator[Any]:
        for _ in islice(requests, self._to_skip):
            yield None
        fetcher = fetcher_of(loader)
        if loader.num_workers:
            workers = self.kept_workers
            if not isinstance(workers, FetchingWorkers):
                workers = FetchingWorkers(fetcher, loader.num_workers, **worker_options(loader))
            if loader.persistent_workers:
                self.kept_workers = workers
                self._workers = None
            else:
                self._workers = workers
            yield from workers.fetch((derive_seed(seed, number), indices) for number, indices in requests)
            return
        everything = Tape(self._all_generators)
        must_pin = loader.pin_memory and torch.cuda.is_available()
        for number, indices in requests:
            if number == self._to_skip and self._before_fetch is not None and self._taken < self._to_skip:
                with everything.lent(self._before_fetch):
                    batch = fetcher.fetch(indices)
            else:
                if loader is not self.source:
                    self._before_fetch = everything.states()
                batch = fetcher.fetch(indices)
            if must_pin:
                batch = pinned(batch)
            yield batch


def _is_map_style(loader: DataLoader[Any] | None) -> bool:
    return loader is not None and not isinstance(loader.dataset, IterableDataset)


def _is_sampler(part: Any) -> bool:
    kind = type(part)
    is_data = hasattr(kind, "__getitem__") or kind.__module__ == "builtins"
    return hasattr(kind, "__iter__") and not is_data


def _loader_behind(source: Any) -> DataLoader[Any] | None:
    """The loader, if it iterates as torch's does: the source itself, or the one in Accelerate's wrapper."""
    if not isinstance(source, DataLoader):
        return None
    name = type(source).__name__
    if name == "DataLoaderShard" or (name == "DataLoaderDispatcher" and not _is_map_style(source)):
        source = vars(source).get("base_dataloader")
    kind = type(source)
    if kind.__module__.startswith("torchdata."):
        return source
    is_usual = all(getattr(kind, name, None) is getattr(DataLoader, name) for name in ("__iter__", "_get_iterator"))
    return source if is_usual else None


class _StandIn:
    """For the loader inside Accelerate's wrapper: the same but for its batches, and without a state to ask for."""

    def __init__(self, loader: DataLoader[Any], begin: Callable[[], Iterator[Any]]) -> None:
        self._loader = loader
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "state_dict":
            raise AttributeError(name)
        return getattr(self._loader, name)


def _through_wrapper(wrapper: Any, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The wrapper must run, since it moves batches to the device, and tells accumulation of the epoch's end."""
    loader = wrapper.base_dataloader
    stand_in = _StandIn(loader, begin)
    batches = iter(wrapper)
    while True:
        wrapper.base_dataloader = stand_in
        try:
            batch = next(batches, _END)
        finally:
            wrapper.base_dataloader = loader
        if batch is _END:
            return
        yield batch
