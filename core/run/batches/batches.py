"""An endless, shuffled stream of batches that resumes at any position."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate
from torch.utils.data._utils.pin_memory import pin_memory as pinned

from milepost.core.checkpoint.reach import MAX_ITEMS, within
from milepost.core.errors import StateError, UsageError, require_whole
from milepost.core.ranks.group import place
from milepost.core.rng import derive_seed
from milepost.core.run.batches.fetching import Fetcher
from milepost.core.run.batches.workers import FetchingWorkers

_Request = tuple[int, list[int]]  # The position of a batch in the stream, and the indices of its samples.
_AUGMENTATION = 1  # Sets the seeds of batches apart from those of epochs.
# `index_select` has no kernel for a vector of some others, such as the uint16 in which tokens are often kept.
_SELECTABLE = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


class Batches:
    """An endless stream of full batches, for a loop over `run.steps`.

    Put it in the run's `state`, and take each batch within its step, with `next(batches)`. The stream is one
    permutation of the data set after another. Under torchrun the ranks take turns, so that together they read the
    stream of one process.

    Args:
        dataset: A map-style data set.
        batch_size: The number of samples in a batch, on each rank.
        seed: The order of samples depends on this alone. Random augmentations depend on it and on the batch's position.
        num_workers: How many processes load the batches. It changes no result.
        shuffle: Without it, the samples come in the data set's order.
        collate_fn: Joins samples into a batch, as in a `DataLoader`.
        pin_memory: Put batches in pinned memory, as a `DataLoader` does.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        seed: int = 0,
        num_workers: int = 0,
        *,
        shuffle: bool = True,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
            raise UsageError(
                f"Batches needs a map-style dataset, with __len__ and __getitem__, to resume without rereading. "
                f"{type(dataset).__name__} is not one."
            )
        self._length = len(dataset)
        if not self._length:
            raise UsageError(f"Batches needs at least one sample, but the {type(dataset).__name__} is empty.")
        self.dataset = dataset
        self.batch_size = require_whole("Batches: batch_size", batch_size, least=1)
        self.seed = require_whole("Batches: seed", seed, least=0)
        self.num_workers = require_whole("Batches: num_workers", num_workers, least=0)
        self.shuffle = bool(shuffle)
        self._pin = pin_memory and torch.cuda.is_available()
        on_gpu = _lies_on_a_gpu(dataset)
        if on_gpu:  # Out of a worker's reach, and of pinning's.
            self.num_workers = 0
            self._pin = False
        self._loader = _BatchLoader(dataset, collate_fn or default_collate, self.seed, on_gpu=on_gpu)
        self._position = 0
        self._rank, self._world_size = place()
        self._batches: Iterator[Any] | None = None
        self._workers: FetchingWorkers | None = None

    @property
    def position(self) -> int:
        """The number of samples handed out, on all ranks together."""
        return self._position

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            batch = self._load()
        except BaseException:
            self.close()  # The failed batch was not handed out, so the next call starts from it again.
            raise
        self._position += self.batch_size * self._world_size
        return batch

    def pass_over(self, batches: int) -> None:
        self.close()
        self._position += batches * self.batch_size * self._world_size

    def close(self) -> None:
        """End the workers. They start again if another batch is asked for."""
        workers, self._workers, self._batches = self._workers, None, None
        if workers is not None:
            workers.close()

    def state_dict(self) -> dict[str, Any]:
        """The position in the stream."""
        state = {"position": self._position, "seed": self.seed, "shuffle": self.shuffle, "length": self._length}
        fingerprint = getattr(self.dataset, "fingerprint", None)
        if fingerprint is not None:
            state["fingerprint"] = fingerprint() if callable(fingerprint) else fingerprint
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue the same stream at the position in `state_dict`, with any batch size and number of workers."""
        position, now = state_dict.get("position"), self.state_dict()
        if not isinstance(position, int | np.integer) or position < 0:
            raise StateError(f"this is not a state of Batches: its position is {position!r}")
        changes = [
            f"{key} was {state_dict.get(key)!r} and is now {now.get(key)!r}"
            for key in ("seed", "shuffle", "length", "fingerprint")
            if state_dict.get(key) != now.get(key)
        ]
        if changes:
            raise StateError(
                f"the saved position belongs to another stream of data: {'; '.join(changes)}. "
                "Use the same dataset and seed, or start a new run."
            )
        self.close()
        self._position = int(position)

    def _load(self) -> Any:
        if self._batches is None:
            requests = _requests(self._length, self.batch_size, self.seed, self.shuffle, self._position)
            own = islice(requests, self._rank, None, self._world_size)
            if self.num_workers:
                self._workers = FetchingWorkers(self._loader, self.num_workers, pin_memory=self._pin)
                self._batches = self._workers.fetch(own)
            else:
                self._batches = map(self._loader.__getitem__, own)
        batch = next(self._batches)
        return pinned(batch) if self._pin and not self.num_workers else batch


class _BatchLoader(Fetcher):
    """Its requests have the batch's position in place of a seed, which most batches turn out not to need."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], seed: int, *, on_gpu: bool) -> None:
        super().__init__(dataset, collate, on_gpu=on_gpu)
        self.seed = seed

    def __getitem__(self, request: _Request) -> Any:
        position, indices = request
        if self.collate is default_collate and (batch := _selected(self.dataset, indices)) is not None:
            return batch
        return super().__getitem__((derive_seed(self.seed, position, _AUGMENTATION), indices))


def _selected(dataset: Any, indices: list[int]) -> Any:
    """The collated batch in one go, if the data set only holds tensors and so draws no random numbers. Else None."""
    if "_collated_rows" in vars(type(dataset)):  # Here and below, not a subclass, which may augment.
        return dataset._collated_rows(torch.from_numpy(np.array(indices)))
    if type(dataset) is TensorDataset and all(map(_is_plain, dataset.tensors)):
        rows = torch.from_numpy(np.array(indices))
        return [tensor.index_select(0, rows) for tensor in dataset.tensors]
    return None


def _lies_on_a_gpu(dataset: Any) -> bool:
    parts = [part for _, part in within(dataset)]
    samples = [part[0] for part in parts if isinstance(part, list | tuple) and len(part) > MAX_ITEMS]
    parts += [part for _, part in within(samples)]  # It does not enter a long list.
    return any(isinstance(part, torch.Tensor) and not part.is_cpu for part in parts)


def _is_plain(tensor: Any) -> bool:
    dense = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return dense and tensor.is_contiguous() and tensor.dtype in _SELECTABLE


def _requests(length: int, batch_size: int, seed: int, shuffle: bool, position: int) -> Iterator[_Request]:
    epoch, offset = divmod(position, length)
    indices: list[int] = []
    # NumPy promises that the streams of RandomState never change, and makes no such promise for Generator.
    shuffler = np.random.RandomState()
    while True:
        shuffler.seed(derive_seed(seed, epoch))
        order = shuffler.permutation(length) if shuffle else np.arange(length)
        while offset < length:
            part = order[offset : offset + batch_size - len(indices)]
            indices += part.tolist()
            offset += len(part)
            if len(indices) == batch_size:
                yield position, indices
                position, indices = position + batch_size, []
        epoch, offset = epoch + 1, 0
