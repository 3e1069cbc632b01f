"""A `transformers.Trainer`'s loaders, and the parts of them that come into being too late for a resume to find."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from transformers import Trainer

from milepost.core.checkpoint.reach import within


class FedLoader:
    """The Trainer's loader, but for its batches."""

    def __init__(self, loader: Any, read: Callable[[Any], Iterator[Any]]) -> None:
        self._loader = loader
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return self._read(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def make_eval_loaders(trainer: Trainer) -> None:
    """One with persistent workers draws a seed only in its first pass, so a resume must find it, to get past that."""
    data = trainer.eval_dataset
    if data is not None and trainer.args.dataloader_persistent_workers:
        names = list(data) if isinstance(data, dict) else [None]
        for name in names:
            trainer.get_eval_dataloader(name)


def make_late_generators(loader: Any) -> None:
    """Accelerate's sampler, and a collator with a `seed`, would make theirs at the first batch."""
    loader = getattr(loader, "base_dataloader", loader)
    for _, sampler in within(getattr(loader, "batch_sampler", None)):
        if isinstance(sampler, SeedableRandomSampler) and sampler.generator is None:
            sampler.generator = torch.Generator(torch.get_default_device())  # It is seeded for each epoch.
    collate = getattr(loader, "collate_fn", None)
    collator: Any = getattr(collate, "data_collator", collate)  # The Trainer wraps it to drop unused columns.
    if getattr(collator, "seed", None) is None or not hasattr(collator, "create_rng"):
        return
    if collator.seed == 0 and not hasattr(collator, "_generator_pid"):  # Older versions take 0 for no seed.
        return
    if not loader.num_workers:
        _seed_collator(collator)
    elif getattr(loader.worker_init_fn, "func", None) is not _seed_collator:
        loader.worker_init_fn = partial(_seed_collator, collator, loader.worker_init_fn)


def _seed_collator(collator: Any, set_up: Callable[[int], None] | None = None, worker: int = 0) -> None:
    if set_up is not None:
        set_up(worker)
    if collator.generator is None:
        collator.create_rng()
