"""Random generators that a script has made itself: their state, and finding them in its objects."""

import random
from array import array
from typing import Any

import numpy as np
import torch

from milepost.core.checkpoint.reach import within
from milepost.core.rng import GpuGenerator

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

# What the functions of `torch`, `np.random` and `random` draw from.
GLOBAL_GENERATORS: dict[str, Generator] = {
    "torch": torch.default_generator,
    "numpy": np.random.mtrand._rand,
    "python": random.seed.__self__,  # type: ignore[attr-defined]
}


def is_generator(target: Any) -> bool:
    return isinstance(target, Generator) and not isinstance(target, random.SystemRandom)


def generators_within(target: Any) -> dict[str, Generator]:
    """By their paths. The global ones are left out, since every checkpoint has those."""
    shared = set(map(id, GLOBAL_GENERATORS.values()))
    return {path: found for path, found in within(target) if is_generator(found) and id(found) not in shared}


def generator_state(generator: Generator | GpuGenerator) -> Any:
    if isinstance(generator, torch.Generator | GpuGenerator):
        return generator.get_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, np.frombuffer(array("I", words), np.uint32), gauss
    state = dict(generator.bit_generator.state)
    seeds = generator.bit_generator.seed_seq
    if isinstance(seeds, np.random.SeedSequence):  # `spawn` draws from this, and not from the stream.
        state["seed_sequence"] = seeds.state
    return state


def set_generator_state(generator: Generator | GpuGenerator, state: Any) -> None:
    if isinstance(generator, torch.Generator | GpuGenerator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))
    else:
        generator.bit_generator.state = state
        seeds = generator.bit_generator.seed_seq
        if "seed_sequence" in state and isinstance(seeds, np.random.SeedSequence):
            np.random.SeedSequence.__init__(seeds, **state["seed_sequence"])  # Its fields cannot be assigned.


def reseed(generator: Generator, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        set_generator_state(generator, generator_state(np.random.Generator(type(generator.bit_generator)(seed))))
    else:
        generator.seed(seed)
