"""Telling what a script has seeded its generators with, and giving a fork the streams of its own seeds.

The seed is read from the generator, so it does not matter how much set-up code has drawn since. One that the
operating system gave is far longer than any that a person gives, and counts as none.
"""

import random
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import xxhash

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.generators import GLOBAL_GENERATORS, Generator, generator_state, reseed
from milepost.core.rng import capture_gpu_rng, capture_rng, private_rng, restore_rng, seed_gpus

# For each generator by name, its `seed`, and as `draws` a digest of where set-up code has left it.
Marks = dict[str, dict[str, Any]]

_MAX_SEED = 1 << 48  # torch takes 64 bits from the system, and NumPy 128.
_BLOCK = 624  # The words of a Mersenne Twister, which is what `np.random` and `random` are.
_NEAR = 16  # The blocks that every launch goes back to find a seed.
_FAR = 50_000  # Those that a fork goes back, which takes some seconds.
_WORD = 0xFFFFFFFF
_TOP_BIT = 0x80000000


def mark(generator: Generator) -> dict[str, Any]:
    state = generator_state(generator)
    on_gpu = _gpu_digests() if generator is torch.default_generator else []
    draws = state_digest([state, on_gpu])
    if isinstance(generator, torch.Generator):
        seed = generator.initial_seed()
        is_fresh = torch.equal(generator.get_state(), torch.Generator(generator.device).manual_seed(seed).get_state())
        marked: dict[str, Any] = {"seed": seed, "draws": draws}
        if seed >= _MAX_SEED:
            marked["seed"] = None
        if is_fresh and not on_gpu:
            marked["draws"] = None
        return marked
    if isinstance(generator, np.random.Generator):
        return {"seed": _seed_of_sequence(state.get("seed_sequence")), "draws": draws}
    if isinstance(generator, random.Random):
        words = state[1][:_BLOCK]
    else:
        words = state["state"].get("key")
    if words is None or len(words) != _BLOCK:
        return {"seed": None, "draws": draws}
    if words[0] == _TOP_BIT or _seed_of_block(words) is not None:  # Nothing has been drawn from it.
        return {"seed": _seed_of_block(words), "draws": None}
    near = _seed_of_twister(words, _NEAR)
    if near is None:
        return {"seed": words, "draws": draws}  # The words let a fork search further.
    return {"seed": near, "draws": draws}


def changed_seeds(old: Marks, new: Marks, *, thorough: bool) -> dict[str, tuple[Any, Any]]:
    """The seed before and now, of each generator that has one now, and had another or none."""
    changed = {}
    for name in new:
        if name not in old or state_digest(old[name]["seed"]) == state_digest(new[name]["seed"]):
            continue
        if not thorough and any(isinstance(marks[name]["seed"], np.ndarray) for marks in (old, new)):
            continue
        now = _resolved(new[name]["seed"])
        if now is None:
            continue
        before = _resolved(old[name]["seed"])
        if before != now:
            changed[name] = (before, now)
    return changed


def branch(generator: Generator, *parts: Any) -> None:
    """Give it a stream that follows from `parts`. The seed's own would repeat what set-up code has drawn."""
    # A long seed, so that a later launch in this process does not take it for the script's.
    seed = xxhash.xxh3_64_intdigest(repr(parts).encode()) | _MAX_SEED
    if isinstance(generator, np.random.RandomState):
        generator.seed([seed >> 32, seed & _WORD])
    else:
        reseed(generator, seed)
    if generator is torch.default_generator:
        seed_gpus(seed)


def with_seeds(rng: dict[str, Any], seeds: Mapping[str, Any], step: int, rank: int) -> dict[str, Any]:
    """The state of the global generators, with new streams for those in `seeds`."""
    names = seeds.keys() & GLOBAL_GENERATORS.keys()
    if not names:
        return rng
    if rng["cuda"] and torch.cuda.is_available():
        torch.cuda.init()  # So that `private_rng` has a state to put back.
    with private_rng():
        restore_rng(rng)
        for name in names:
            branch(GLOBAL_GENERATORS[name], name, seeds[name], step, rank)
        return capture_rng()


def _gpu_digests() -> list[int]:
    """The same whichever GPU set-up code has drawn on."""
    states = capture_gpu_rng()
    return sorted({state_digest(state) for state in (*states.pop("cuda"), *states.values())})


def _resolved(seed: Any) -> Any:
    if isinstance(seed, np.ndarray):
        return _seed_of_twister(seed, _FAR)
    return seed


def _seed_of_sequence(sequence: Mapping[str, Any] | None) -> int | list[int] | None:
    if sequence is None:
        return None
    parts = [int(part) for part in (*np.ravel(sequence["entropy"]), *sequence["spawn_key"])]
    if max(parts, default=0) >= 1 << 64:
        return None
    if len(parts) == 1:
        return parts[0]
    return parts


# A Mersenne Twister does not keep its seed. But it can be run backwards, and its first block has a form that tells.


def _seed_of_twister(words: np.ndarray, blocks: int) -> int | None:
    for _ in range(blocks):
        for _ in range(3):
            words = _earlier(words)
        seed = _seed_of_block(words)
        if seed is not None:
            return seed
    return None


def _earlier(words: np.ndarray) -> np.ndarray:
    """A third of a block earlier. Forwards, x[k + 624] is x[k + 397] ^ twist(top bit of x[k], rest of x[k + 1])."""
    twisted = words[415:] ^ words[188:397]
    odd = twisted >> 31
    joined = ((twisted ^ odd * np.uint32(0x9908B0DF)) << 1) | odd
    return np.concatenate([(joined[1:] & _TOP_BIT) | (joined[:-1] & (_TOP_BIT - 1)), words[:416]])


def _seed_of_block(words: np.ndarray) -> int | None:
    """The 32-bit seed from which NumPy or Python makes just this block, if there is one."""
    x: list[int] = words[:7].tolist()
    if all(x[i] == _filled(x[i - 1], i) for i in (2, 3)):  # NumPy's `init_genrand` has the seed as word 0.
        return _fold((x[1] - 1) * pow(1812433253, -1, 1 << 32) & _WORD)
    # Python's `init_by_array` adds the seed to each word of a fixed block, and then mixes them once more.
    added = {i: (x[i] + i) ^ _fold(x[i - 1]) * 1566083941 for i in (3, 4, 5, 6)}
    seeds = {added[i] - (_FIXED[i] ^ _fold(added[i - 1] & _WORD) * 1664525) & _WORD for i in (4, 5, 6)}
    if len(seeds) == 1:
        return seeds.pop()
    return None


def _filled(word: int, index: int) -> int:
    return (1812433253 * _fold(word) + index) & _WORD


def _fold(word: int) -> int:
    """It is its own inverse."""
    return word ^ word >> 30


_FIXED = list(accumulate(range(1, 7), _filled, initial=19650218))
