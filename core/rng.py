"""The global random generators of Python, NumPy, torch, CUDA and MPS, as one piece of state."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class GpuGenerator:
    """A GPU's global generator, with the methods of a `torch.Generator` that deal with its state."""

    device: torch.device

    def get_state(self) -> torch.Tensor:
        return getattr(torch, self.device.type).get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        getattr(torch, self.device.type).set_rng_state(state, self.device)


def derive_seed(*parts: int) -> int:
    """A 32-bit seed whose stream is unrelated to that of any other `parts`."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def seed_all(seed: int) -> None:
    _seed_host(seed)
    seed_gpus(seed)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)  # It keeps the seed until it is set up.


def seed_gpus(seed: int) -> None:
    """Those that are set up, and so have a state that can be put back."""
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


def capture_rng(cuda_order: Sequence[int] = ()) -> dict[str, Any]:
    """The state of every generator, in a form that a checkpoint stores compactly.

    Those of CUDA's devices come in `cuda_order`, which is by index unless it is given.
    """
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words, dtype=np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        **capture_gpu_rng(cuda_order),
    }


def capture_gpu_rng(cuda_order: Sequence[int] = ()) -> dict[str, Any]:
    states: dict[str, Any] = {"cuda": []}
    if torch.cuda.is_initialized():
        states["cuda"] = [torch.cuda.get_rng_state(index) for index in cuda_order or range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        states["mps"] = torch.mps.get_rng_state()
    return states


def gpu_generators(cuda_order: Sequence[int] = ()) -> dict[str, GpuGenerator]:
    """Those that are set up, under names that tell a GPU's place in `cuda_order`, and not its index."""
    found = {}
    if torch.cuda.is_initialized():
        for role, index in enumerate(cuda_order or range(torch.cuda.device_count()), 1):
            found[f"the generator of the run's GPU {role}"] = GpuGenerator(torch.device("cuda", index))
    if torch.backends.mps.is_available():
        found["the generator of MPS"] = GpuGenerator(torch.device("mps"))
    return found


def restore_rng(state: dict[str, Any], cuda_order: Sequence[int] = ()) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    _restore_gpu_rng(state, cuda_order)


def branched_rng(state: dict[str, Any], branch: int) -> dict[str, Any]:
    """A state that follows from `state`, and whose streams are unrelated to it and to other branches."""
    with private_rng(derive_seed(*state["torch"].tolist(), branch)):
        return capture_rng()


@contextmanager
def private_rng(seed: int | None = None, *, gpus: bool = True) -> Iterator[None]:
    """Let a block draw random numbers, from `seed` if given, without moving the generators that training uses."""
    python = random.getstate()
    numpy = np.random.get_state(legacy=False)
    if numpy["bit_generator"] == "MT19937":  # NumPy takes a list back over ten times as fast as its own array.
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    cpu = torch.get_rng_state()
    of_gpus = capture_gpu_rng() if gpus else {"cuda": []}
    try:
        if seed is not None:
            _seed_host(seed)
            if gpus:
                seed_gpus(seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        _restore_gpu_rng(of_gpus)


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _restore_gpu_rng(state: dict[str, Any], cuda_order: Sequence[int] = ()) -> None:
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.init()  # Or the states would wait for CUDA's first use, and a seed that waits too would come last.
        for index, words in zip(cuda_order or range(torch.cuda.device_count()), state["cuda"], strict=False):
            torch.cuda.set_rng_state(words, index)
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])
