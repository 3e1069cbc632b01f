"""A loader's workers, left to draw the random numbers that they would without Milepost, and resumable all the same."""

import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from milepost.core.checkpoint.generators import (
    GLOBAL_GENERATORS,
    Generator,
    generator_state,
    generators_within,
    set_generator_state,
)
from milepost.core.run.batches.fetching import Fetcher, fetcher_of, index_sampler
from milepost.core.run.batches.loader_state import counters_of
from milepost.core.run.batches.workers import Workers, worker_options


class ReportingWorkers:
    """A worker sends its generators and its data set's counters with each batch, and a resumed one starts there.

    Workers take turns. So a resume asks them for every batch from the epoch's first, and they load none that is done.
    A stream is read again, from the states that they had when the epoch began.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._states: dict[int, Any] = {}  # By worker. Those from a report are still pickled.
        self._seed_source: torch.Tensor | None = None  # The state of the generator that gave the workers their seed.
        self._is_first_pass = True
        self._reports: deque[tuple[int, bytes]] = deque()  # Of batches that the training may not have taken yet.
        self._read_since: dict[int, bytes] = {}  # Since the stream's pass began.
        self._requests = _Requests(index_sampler(loader))
        self._inner: DataLoader[Any] | None = None
        self._workers: Workers | None = None

    def read(self, skipped: int) -> Iterator[Any]:
        """Begin a pass. A map-style data set gives None for the first `skipped` batches."""
        self._requests.skipped = skipped
        if self._workers is None or self._inner is None:
            self._inner = self._build()
            self._workers = Workers(self._inner)
        else:
            iter(self._inner)  # That sets its one iterator back to the start.
        return self._batches(self._workers)

    def note_taken(self) -> None:
        """The training has taken one more batch. Accelerate's wrapper reads ahead of that."""
        if not self._is_stream:
            worker, report = self._reports.popleft()
            if report:
                self._states[worker] = report

    def end_pass(self) -> None:
        """Persistent workers go on from the batches that they have loaded ahead, even if nobody takes those."""
        if self._workers is not None:
            self._workers.stop_asking()
            deque(self._batches(self._workers), maxlen=0)
            self._states |= self._read_since | {worker: report for worker, report in self._reports if report}
            self._reports.clear()
            self._is_first_pass = False

    def state_dict(self) -> dict[str, Any]:
        """Of the counters, only those that a worker does not get from here. A persistent one misses `set_epoch`."""
        here = {key: vars(holder)[name] for key, (holder, name) in counters_of(self._loader.dataset).items()}
        states = {}
        for worker, state in self._states.items():
            if type(state) is bytes:
                state = pickle.loads(state)
            generators, counters = state
            states[worker] = generators, {key: value for key, value in counters.items() if here.get(key) != value}
        return {"states": states, "seed source": self._seed_source, "is first pass": self._is_first_pass}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._states = dict(saved["states"])
        self._seed_source = saved["seed source"]
        self._is_first_pass = saved["is first pass"]

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def _batches(self, workers: Workers) -> Iterator[Any]:
        for batch, worker, report in workers:
            if self._is_stream:
                self._read_since[worker] = report
            else:
                self._reports.append((worker, report))
            yield batch

    def _build(self) -> DataLoader[Any]:
        loader = self._loader
        reporter = Reporter(loader.dataset, loader.collate_fn, collates=self._is_stream)
        if self._is_stream:
            inner = copy.copy(loader)
            inner._iterator = None
            inner.collate_fn = reporter
        else:
            fetcher = fetcher_of(loader)
            inner = DataLoader(
                _Skippable(fetcher),
                batch_size=None,
                sampler=self._requests,
                num_workers=loader.num_workers,
                collate_fn=reporter,
                generator=loader.generator,
                **worker_options(loader),
            )
        inner.worker_init_fn = partial(reporter.set_up, loader.worker_init_fn, self.state_dict()["states"])
        if self._is_first_pass:
            self._seed_source = (loader.generator or torch.default_generator).get_state()
        elif self._seed_source is not None:  # Persistent workers draw their seed, and ask for an order, only once.
            inner.generator = torch.Generator().set_state(self._seed_source)
            self._requests.unanswered = 1
        return inner


class _Requests:
    """The sampler's indices, with None for the batches that are skipped."""

    def __init__(self, sampler: Iterable[Any]) -> None:
        self.skipped = 0
        self.unanswered = 0  # A new loader asks twice for its iterator, and drops the first.
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        if self.unanswered:
            self.unanswered -= 1
            return iter(())
        return self._requests(iter(self._sampler))  # `iter` may draw random numbers, so it must not be put off.

    def _requests(self, order: Iterator[Any]) -> Iterator[Any]:
        for number, indices in enumerate(order):
            if number < self.skipped:
                yield None
            else:
                yield indices


class _Skippable(Dataset[Any]):
    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher

    def __getitem__(self, indices: Any) -> Any:
        if indices is None:
            return None
        return self.fetcher.fetch(indices)


class Reporter:
    """Stands in for the function that collates, which is the last to run for a batch in its worker."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], *, collates: bool) -> None:
        self._dataset = dataset
        self._collate = collate
        self._collates = collates  # Or the batch comes collated.
        self._generators: dict[str, Generator] = {}
        self._counters: dict[str, tuple[Any, str]] = {}

    def set_up(self, scripts_own: Callable[[int], None] | None, states: Mapping[int, Any], worker: int) -> None:
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # The script looks for its own. It is frozen.
        before = {key: (place, getattr(*place)) for key, place in counters_of(self._dataset).items()}
        if scripts_own is not None:
            scripts_own(worker)
        # What the script's set-up has assigned, such as a file's descriptor, belongs to this process.
        self._counters = {key: place for key, (place, value) in before.items() if getattr(*place, None) is value}
        self._generators = {**GLOBAL_GENERATORS, **generators_within((self._dataset, self._collate))}
        generators, counters = states.get(worker, ({}, {}))
        for name in generators.keys() & self._generators.keys():
            set_generator_state(self._generators[name], generators[name])
        for key in counters.keys() & self._counters.keys():
            setattr(*self._counters[key], counters[key])

    def __call__(self, data: Any) -> tuple[Any, int, bytes]:
        info = get_worker_info()
        assert info is not None
        if data is None and not self._collates:
            return None, info.id, b""
        batch = self._collate(data) if self._collates else data
        generators = {name: generator_state(one) for name, one in self._generators.items()}
        counters = {key: getattr(*place, None) for key, place in self._counters.items()}
        counters = {key: value for key, value in counters.items() if type(value) is int}
        # Pickled, since each tensor would travel in shared memory of its own.
        return batch, info.id, pickle.dumps((generators, counters))
