"""The random states from which a sampler or a stream has drawn, so that it can go the same way again."""

import ctypes
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from milepost.core.checkpoint.generators import Generator, generator_state, set_generator_state
from milepost.core.notices import logger
from milepost.core.rng import GpuGenerator

MAX_ENTRIES = 4096  # Each takes up to 10 kB of a checkpoint.
_MT19937_BYTES = 4 * (624 + 1)  # Its key and its position.

_Result = TypeVar("_Result")
States = dict[str, Any]


class Tape:
    """Watches a series of calls. It notes a generator's state before a call that draws from it, unless that is where
    the last such call left it. So there is one entry in all, or one for each batch if the steps draw from it too.
    """

    def __init__(self, generators: Mapping[str, Generator | GpuGenerator]) -> None:
        self.generators = dict(generators)
        self._entries: dict[int, States] = {}
        self._calls = 0
        self._recorded_calls = 0  # By an earlier attempt.
        self._left: States = {}  # As the last call that drew from each left it.
        self._known: dict[str, tuple[object, Any]] = {}
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        return {"entries": self._entries, "calls": max(self._calls, self._recorded_calls)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._entries = dict(state_dict["entries"])
        self._recorded_calls = state_dict["calls"]

    def watch(self, call: Callable[[], _Result]) -> _Result:
        """A call that is on the tape draws what it drew then, and leaves the generators as they are now."""
        number = self._calls
        self._calls += 1
        if number < self._recorded_calls:
            self._left |= self._entries.get(number, {})
            with self.lent(self._left):
                result = call()
                self._left = {name: state for name, state in self.states().items() if name in self._left}
            return result

        before = self.states()
        result = call()
        entry = {}
        for name, state in self.states().items():
            if not _same(state, before[name]):
                if name not in self._left or not _same(self._left[name], before[name]):
                    entry[name] = before[name]
                self._left[name] = state
        if entry:
            self._note(number, entry)
        return result

    def states(self) -> States:
        """Those that have not been drawn from since the last call give the same object again."""
        states = {}
        for name, generator in self.generators.items():
            sign = _sign_of(generator)
            known = self._known.get(name)
            if sign is None or known is None or known[0] != sign or _holds_a_gaussian(known[1]):
                known = sign, generator_state(generator)
                self._known[name] = known
            states[name] = known[1]
        return states

    @contextmanager
    def lent(self, states: States) -> Iterator[None]:
        """Within this block, these generators have those states."""
        names = states.keys() & self.generators.keys()
        own = {name: generator_state(self.generators[name]) for name in names}
        for name in names:
            set_generator_state(self.generators[name], states[name])
        try:
            yield
        finally:
            for name in names:
                set_generator_state(self.generators[name], own[name])

    def _note(self, number: int, entry: States) -> None:
        if len(self._entries) < MAX_ENTRIES:
            self._entries[number] = entry
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"the loader and the steps both draw from {min(entry)}, and that is noted for {MAX_ENTRIES} batches of "
                "an epoch only. A later resume may see other batches. Give the sampler or stream its own generator"
            )


def _sign_of(generator: Generator | GpuGenerator) -> object:
    """Changes when its state does, and costs less. Reading NumPy's state would be most of what a batch costs here."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    bits = getattr(generator, "_bit_generator", None)
    if isinstance(generator, np.random.RandomState) and isinstance(bits, np.random.MT19937):
        return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    return None


def _holds_a_gaussian(state: Any) -> bool:
    """NumPy makes them in pairs, and gives the second without a change to its bits."""
    return isinstance(state, dict) and bool(state.get("has_gauss"))


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    if isinstance(one, np.ndarray):
        return one.tobytes() == other.tobytes()
    if isinstance(one, dict):
        return all(map(_same, one.values(), other.values()))
    if isinstance(one, tuple):
        return all(map(_same, one, other))
    return bool(one == other)
