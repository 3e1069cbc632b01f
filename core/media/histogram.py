"""A histogram to log: counting values where they are, without waiting for a GPU."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from milepost.core.errors import UsageError
from milepost.core.media.host_copy import HostCopy, outside_graph, real_numbers
from milepost.core.media.medium import Medium
from milepost.core.store.media import Bins, encode_bins
from milepost.core.store.records import HISTOGRAM

MAX_BINS = 10_000
_MAX_COPIED = 2**24  # More values are counted at once, since a copy of them would take too much memory.
_PIECE = 2**18  # So many are counted at a time, which then stay in the processor's cache.
_PIECE_ON_GPU = 2**22  # There each piece costs a dozen launches, and some 40 bytes a value.

_Values = torch.Tensor | np.ndarray


class Histogram(Medium):
    """How the values of an array, a tensor or several spread over `bins` bins of one width, as by `numpy.histogram`.

    NaN and infinities lie in no bin, and are counted apart.
    """

    kind = HISTOGRAM

    def __init__(self, values: Any, bins: int = 64) -> None:
        if is_dynamo_compiling():
            outside_graph(Histogram.__init__, self, values, bins)
            return
        if not isinstance(bins, Integral) or isinstance(bins, bool) or not 1 <= int(bins) <= MAX_BINS:
            raise UsageError(
                f"bins is a number from 1 to {MAX_BINS:,}, not {bins!r:.80}. "
                "For edges of your own, use milepost.Histogram.from_counts(*numpy.histogram(values, edges))"
            )
        self._bins: int = int(bins)
        self._values: list[HostCopy] = []  # Either these are still to be counted,
        self._counted: list[HostCopy] = []  # or this is the result of `_count`.
        parts = _parts_of(values)
        if _device_of(parts[0]).type == "cpu" and sum(map(_size_of, parts)) <= _MAX_COPIED:
            self._values = [HostCopy(part) for part in parts]
        else:
            self._counted = [HostCopy(result) for result in _count(parts, self._bins)]

    @classmethod
    def from_counts(cls, counts: Any, edges: Any) -> Self:
        """A histogram that is counted already. There is one more edge than counts, as `numpy.histogram` gives them."""
        counts, edges = (HostCopy(real_numbers(one, "milepost.Histogram")) for one in (counts, edges))
        heights = counts.wait()
        borders = edges.wait()
        if heights.ndim != 1 or borders.shape != (len(heights) + 1,) or not 1 <= len(heights) <= MAX_BINS:
            raise UsageError(
                f"from_counts takes 1 to {MAX_BINS:,} counts and one more edge than that, "
                f"not the shapes {heights.shape} and {borders.shape}"
            )
        if not (np.isfinite(heights).all() and np.isfinite(borders).all()) or (borders[1:] < borders[:-1]).any():
            raise UsageError("from_counts takes finite counts, and finite edges in rising order")
        histogram = cls([], len(heights))
        histogram._counted = [HostCopy(np.append(heights, 0)), edges]
        return histogram

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._values + self._counted)

    def encode(self) -> bytes:
        if self._counted:
            counts, edges = (copy.wait() for copy in self._counted)
        else:
            counts, edges = (tensor.numpy() for tensor in _count([copy.wait() for copy in self._values], self._bins))
        return encode_bins(Bins(counts[:-1], edges, int(counts[-1])))


def _parts_of(values: Any) -> list[_Values]:
    """Several tensors, such as the parameters of a module, stay apart: joining them would copy them all."""
    if isinstance(values, Iterator):
        values = list(values)
    is_several = isinstance(values, list | tuple) and values and all(isinstance(one, torch.Tensor) for one in values)
    parts = [real_numbers(one, "milepost.Histogram") for one in (values if is_several else [values])]
    return [one.cpu() if isinstance(one, torch.Tensor) and one.is_mps else one for one in parts]  # MPS has no float64.


def _count(parts: Sequence[_Values], bins: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The counts, followed by that of the values which are not finite, and the edges. No value is read on the host."""
    device = _device_of(parts[0])
    edges = _edges(parts, bins)
    counts = torch.zeros(bins + 1, dtype=torch.int64, device=device)
    for piece in _pieces(parts, device):
        places = torch.bucketize(piece, edges[1:-1], right=True).masked_fill_(~piece.isfinite(), bins)
        counts.index_add_(0, places, torch.ones_like(places))  # `bincount` would wait for the device.
    return counts, edges


def _edges(parts: Sequence[_Values], bins: int) -> torch.Tensor:
    device = _device_of(parts[0])
    low = torch.full((), torch.inf, dtype=torch.float64, device=device)
    high = -low
    for piece in _pieces(parts, device):
        low = low.minimum(piece.nan_to_num(torch.inf, torch.inf, torch.inf).min())
        high = high.maximum(piece.nan_to_num(-torch.inf, -torch.inf, -torch.inf).max())
    is_empty = low > high
    low = low.masked_fill(is_empty, 0)
    high = high.masked_fill(is_empty, 1)
    margin = (low.abs() * 1e-9).clamp(min=0.5) * (low == high)  # Beside a large constant, a half would vanish.
    low = (low - margin).nan_to_num()
    high = (high + margin).nan_to_num()
    # NumPy's arithmetic, but in halves if the span is not finite. So values that lie on an edge fall as they do there.
    scale = 1 + (high - low).isinf()
    starts = torch.arange(bins, dtype=torch.float64, device=device) * ((high / scale - low / scale) / bins)
    return torch.cat([(starts + low / scale) * scale, high[None]])


def _pieces(parts: Sequence[_Values], device: torch.device) -> Iterator[torch.Tensor]:
    """All the values, as flat float64 tensors of a bounded size. Flattening them first might copy them all."""
    most = _PIECE if device.type == "cpu" else _PIECE_ON_GPU
    for values in parts:
        size = _size_of(values)
        if size > most:
            rows = max(most * len(values) // size, 1)
            starts = range(0, len(values), rows)
            yield from _pieces([values[at] if rows == 1 else values[at : at + rows] for at in starts], device)
        elif size and isinstance(values, torch.Tensor):
            yield values.to(device, torch.float64).contiguous().view(-1)
        elif size:
            yield torch.from_numpy(np.array(values, np.float64, order="C").reshape(-1))


def _size_of(values: _Values) -> int:
    return values.numel() if isinstance(values, torch.Tensor) else values.size


def _device_of(values: _Values) -> torch.device:
    return values.device if isinstance(values, torch.Tensor) else torch.device("cpu")
