"""A run's images, histograms and texts, in the form in which a page shows them."""

import io
from typing import NamedTuple

import numpy as np
from PIL.Image import Resampling

from milepost.analysis.pages.rendering import render
from milepost.analysis.reading.media import MediaItem
from milepost.analysis.reading.run import Run
from milepost.analysis.reading.summary import DAMAGE
from milepost.core.errors import UsageError
from milepost.core.store.media import Bins
from milepost.core.store.names import natural_order
from milepost.core.store.records import HISTOGRAM, IMAGE, TEXT

_MAX_CHARACTERS = 5000
_SMALL_PIXELS = 480
_NARROWEST_BAR = 0.005


class Picture(NamedTuple):
    content: bytes
    content_type: str


def read_media(run: Run) -> dict[str, list[MediaItem]]:
    """By name: images first, then texts, and then histograms, of which there may be one for each layer."""
    media = {name: [MediaItem(run._source, one) for one in series] for name, series in run._source.media().items()}
    return {name: media[name] for name in sorted(media, key=lambda name: media_order(name, media[name]))}


def media_order(name: str, items: list[MediaItem]) -> tuple[int, list[str | int]]:
    return (IMAGE, TEXT, HISTOGRAM).index(items[-1].kind), natural_order(name)


def text_of(item: MediaItem) -> str | None:
    """Its beginning, or None if it cannot be read."""
    try:
        text = str(item.load())
    except DAMAGE:
        return None
    if len(text) > _MAX_CHARACTERS:
        return f"{text[:_MAX_CHARACTERS]}… ({len(text) - _MAX_CHARACTERS:,} more characters)"
    return text


def picture_of(item: MediaItem, max_pixels: int | None = None) -> Picture:
    """An image or a histogram. An image is encoded anew, so that no stranger's file reaches a browser."""
    loaded = item.load()
    if isinstance(loaded, Bins):
        return Picture(_histogram_svg(loaded).encode(), "image/svg+xml")
    if isinstance(loaded, str):
        raise UsageError("a text has no picture")
    if max_pixels is not None:
        loaded.thumbnail((max_pixels, max_pixels))
    factor = _SMALL_PIXELS // max(loaded.size)
    if factor > 1:  # A browser would blur it.
        loaded = loaded.resize((loaded.width * factor, loaded.height * factor), Resampling.NEAREST)
    content = io.BytesIO()
    mode = "RGBA" if loaded.has_transparency_data else "RGB"
    loaded.convert(mode).save(content, "PNG", compress_level=1)
    return Picture(content.getvalue(), "image/png")


def _histogram_svg(bins: Bins) -> str:
    """Bars in a unit square. A bar is as high as its count, however wide its bin is."""
    bars = []
    if len(bins.counts) and bins.counts.max() > 0:
        # Halved, since the edges of finite values can be further apart than a float holds.
        edges = bins.edges / 2 - bins.edges[0] / 2
        if edges[-1] > 0:
            edges = edges / edges[-1]
        else:
            edges = np.linspace(0, 1, len(edges))
        widths = np.maximum(np.diff(edges), _NARROWEST_BAR)
        heights = np.maximum(bins.counts / bins.counts.max(), 0.015)  # A lone outlier must show.
        bars = np.c_[edges[:-1], widths, heights][bins.counts > 0].round(4).tolist()
    return render("histogram.svg", bins=bins, bars=bars)
