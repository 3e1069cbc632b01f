"""Loading one batch of a map-style data set, with random numbers that depend on nothing but its seed."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset

from milepost.core.checkpoint.generators import (
    Generator,
    generator_state,
    generators_within,
    reseed,
    set_generator_state,
)
from milepost.core.rng import derive_seed, private_rng

Request = tuple[int, Any]  # A seed, and what the sampler gave.


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """The sampler that gives the indices of each batch, or one index if the loader makes no batches."""
    if loader.batch_sampler is None:
        return loader.sampler
    return loader.batch_sampler


class Fetcher(Dataset[Any]):
    """Turns a request into a batch, the same in any process. Unless it `is_batched`, a request has one index."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], *, is_batched: bool = True, on_gpu: bool = False
    ) -> None:
        self.dataset = dataset
        self.collate = collate
        self._is_batched = is_batched
        self._on_gpu = on_gpu  # Whether it may draw there, which no worker can.
        self._generators: list[Generator] | None = None  # Found at the first batch: a worker's set-up may add some.

    def __getitem__(self, request: Request) -> Any:
        seed, indices = request
        if self._generators is None:
            self._generators = list(generators_within((self.dataset, self.collate)).values())
        before = [generator_state(generator) for generator in self._generators]
        try:
            for number, generator in enumerate(self._generators):
                reseed(generator, derive_seed(seed, number))
            with private_rng(seed, gpus=self._on_gpu):
                return self.fetch(indices)
        finally:
            for generator, state in zip(self._generators, before, strict=True):
                set_generator_state(generator, state)

    def fetch(self, indices: Any) -> Any:
        """As a `DataLoader` does it, with the generators as they are."""
        dataset = self.dataset
        try:
            if not self._is_batched:
                return self.collate(dataset[indices])
            fetch_all = getattr(dataset, "__getitems__", None)
            if fetch_all:
                return self.collate(fetch_all(indices))
            return self.collate([dataset[index] for index in indices])
        except StopIteration as error:
            raise RuntimeError("the dataset raised StopIteration, which would end a loop silently") from error


def fetcher_of(loader: DataLoader[Any]) -> Fetcher:
    return Fetcher(loader.dataset, loader.collate_fn, is_batched=loader.batch_sampler is not None)
