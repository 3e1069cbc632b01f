"""A histogram to log: counting values where they are, without waiting for a GPU."""

from collections.abc import Iterator, Sequence, ValuesView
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
_MAX_COPIED = 2**26  # More values are counted at once, since a copy of them would take too much memory.
_PIECE = 2**18  # So many are counted at a time, which then stay in the processor's cache.
_PIECE_ON_GPU = 2**22  # There each piece costs a dozen launches, and some 40 bytes a value.

_Values = torch.Tensor | np.ndarray


class Histogram(Medium):
    """A histogram to log. NaN and infinities lie in no bin, and are counted apart.

    Args:
        values: A tensor, an array, a list of numbers, or several tensors such as `model.parameters()`.
        bins: The number of bins. They have one width, as in `numpy.histogram`.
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
        self._counted: list[HostCopy] = []  # or these are the counts and the edges.
        parts = _parts_of(values)
        device = _accelerator_of(parts)
        if device is not None:
            self._counted = [HostCopy(result) for result in _count_on_device(parts, self._bins, device)]
        elif sum(map(_size_of, parts)) > _MAX_COPIED:
            self._counted = [HostCopy(result) for result in _count_on_host(parts, self._bins)]
        else:
            self._values = [HostCopy(part) for part in parts]

    @classmethod
    def from_counts(cls, counts: Any, edges: Any) -> Self:
        """A histogram that is counted already. There is one more of the `edges` than of the `counts`."""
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
            counts, edges = _count_on_host([copy.wait() for copy in self._values], self._bins)
        return encode_bins(Bins(counts[:-1], edges, int(counts[-1])))


def _parts_of(values: Any) -> list[_Values]:
    """Several tensors, such as the parameters of a module, stay apart: joining them would copy them all."""
    if isinstance(values, Iterator | ValuesView):
        values = list(values)
    is_several = isinstance(values, list | tuple) and values and all(isinstance(one, _Values) for one in values)
    if not is_several:
        values = [values]
    parts = []
    for one in values:
        part = real_numbers(one, "milepost.Histogram")
        if isinstance(part, torch.Tensor) and part.is_mps:  # MPS has no float64.
            part = part.cpu()
        parts.append(part)
    return parts


def _count_on_host(parts: Sequence[_Values], bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The counts, followed by that of the values which are not finite, and the edges.

    Not by torch: a second thread would get a pool of workers of its own, which then competes with training.
    """
    low = np.float64(np.inf)
    high = -low
    for piece in _host_pieces(parts):
        finite = piece[np.isfinite(piece)]
        low = finite.min(initial=low)
        high = finite.max(initial=high)
    with np.errstate(all="ignore"):
        edges = _edges(np, low, high, np.arange(bins + 1.0))
    counts = np.zeros(bins, np.int64)
    for piece in _host_pieces(parts):
        counts += np.histogram(piece, edges)[0]
    return np.append(counts, sum(map(_size_of, parts)) - counts.sum()), edges


def _count_on_device(parts: Sequence[_Values], bins: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """As `_count_on_host`. No value is read on the host."""
    low = torch.full((), torch.inf, dtype=torch.float64, device=device)
    high = -low
    for piece in _device_pieces(parts, device):
        low = low.minimum(piece.nan_to_num(torch.inf, torch.inf, torch.inf).min())
        high = high.maximum(piece.nan_to_num(-torch.inf, -torch.inf, -torch.inf).max())
    edges = _edges(torch, low, high, torch.arange(bins + 1, dtype=torch.float64, device=device))
    counts = torch.zeros(bins + 1, dtype=torch.int64, device=device)
    for piece in _device_pieces(parts, device):
        places = torch.bucketize(piece, edges[1:-1], right=True).masked_fill_(~piece.isfinite(), bins)
        counts.index_add_(0, places, torch.ones_like(places))  # `bincount` would wait for the device.
    return counts, edges


def _edges(library: Any, low: Any, high: Any, numbers: Any) -> Any:
    """By NumPy or by torch, from the lowest and the highest finite value. `numbers` counts the edges from 0."""
    bins = len(numbers) - 1
    is_empty = low > high
    low = library.where(is_empty, 0.0, low)
    high = library.where(is_empty, 1.0, high)
    margin = (abs(low) * 1e-9).clip(min=0.5) * (low == high)  # Beside a large constant, a half would vanish.
    low = library.nan_to_num(low - margin)
    high = library.nan_to_num(high + margin)
    # NumPy's arithmetic, but in halves if the span is not finite. So values that lie on an edge fall as they do there.
    scale = 1 + library.isinf(high - low)
    edges = (numbers * ((high / scale - low / scale) / bins) + low / scale) * scale
    return library.where(numbers < bins, library.minimum(edges, high), high)


def _host_pieces(parts: Sequence[_Values]) -> Iterator[np.ndarray]:
    for piece in _pieces(parts, _PIECE):
        if isinstance(piece, torch.Tensor):
            piece = piece.to("cpu", torch.float64).numpy()
        yield piece.astype(np.float64, copy=False).ravel()


def _device_pieces(parts: Sequence[_Values], device: torch.device) -> Iterator[torch.Tensor]:
    for piece in _pieces(parts, _PIECE_ON_GPU):
        if isinstance(piece, np.ndarray):
            piece = torch.from_numpy(np.array(piece, np.float64))
        yield piece.to(device, torch.float64).contiguous().view(-1)


def _pieces(parts: Sequence[_Values], most: int) -> Iterator[_Values]:
    """All the values, in views of a bounded size. Flattening them first might copy them all."""
    for values in parts:
        size = _size_of(values)
        if size > most:
            rows = max(most * len(values) // size, 1)
            if rows == 1:  # A row may still be too large, and is then cut along its own first dimension.
                views = [values[at] for at in range(len(values))]
            else:
                views = [values[at : at + rows] for at in range(0, len(values), rows)]
            yield from _pieces(views, most)
        elif size:
            yield values


def _size_of(values: _Values) -> int:
    return values.numel() if isinstance(values, torch.Tensor) else values.size


def _accelerator_of(parts: Sequence[_Values]) -> torch.device | None:
    return next((one.device for one in parts if isinstance(one, torch.Tensor) and not one.is_cpu), None)
