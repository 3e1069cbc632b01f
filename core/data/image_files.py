"""Images that are each a file, in a folder or a zip."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from milepost.core.data.file_labels import file_labels
from milepost.core.data.file_trees import FileTree
from milepost.core.data.images import ImageStore
from milepost.core.data.pixels import MAX_PIXELS, Shape
from milepost.core.errors import UsageError

# Pillow knows more, but for some it starts other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm")
_UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".tga", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm")


class ImageFiles(ImageStore):
    def __init__(self, tree: FileTree) -> None:
        self.path, self._tree = tree.path, tree
        self._names = [name for name in tree.names if name.lower().endswith(_SUFFIXES)]
        if not self._names:
            other = f" It has other files, such as {tree.names[0]!r}." if tree.names else ""
            raise UsageError(f"{self.path} holds no images ({', '.join(_SUFFIXES)}).{other}")
        self.labels = file_labels(tree, self._names)
        self.unread = [name for name in tree.names if name.lower().endswith(_UNREAD)]

    def __len__(self) -> int:
        return len(self._names)

    def pixels(self, index: int) -> NDArray[Any]:
        with self._opened(index) as image:
            return np.atleast_3d(_decoded(ImageOps.exif_transpose(image) or image))

    def shape_of(self, index: int) -> Shape:
        with self._opened(index) as image:
            return 1 if _is_grey(image) else 3, image.height, image.width

    def hash_into(self, digest: xxhash.xxh3_64) -> None:
        self._tree.hash_into(digest, self._names)

    @contextmanager
    def _opened(self, index: int) -> Iterator[Image.Image]:
        name = self._names[index]
        try:
            with self._tree.open(name) as file, Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it has {image.width}×{image.height} pixels, and the limit is {MAX_PIXELS:,}")
                yield image
        except Exception as error:  # Decoders raise errors of every type on damaged files.
            reason = "it is in no known image format" if isinstance(error, UnidentifiedImageError) else error
            raise UsageError(f"cannot read the image {self.path / name}: {reason}") from error


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _decoded(image: Image.Image) -> NDArray[Any]:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255.
        unit = np.asarray(image).astype(np.float32) / (1 if image.mode == "F" else 65535)
        if not ((unit >= 0) & (unit <= 1)).all():
            raise ValueError("its values are neither 16-bit nor in 0…1")
        return unit
    if image.has_transparency_data:
        return np.asarray(image.convert("RGBA"))
    return np.asarray(image.convert("L" if _is_grey(image) else "RGB"))
