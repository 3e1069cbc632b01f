"""How two checkpoints differ, value by value. They are read a tensor at a time."""

import math
import reprlib
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from milepost.analysis.diffs.run_diff import diff_values
from milepost.core.checkpoint.decode import StoredState
from milepost.core.checkpoint.encode import KeyPath, describe, key_text, short_name
from milepost.core.checkpoint.state import RESERVED
from milepost.core.errors import DamageError
from milepost.core.store.checkpoints.checkpoint_file import read_meta
from milepost.core.store.folder import RunFolder
from milepost.core.store.history.packed_run import PackedRun, is_packed
from milepost.core.store.records import AttemptRecord
from milepost.core.store.volatile import is_pickle, is_volatile, matches, volatile_patterns

_CHUNK = 2**18
_SEQUENCES = (list, tuple, deque)
_BYTES = (bytes, bytearray)
_NUMBERS = (int, float, np.integer, np.floating)
_RESERVED_STATE = ("rng", "extras")  # All else that Milepost adds to a checkpoint is its own bookkeeping.


def diff_checkpoints(a: Path, b: Path) -> dict[str, Any]:
    """Plain data: the differences in `config` and in `state`."""
    first = read_meta(a)
    second = read_meta(b)
    patterns = volatile_patterns([*_attempts_around(a), *_attempts_around(b)])
    with ExitStack() as closing:
        one = StoredState(a, closing)
        other = StoredState(b, closing)
        comparison = _Comparison(patterns, undrawn=_undrawn(one) & _undrawn(other))
        comparison.stored((), one, other)
    return {
        "config": diff_values(first.get("config") or {}, second.get("config") or {}),
        "state": {"step_a": first.get("step"), "step_b": second.get("step"), **comparison.findings()},
    }


def _attempts_around(checkpoint: Path) -> list[AttemptRecord]:
    """Those of the run that a checkpoint lies in or has packed. A checkpoint can be compared without them."""
    folder = RunFolder(checkpoint.absolute().parent.parent)
    with suppress(DamageError, OSError):
        if is_packed(checkpoint):
            return PackedRun(checkpoint).attempts()
        if checkpoint.absolute().parent.name == "checkpoints" and folder.exists():
            return folder.attempts()
    return []


def _undrawn(state: StoredState) -> set[str]:
    """The generators that the run never drew from, named by `describe`. Older checkpoints do not record them."""
    if RESERVED not in state.keys() or "undrawn" not in state.keys([RESERVED]):  # noqa: SIM118  # It is no dict.
        return set()
    places = {describe((RESERVED, "rng", name)) for name in state.keys([RESERVED, "undrawn"])}
    for owner in state.keys([RESERVED, "extras"]):
        extras = (RESERVED, "extras", owner)
        if "undrawn" in state.keys(extras):
            for path in state.load((*extras, "undrawn")):
                if path:
                    places.add(describe((*extras, "generators", path)))
                else:
                    places.add(owner)
    return places


class _Comparison:
    def __init__(self, patterns: Sequence[str], undrawn: Collection[str]) -> None:
        self._patterns = patterns
        self._undrawn = undrawn
        self.tensors: list[dict[str, Any]] = []
        self.layouts: list[dict[str, Any]] = []
        self.plain: list[dict[str, Any]] = []
        self.only_a: list[str] = []
        self.only_b: list[str] = []
        self.left_out: list[str] = []
        self.same_tensors = 0

    def findings(self) -> dict[str, Any]:
        return {
            "tensors": self.tensors,
            "layouts": self.layouts,
            "plain": self.plain,
            "only_a": self.only_a,
            "only_b": self.only_b,
            "left_out": self.left_out,
            "same_tensors": self.same_tensors,
        }

    def stored(self, path: KeyPath, a: StoredState, b: StoredState) -> None:
        if describe(path) in self._undrawn:  # Without a seed, it starts anywhere.
            self.left_out.append(_name(path))
            return
        first = a.keys(path)
        second = b.keys(path) if first else []
        if not second:
            self.values(path, a.load(path), b.load(path))
            return
        for key in self._shared(path, dict.fromkeys(first), dict.fromkeys(second)):
            self.stored((*path, key), a, b)

    def values(self, path: KeyPath, a: Any, b: Any) -> None:
        if self._is_volatile(path, a) and self._is_volatile(path, b):
            is_empty = isinstance(a, _SEQUENCES) and isinstance(b, _SEQUENCES) and not a and not b
            if not is_empty:  # As `rng/cuda` is without a GPU.
                self.left_out.append(_name(path))
            return
        if isinstance(a, _SEQUENCES) and isinstance(b, _SEQUENCES) and any(map(_has_parts, (*a, *b))):
            a = dict(enumerate(a))
            b = dict(enumerate(b))
        if isinstance(a, dict) and isinstance(b, dict):
            for key in self._shared(path, a, b):
                self.values((*path, key), a[key], b[key])
            return
        first = _as_tensor(a)
        second = _as_tensor(b)
        if first is None or second is None:
            if not _same(a, b):
                self.plain.append({"key": _name(path), "a": _shown(a), "b": _shown(b)})
            return
        is_same = _layout(a) == _layout(b)
        if not is_same:
            self.layouts.append({"key": _name(path), "a": _layout(a), "b": _layout(b)})
        if first.shape == second.shape:
            distance = _distance(first, second)
            if distance["differing"]:
                self.tensors.append({"key": _name(path), **distance})
                is_same = False
        if is_same:
            self.same_tensors += 1

    def _is_volatile(self, path: KeyPath, value: Any) -> bool:
        if isinstance(value, _BYTES):
            return is_pickle(value)
        # Only its own key counts: the numbers of a replay buffer that is called `memory` are state.
        key = next((key for key in reversed(path) if isinstance(key, str)), "")
        is_named = is_volatile(key, self._patterns) or matches(_name(path), self._patterns)
        numbers = value if isinstance(value, _SEQUENCES) else [value]
        return is_named and all(isinstance(one, _NUMBERS) and not isinstance(one, bool) for one in numbers)

    def _shared(self, path: KeyPath, a: dict[Any, Any], b: dict[Any, Any]) -> list[Any]:
        if path == (RESERVED,):
            a = {key: a[key] for key in _RESERVED_STATE if key in a}
            b = {key: b[key] for key in _RESERVED_STATE if key in b}
        self.only_a += [_name((*path, key)) for key in a if key not in b]
        self.only_b += [_name((*path, key)) for key in b if key not in a]
        return [key for key in a if key in b]


def _name(path: KeyPath) -> str:
    parts = []
    for key in path:
        part = key if isinstance(key, str) else key_text(key)
        parts.append(part)
    return "/".join(parts)


def _has_parts(value: Any) -> bool:
    return isinstance(value, (dict, torch.Tensor, np.ndarray, *_SEQUENCES, *_BYTES))


def _as_tensor(value: Any) -> torch.Tensor | None:
    """An array of numbers as a dense tensor, and None for anything else."""
    if isinstance(value, np.ndarray):
        try:
            return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), copy=False))
        except (TypeError, ValueError):
            return None
    if not isinstance(value, torch.Tensor):
        return None
    if value.is_quantized:
        return value.dequantize()
    return value.detach().to_dense()


def _layout(value: torch.Tensor | np.ndarray) -> str:
    if isinstance(value, np.ndarray):
        return f"numpy.{value.dtype}{list(value.shape)}"
    return f"{short_name(value.dtype)}{list(value.shape)}"


def _distance(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any]:
    """Elements that are NaN or infinite on either side are counted apart, so that they hide no other difference."""
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    differing = 0
    non_finite = 0
    finite = 0
    largest = 0.0
    error = 0.0
    size = 0.0
    for one, other in zip(a.reshape(-1).split(_CHUNK), b.reshape(-1).split(_CHUNK), strict=True):
        if not len(one):
            continue
        x = one.to(wide)
        y = other.to(wide)
        if a.dtype == b.dtype:  # By bits, since float64 cannot tell large integers apart, nor `!=` the two zeros.
            differs = (_bytes(one) != _bytes(other)).any(1)
        else:
            differs = x != y
        differs &= ~(x.isnan() & y.isnan())
        usable = x.isfinite() & y.isfinite()
        gaps = torch.where(usable, x - y, 0).abs()
        differing += int(differs.sum())
        non_finite += int((differs & ~usable).sum())
        finite += int(usable.sum())
        largest = max(largest, float(gaps.max()))
        error = math.hypot(error, float(gaps.norm()))
        size = math.hypot(size, float(torch.where(usable, x, 0).norm()))
    relative = 0.0
    if size:
        relative = error / size
    elif error:
        relative = math.inf
    return {
        "elements": a.numel(),
        "differing": differing,
        "non_finite": non_finite,
        "max_abs": largest,
        "rms": error / math.sqrt(max(finite, 1)),
        "relative": relative,
    }


def _bytes(vector: torch.Tensor) -> torch.Tensor:
    return vector.unsqueeze(1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
    return bool(a == b) or repr(a) == repr(b)  # The second test lets NaN equal NaN.


def _shown(value: Any) -> Any:
    """A JSON scalar as it is, and anything else as a short text."""
    if isinstance(value, torch.Tensor):
        return _layout(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    return reprlib.repr(value)
