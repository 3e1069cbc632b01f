"""Bringing an image to the channels, size and range that a network takes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from milepost.core.errors import UsageError

Shape = tuple[int, int, int]  # Channels, height, width.

MAX_PIXELS = 80_000_000  # Of one image. A small file can claim any size, and decoding it would take the memory.


def fit(pixels: NDArray[Any], shape: Shape) -> NDArray[np.float32]:
    """Float32 of `shape` in −1…1, from height × width × channels as uint8 or in 0…1. The centre is kept."""
    channels, height, width = shape
    if pixels.shape[2] in (2, 4) and pixels.shape[2] != channels:
        pixels = _on_white(pixels)
    if pixels.shape[:2] != (height, width):
        pixels = np.stack([_resized(plane, height, width) for plane in pixels.transpose(2, 0, 1)], axis=2)
    planes = _unit(pixels).transpose(2, 0, 1)
    if (len(planes), channels) == (3, 1):
        planes = (0.299 * planes[0] + 0.587 * planes[1] + 0.114 * planes[2])[None]  # ITU-R BT.601, as in Pillow.
    elif (len(planes), channels) == (1, 3):
        planes = planes.repeat(3, axis=0)
    elif len(planes) != channels:
        raise UsageError(
            f"these images can be given 1 or 3 channels, but model.net.img_channels is {channels}",
            keys=["model.net.img_channels"],
        )
    return np.ascontiguousarray(planes.clip(0, 1) * 2 - 1, dtype=np.float32)


def _unit(pixels: NDArray[Any]) -> NDArray[Any]:
    if pixels.dtype == np.uint8:
        return pixels.astype(np.float32) / 255
    return pixels


def _on_white(pixels: NDArray[Any]) -> NDArray[Any]:
    """The colour of a transparent pixel is arbitrary, so the last channel cannot just be dropped."""
    pixels = _unit(pixels)
    colour = pixels[..., :-1]
    alpha = pixels[..., -1:]
    return colour * alpha + (1 - alpha)


def _resized(plane: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    rows, columns = plane.shape
    kept_rows = max(1, min(rows, columns * height // width))
    kept_columns = max(1, min(columns, rows * width // height))
    top = (rows - kept_rows) // 2
    left = (columns - kept_columns) // 2
    centre = Image.fromarray(np.ascontiguousarray(plane[top : top + kept_rows, left : left + kept_columns]))
    return np.asarray(centre.resize((width, height), Image.Resampling.LANCZOS))
