"""An image to log: from what a user has, to a PNG file."""

import io
import math
import os
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from torch.compiler import is_dynamo_compiling

from milepost.core.errors import NotFoundError, UsageError
from milepost.core.media.host_copy import HostCopy, outside_graph, real_numbers
from milepost.core.media.medium import Medium, checked_caption
from milepost.core.store.files import local_path
from milepost.core.store.records import IMAGE

MAX_PIXELS = 8192 * 8192  # Pillow takes a file with a third more for an attack, and warns whoever opens it.
_CHANNELS = (1, 3, 4)
_GAP_PIXELS = 2
_GAP_GREY = 64
_OVERSHOOT = 0.1  # How far values may pass a usual range, as a share of their own. A sampler's often do.
_DARKEST_PEAK = 16  # Values that all stay below this, as the classes of a mask do, are not meant as 0 to 255.

Range = tuple[float, float]


class _Batch(NamedTuple):
    """Pictures of one size, which share their range of values."""

    values: HostCopy
    shape: tuple[int, int, int, int]  # Pictures, height, width and channels.
    channels_first: bool
    value_range: Range | None

    def pixels(self) -> np.ndarray:
        count, height, width, channels = self.shape
        pixels = _as_bytes(self.values.wait(), self.value_range)
        if self.channels_first:
            return pixels.reshape(count, channels, height, width).transpose(0, 2, 3, 1)
        return pixels.reshape(self.shape)


class Image(Medium):
    """A picture to log.

    Args:
        data: A tensor or an array (HW, CHW or HWC, with 1, 3 or 4 channels), a PIL image, an image file's path or a
            matplotlib figure. A batch or a list of them becomes one grid.
        caption: A text to show with it.
        value_range: The values of black and of white. By default the values themselves tell.
    """

    kind = IMAGE

    def __init__(self, data: Any, caption: str | None = None, *, value_range: Range | None = None) -> None:
        if is_dynamo_compiling():
            outside_graph(Image.__init__, self, data, caption, value_range=value_range)
            return
        self.caption = checked_caption(caption)
        self._batches: list[_Batch] = list(_batches_in(data, _checked_range(value_range)))
        if not self._batches:
            raise UsageError("milepost.Image got an empty list")
        _require_small(math.prod(_Grid.of(self._batches).size))

    @property
    def nbytes(self) -> int:
        return sum(batch.values.nbytes for batch in self._batches)

    def encode(self) -> bytes:
        grid = _Grid.of(self._batches)
        channels = max(batch.shape[-1] for batch in self._batches)
        canvas = np.full((*grid.size, channels), _GAP_GREY, np.uint8)
        canvas[..., 3:] = 255
        tiles = (tile for batch in self._batches for tile in batch.pixels())
        for number, tile in enumerate(tiles):
            top, left = grid.corner(number)
            height, width, own_channels = tile.shape
            canvas[top : top + height, left : left + width, : max(own_channels, 3)] = tile
        if channels == 1:
            canvas = canvas[..., 0]
        file = io.BytesIO()
        # The default level takes three times as long, for files that are a few percent smaller.
        PIL.Image.fromarray(canvas).save(file, "PNG", compress_level=3)
        return file.getvalue()


class _Grid(NamedTuple):
    """About as many rows as columns, of cells that fit the largest picture and a gap."""

    rows: int
    columns: int
    down: int
    across: int

    @classmethod
    def of(cls, batches: Sequence[_Batch]) -> "_Grid":
        counts, heights, widths, _ = zip(*(batch.shape for batch in batches), strict=True)
        columns = math.ceil(math.sqrt(sum(counts)))
        return cls(math.ceil(sum(counts) / columns), columns, max(heights) + _GAP_PIXELS, max(widths) + _GAP_PIXELS)

    @property
    def size(self) -> tuple[int, int]:
        return self.rows * self.down - _GAP_PIXELS, self.columns * self.across - _GAP_PIXELS

    def corner(self, number: int) -> tuple[int, int]:
        row, column = divmod(number, self.columns)
        return row * self.down, column * self.across


def is_picture(value: Any) -> bool:
    """Whether it is a PIL image, or a figure of matplotlib or of a library that is built on it."""
    if isinstance(value, PIL.Image.Image):
        return True
    return hasattr(value, "savefig") or hasattr(getattr(value, "figure", None), "savefig")


def _batches_in(data: Any, value_range: Range | None) -> Iterator[_Batch]:
    if isinstance(data, Image):
        yield from data._batches
    elif isinstance(data, list | tuple | Iterator) and not _holds_numbers(data):
        for item in data:
            yield from _batches_in(item, value_range)
    elif isinstance(data, str | os.PathLike):
        yield _batch_of(_read_file(data), value_range)
    elif isinstance(data, PIL.Image.Image):
        yield _batch_of(_array_of(data), value_range)
    elif is_picture(data):
        figure = data if hasattr(data, "savefig") else data.figure
        yield _batch_of(_draw(figure), None)
    else:
        yield _batch_of(real_numbers(data, "milepost.Image"), value_range)


def _holds_numbers(nested: Any) -> bool:
    while isinstance(nested, list | tuple) and nested:
        nested = nested[0]
    return isinstance(nested, Real)


def _batch_of(values: torch.Tensor | np.ndarray, value_range: Range | None) -> _Batch:
    shape, channels_first = _layout(tuple(values.shape), is_tensor=isinstance(values, torch.Tensor))
    _require_small(math.prod(shape[:3]))  # Before the copy, which might not fit in memory.
    return _Batch(HostCopy(values), shape, channels_first, value_range)


def _layout(shape: tuple[int, ...], *, is_tensor: bool) -> tuple[tuple[int, int, int, int], bool]:
    """The shape as NHWC, and whether the channels come first. If both could be, they do in a tensor."""
    if len(shape) == 2 and all(shape):
        return (1, shape[0], shape[1], 1), False
    if len(shape) in (3, 4) and all(shape):
        count, first, middle, last = (1, *shape)[-4:]
        if first in _CHANNELS and (is_tensor or last not in _CHANNELS):
            return (count, middle, last, first), True
        if last in _CHANNELS:
            return (count, first, middle, last), False
        if len(shape) == 3:
            return (first, middle, last, 1), False
    raise UsageError(
        f"milepost.Image cannot take the shape {shape}. It takes HW, CHW or HWC with 1, 3 or 4 channels, "
        "or a batch of those"
    )


def _require_small(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise UsageError(f"milepost.Image takes up to {MAX_PIXELS:,} pixels, not {pixels:,}. Log fewer or smaller ones")


def _checked_range(value_range: Any) -> Range | None:
    if value_range is None:
        return None
    try:
        black, white = map(float, value_range)
    except (TypeError, ValueError):
        black, white = math.nan, math.nan
    if not -math.inf < black < white < math.inf:
        raise UsageError(f"value_range is the values of black and of white, such as (-1, 1), not {value_range!r:.80}")
    return black, white


def _read_file(given: str | os.PathLike[str]) -> np.ndarray:
    path = local_path(given, "the file of a milepost.Image")
    if not os.path.isfile(path):
        raise NotFoundError(f"milepost.Image takes a text for a path, and there is no file {path!s:.200}")
    try:
        with PIL.Image.open(path) as picture:
            _require_small(picture.width * picture.height)
            return _array_of(PIL.ImageOps.exif_transpose(picture))
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise UsageError(f"milepost.Image cannot read {path}: {error}") from None


def _draw(figure: Any) -> np.ndarray:
    """Now and on this thread: the caller is about to change the figure, and matplotlib is not safe across threads."""
    file = io.BytesIO()
    figure.savefig(file, format="png", pil_kwargs={"compress_level": 0})
    with PIL.Image.open(file) as picture:
        return _array_of(picture)


def _array_of(picture: PIL.Image.Image) -> np.ndarray:
    if picture.mode == "La":  # Pillow converts this only to its twin.
        picture = picture.convert("LA")
    if picture.mode.startswith(("I", "F")):  # More than 8 bits, which `convert` would cut off at 255.
        return np.asarray(picture)
    if picture.has_transparency_data:
        return np.asarray(picture.convert("RGBA"))
    if picture.mode in ("1", "L"):
        return np.asarray(picture.convert("L"))
    return np.asarray(picture.convert("RGB"))


def _as_bytes(values: np.ndarray, value_range: Range | None) -> np.ndarray:
    """From 0 for black to 255 for white. NaN is black."""
    if values.dtype == np.uint8 and value_range is None:
        return values
    black, white = value_range or _likely_range(values)
    with np.errstate(all="ignore"):  # The script's own settings must not matter, and infinities are clipped.
        scaled = values.astype(np.result_type(values.dtype, np.float32))
        scaled /= 2  # In halves, since the span of finite values may not be finite.
        scaled -= black / 2
        scaled /= white / 2 - black / 2
        scaled *= 255
        return np.fmax(scaled, 0, out=scaled).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _likely_range(values: np.ndarray) -> Range:
    """The first usual range that holds the values, or else their own."""
    finite = np.isfinite(values)
    if not finite.all():
        values = values[finite]
    if not values.size:
        return 0, 1
    low = float(values.min())
    high = float(values.max())
    usual: list[Range] = [(0, 1), (-1, 1)]
    if high >= _DARKEST_PEAK:
        usual.append((0, 255))
    slack = (high * _OVERSHOOT - low * _OVERSHOOT) * (values.dtype.kind == "f")
    for black, white in usual:
        if black - slack <= low and high <= white + slack:
            return black, white
    if low == high:
        return min(low, 0), max(high, 0)
    return low, high
