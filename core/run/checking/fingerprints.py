"""A few numbers for each part of the state, which tell whether it differs, and whether by more than rounding."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader

from milepost.core.checkpoint.digest import state_digest
from milepost.core.checkpoint.encode import describe
from milepost.core.checkpoint.generators import GLOBAL_GENERATORS, generator_state, is_generator
from milepost.core.checkpoint.placement import Placement
from milepost.core.checkpoint.shards import local
from milepost.core.checkpoint.state import capture_object, objects_in
from milepost.core.children import delaying_children
from milepost.core.rng import gpu_generators
from milepost.core.store.volatile import is_clock_reading, is_volatile
from milepost.core.transfer import after_earlier_copies

SAMPLES = 1024  # Of a larger tensor, so many elements are read, at even distances.
MAX_KINDS = 32  # In one object.
_SKETCH = 4
# Asking a loss scaler for its state waits for the GPU, and a loader's tells how far its workers have run ahead.
_LEFT_OUT = (torch.amp.GradScaler, DataLoader)


class Print(NamedTuple):
    """Of the values that have the same key in one object, such as every `exp_avg` of an optimizer."""

    exact: str  # A hash of what cannot be rounded: integers and text.
    bits: str  # A hash of the floats.
    norm: float
    sketch: Sequence[float]  # Sums with random signs. Two sketches lie about as far apart as what they stand for.


class Fingerprint(NamedTuple):
    parts: dict[str, dict[str, Print]]
    generators: dict[str, str]
    undrawn: Sequence[str] = ()  # The generators that have not moved since the last checkpoint.


def generator_hashes(objects: Mapping[Any, Any], placement: Placement) -> dict[str, str]:
    generators: dict[str, Any] = {f"the global {name} generator": one for name, one in GLOBAL_GENERATORS.items()}
    generators |= gpu_generators(placement.cuda_order())
    generators |= {describe(path): one for path, one in objects_in(objects) if is_generator(one)}
    return {name: f"{state_digest(generator_state(one)):x}" for name, one in generators.items()}


class Sample:
    """A copy of what a fingerprint is made from. Taking it does not wait for CUDA; any thread may then `finish` it."""

    def __init__(
        self,
        objects: Mapping[Any, Any],
        placement: Placement,
        volatile: Sequence[str],
        at_checkpoint: Mapping[str, str],
    ) -> None:
        self._generators = generator_hashes(objects, placement)
        self._undrawn = [name for name, now in self._generators.items() if at_checkpoint.get(name) == now]
        self._parts: dict[str, dict[str, list[Any]]] = {}
        self._devices: set[torch.device] = set()
        with torch.no_grad():
            for path, target in objects_in(objects):
                if not (is_generator(target) or isinstance(target, _LEFT_OUT)):
                    self._parts[describe(path)] = self._copy(capture_object(target), volatile)
        self._transfers = [after_earlier_copies(device) for device in self._devices]

    def finish(self) -> Fingerprint:
        for transfer in self._transfers:
            transfer.wait()
        with delaying_children():
            parts = {name: {kind: _print(one) for kind, one in kinds.items()} for name, kinds in self._parts.items()}
        return Fingerprint(parts, self._generators, self._undrawn)

    def _copy(self, state: Any, volatile: Sequence[str]) -> dict[str, list[Any]]:
        kinds: dict[str, list[Any]] = {}
        tensors: dict[tuple[str, torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        for kind, value in _leaves(state, ""):
            is_array = isinstance(value, torch.Tensor | np.ndarray)
            if not is_array and (kind.startswith("_") or is_volatile(kind, volatile) or is_clock_reading(value)):
                continue
            if kind not in kinds and len(kinds) >= MAX_KINDS:
                kind = "others"
            values = kinds.setdefault(kind, [])
            if isinstance(value, torch.Tensor):
                if value.layout is torch.strided and not value.is_quantized:
                    flat = local(value).reshape(-1)
                    tensors[kind, flat.device, flat.dtype].append(flat[:: _stride(flat.numel())])
            elif isinstance(value, np.ndarray):
                values.append(value.flat[:: _stride(value.size)])
            else:
                values.append(value)
        for (kind, device, _), pieces in tensors.items():
            kinds[kind].append(torch.cat(pieces).to("cpu", non_blocking=device.type == "cuda"))
            if device.type == "cuda":
                self._devices.add(device)
        return kinds


def _stride(length: int) -> int:
    """Odd, so that it does not stay within a few columns of a matrix."""
    return -(-length // SAMPLES) | 1


def _leaves(value: Any, kind: str) -> Iterator[tuple[str, Any]]:
    """Bytes are left out, since they are usually a pickle."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            inner_kind = key.rpartition(".")[2] if isinstance(key, str) else kind
            yield from _leaves(item, inner_kind)
    elif isinstance(value, list | tuple | deque):
        for item in islice(value, 0, None, _stride(len(value))):
            yield from _leaves(item, kind)
    elif isinstance(value, torch.Tensor | np.ndarray | np.number | int | float | str):
        yield kind, value


def _print(values: Iterable[Any]) -> Print:
    exact = xxhash.xxh3_64()
    floats = [np.empty(0)]
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.is_complex():
                value = torch.view_as_real(value)
            if value.is_floating_point():
                value = value.double()
            value = value.numpy()
        if isinstance(value, float | np.floating) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
            floats.append(np.asarray(value, np.float64).reshape(-1))
        elif isinstance(value, np.ndarray):
            exact.update(value.tobytes())
        else:
            exact.update(ascii(value).encode())
    numbers = np.concatenate(floats)
    bits = xxhash.xxh3_64_hexdigest(numbers.data)
    numbers[~(np.abs(numbers) < 1e100)] = 0  # A best loss starts at infinity.
    signed = numbers * np.resize(_signs(), len(numbers))
    sketch = [float(signed[first::_SKETCH].sum()) for first in range(_SKETCH)]
    return Print(exact.hexdigest(), bits, float(np.square(numbers).sum()) ** 0.5, sketch)


@cache
def _signs() -> np.ndarray:
    return np.random.RandomState(0).choice([-1.0, 1.0], 4099)


def joined(by_rank: Sequence[Fingerprint]) -> Fingerprint:
    """One fingerprint for all ranks, of the parts that all of them have."""
    first = by_rank[0]
    parts: dict[str, dict[str, Print]] = defaultdict(dict)
    for name, kinds in first.parts.items():
        for kind in kinds:
            prints = [one.parts.get(name, {}).get(kind) for one in by_rank]
            if None not in prints:
                exact, bits, norms, sketches = zip(*prints, strict=True)
                parts[name][kind] = Print(_hash(exact), _hash(bits), sum(norms), np.sum(sketches, 0).tolist())
    generators = {name: _hash(one.generators.get(name, "") for one in by_rank) for name in first.generators}
    undrawn = [name for name in first.undrawn if all(name in one.undrawn for one in by_rank)]
    return Fingerprint(dict(parts), generators, undrawn)


def _hash(texts: Iterable[str]) -> str:
    return xxhash.xxh32_hexdigest(" ".join(texts).encode())
