"""What all media have in common, and the simplest of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from milepost.core.errors import UsageError
from milepost.core.store.plain_data.redaction import redact
from milepost.core.store.records import TEXT

MAX_CAPTION = 10_000
MAX_TEXT_BYTES = 16 * 2**20


class Medium(ABC):
    """It copies its data when it is made, and never changes. All slow work is left to `encode`."""

    kind: str
    caption: str | None = None

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that its copy takes."""

    @abstractmethod
    def encode(self) -> bytes:
        """The file to store. Any thread may call this."""

    def __repr__(self) -> str:
        return f"<milepost.{type(self).__name__}>"


class Encoded(Medium):
    """One whose file is ready, such as one that was read back from a run."""

    def __init__(self, kind: str, content: bytes, caption: str | None) -> None:
        self.kind = kind
        self.caption = caption
        self._content = content

    @property
    def nbytes(self) -> int:
        return len(self._content)

    def encode(self) -> bytes:
        return self._content


class Text(Encoded):
    """A text to log, such as a model's answer.

    Args:
        text: It is stored without unmistakable secrets, and is never shown as HTML.
        caption: A text to show with it.
    """

    def __init__(self, text: str, caption: str | None = None) -> None:
        if not isinstance(text, str):
            raise UsageError(f"milepost.Text takes a str, not a {type(text).__name__}")
        content = redact(text).encode(errors="backslashreplace")  # A tokenizer may leave half a surrogate pair.
        if len(content) > MAX_TEXT_BYTES:
            raise UsageError(
                f"milepost.Text takes up to {MAX_TEXT_BYTES >> 20} MiB, and this has {len(content):,} bytes. "
                "Store it with run.add_artifact"
            )
        super().__init__(TEXT, content, checked_caption(caption))


def checked_caption(caption: object) -> str | None:
    """A label or a score will do as well as a text."""
    if caption is None:
        return None
    text = redact(str(caption)).encode(errors="backslashreplace").decode()
    if len(text) > MAX_CAPTION:
        raise UsageError(f"a caption has up to {MAX_CAPTION:,} characters, not {len(text):,}. Log it as milepost.Text")
    return text


def media_in(value: Any) -> list[Medium]:
    """Those that a logged value stands for: itself, or the items of a list of media."""
    if isinstance(value, Medium):
        return [value]
    if isinstance(value, list | tuple) and all(isinstance(item, Medium) for item in value):
        return list(value)
    return []


def split_media(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, list[Medium]]]:
    """The values that are no media, and those that are."""
    others = {}
    media = {}
    for name, value in values.items():
        found = media_in(value)
        if found:
            media[name] = found
        else:
            others[name] = value
    return others, media


def gather_into(gathered: dict[str, Any], values: Mapping[str, Any]) -> None:
    """As `update`, but the media of one name add up to a list."""
    for name, value in values.items():
        media = media_in(value)
        if media:
            gathered[name] = media_in(gathered.get(name)) + media
        else:
            gathered[name] = value
