"""Images that are each a file, in a folder or a zip."""

import posixpath
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from milepost.core.data.file_labels import file_labels
from milepost.core.data.file_trees import FileTree
from milepost.core.data.images import ImageStore
from milepost.core.data.pixels import MAX_PIXELS, Shape
from milepost.core.errors import UsageError

# These are taken at their word, so that a million photos are not opened at every launch. Pillow judges all others.
# Runs of Milepost 0.1.0 were trained on exactly these files, and need this list as it is to resume.
_USUAL = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm")
_BEYOND_PILLOW = (".heic", ".heif", ".avif", ".jxl", ".exr", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm")
_SURE_SIGNATURES = ("PNG", "JPEG", "MPO", "WEBP", "GIF", "AVIF", "JPEG2000")
# For EPS, which an IPTC file may hold too, Pillow starts Ghostscript. Of MPEG it reads only the size.
_NEVER_DECODED = ("EPS", "IPTC", "MPEG")


def open_image_files(tree: FileTree, trained_on: str | None = None) -> "ImageFiles":
    """Every image in `tree`; but only those with a usual suffix, if they alone have the fingerprint `trained_on`."""
    images, unread = _find_images(tree)
    if not images:
        problem = f"{tree.path} holds no images that Pillow reads."
        if tree.names:
            problem += f" It has other files, such as {(unread or tree.names)[0]!r}."
        raise UsageError(problem)
    usual = [name for name in images if name.lower().endswith(_USUAL)]
    if trained_on is not None and 0 < len(usual) < len(images):
        with suppress(UsageError):
            earlier = ImageFiles(tree, usual, unread, left_out=sorted(set(images) - set(usual)))
            if earlier.fingerprint() == trained_on:
                return earlier
    return ImageFiles(tree, images, unread, left_out=[])


class ImageFiles(ImageStore):
    def __init__(self, tree: FileTree, images: list[str], unread: list[str], left_out: list[str]) -> None:
        self.path = tree.path
        self.labels = file_labels(tree, images)
        self.unread = unread
        self.left_out = left_out
        self._tree = tree
        self._names = images

    def __len__(self) -> int:
        return len(self._names)

    def pixels(self, index: int) -> NDArray[Any]:
        with self._opened(index) as image:
            return np.atleast_3d(_decoded(ImageOps.exif_transpose(image) or image))

    def shape_of(self, index: int) -> Shape:
        with self._opened(index) as image:
            channels = 1 if _is_grey(image) else 3
            return channels, image.height, image.width

    def hash_into(self, digest: xxhash.xxh3_64) -> None:
        self._tree.hash_into(digest, self._names)

    def files(self) -> Iterable[Path]:
        return self._tree.files(self._names)

    @contextmanager
    def _opened(self, index: int) -> Iterator[Image.Image]:
        name = self._names[index]
        try:
            with self._tree.open(name) as file, _decodable(file) as image:
                yield image
        except Exception as error:  # Decoders raise errors of every type on damaged files.
            reason = str(error)
            if isinstance(error, UnidentifiedImageError):
                reason = "it is in no known image format"
            raise UsageError(f"cannot read the image {self.path / name}: {reason}") from error


class _RefusedImageError(ValueError):
    """Pillow knows this file for an image, but it is not to be decoded."""


def _decodable(file: IO[bytes]) -> Image.Image:
    """The image, of which only the header has been read."""
    image = Image.open(file)
    if image.format in _NEVER_DECODED or isinstance(image, ImageFile.StubImageFile):
        raise _RefusedImageError(f"Pillow needs another program to decode {image.format}")
    if image.width * image.height > MAX_PIXELS:
        raise _RefusedImageError(f"it has {image.width}×{image.height} pixels, and the limit is {MAX_PIXELS:,}")
    return image


def _find_images(tree: FileTree) -> tuple[list[str], list[str]]:
    """The images that can be read, and the files that look like images but cannot."""
    formats = {suffix: name for suffix, name in Image.registered_extensions().items() if name in Image.OPEN}
    images = []
    unread = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Each plugin may remark on a file that is none of its own.
        for name in tree.names:
            suffix = posixpath.splitext(name)[1].lower()
            try:
                if suffix not in _USUAL:
                    _try_reading(tree, name, formats.get(suffix))
                images.append(name)
            except (_RefusedImageError, Image.DecompressionBombError):
                unread.append(name)
            except Exception:  # Decoders raise errors of every type on foreign bytes.
                if suffix in formats or suffix in _BEYOND_PILLOW:
                    unread.append(name)
    return images, unread


def _try_reading(tree: FileTree, name: str, format_by_suffix: str | None) -> None:
    with tree.open(name) as file, _decodable(file) as image:
        # Some formats have so short a signature that a caption or an array of labels can pass for one.
        if image.format not in (format_by_suffix, *_SURE_SIGNATURES):
            image.load()


def _is_grey(image: Image.Image) -> bool:
    return image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _decoded(image: Image.Image) -> NDArray[Any]:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255.
        white = 1 if image.mode == "F" else 65535
        unit = np.asarray(image).astype(np.float32) / white
        if not ((unit >= 0) & (unit <= 1)).all():
            raise ValueError("its values are neither 16-bit nor in 0…1")
        return unit
    if image.has_transparency_data:
        return np.asarray(image.convert("RGBA"))
    if _is_grey(image):
        return np.asarray(image.convert("L"))
    return np.asarray(image.convert("RGB"))
