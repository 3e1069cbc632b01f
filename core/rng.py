"""The global random generators of Python, NumPy, torch and CUDA, as one piece of state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(*parts: int) -> int:
    """A 32-bit seed whose stream is unrelated to that of any other `parts`."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def seed_all(seed: int, *, cuda: bool = True) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if cuda and torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)


def capture_rng() -> dict[str, Any]:
    """The state of every generator, in a form that a checkpoint stores compactly."""
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words, dtype=np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def restore_rng(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, words in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(words, device)


def branched_rng(state: dict[str, Any], branch: int) -> dict[str, Any]:
    """A state that follows from `state`, and whose streams are unrelated to it and to other branches."""
    with private_rng(derive_seed(*state["torch"].tolist(), branch)):
        return capture_rng()


@contextmanager
def private_rng(seed: int | None = None, *, cuda: bool = True) -> Iterator[None]:
    """Let a block draw random numbers, from `seed` if given, without moving the generators that training uses."""
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    if numpy["bit_generator"] == "MT19937":  # NumPy takes a list back over ten times as fast as its own array.
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    devices = torch.cuda.get_rng_state_all() if cuda and torch.cuda.is_initialized() else []
    try:
        if seed is not None:
            seed_all(seed, cuda=bool(devices))
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if devices:
            torch.cuda.set_rng_state_all(devices)
