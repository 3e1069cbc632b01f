"""One image, histogram or text of a run, as a reader sees it."""

import io
from typing import TYPE_CHECKING

from milepost.core.errors import DamageError
from milepost.core.store.media import Bins, decode_bins
from milepost.core.store.records import HISTOGRAM, IMAGE, TEXT, Artifact
from milepost.core.store.source import RunSource

if TYPE_CHECKING:
    import PIL.Image


class MediaItem:
    """A logged image, histogram or text. Its content is read when it is asked for.

    Attributes:
        step: The step at which it was logged.
        kind: "image", "histogram" or "text".
        caption: Its caption. A picture that was stored with `add_artifact` has its file's name, and no `time`.
    """

    __slots__ = ("_artifact", "_source")

    def __init__(self, source: RunSource, artifact: Artifact) -> None:
        self._source = source
        self._artifact = artifact

    def __repr__(self) -> str:
        return f"MediaItem({self.kind}, step={self.step})"

    @property
    def step(self) -> int:
        return self._artifact.drawn_at

    @property
    def kind(self) -> str:
        return kind_shown(self._artifact)

    @property
    def caption(self) -> str | None:
        if self._artifact.is_medium:
            return self._artifact.caption
        return self._artifact.name

    @property
    def time(self) -> float | None:
        """When it was logged, in seconds since the epoch."""
        return self._artifact.logged_at if self._artifact.is_medium else None

    @property
    def digest(self) -> str:
        """The MD5 of what `read` gives. It is empty in a run of stock Sacred."""
        return self._artifact.digest

    def read(self) -> bytes:
        """The stored file: PNG, JSON or UTF-8. A picture from `add_artifact` may also be a JPEG."""
        return self._source.read_artifact(self._artifact)

    def load(self) -> "PIL.Image.Image | Bins | str":
        """A PIL image; a histogram with `counts`, `edges` and the number of `non_finite` values; or a `str`."""
        where = f"the {self.kind} {self._artifact.name!r} at step {self.step} of run {self._source.name!r}"
        if self.kind == TEXT:
            return self.read().decode(errors="replace")
        if self.kind == HISTOGRAM:
            return decode_bins(self.read(), where)
        return _decode_image(self.read(), where)


def kind_shown(artifact: Artifact) -> str:
    return artifact.kind if artifact.is_medium else IMAGE


def _decode_image(content: bytes, where: str) -> "PIL.Image.Image":
    import PIL.Image

    try:
        # The run may be a stranger's, and some of Pillow's other formats start programs.
        image = PIL.Image.open(io.BytesIO(content), formats=("PNG", "JPEG"))
        image.load()
    except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError):
        raise DamageError(f"{where} cannot be read as PNG or JPEG") from None
    return image
