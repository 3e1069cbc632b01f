"""`wandb.init(sync_tensorboard=True)`: what a script gives to a `SummaryWriter` is logged too."""

import importlib
import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import PIL.Image

from milepost.adapters.wandb.unsupported import omissions, say_unsupported
from milepost.core.media.histogram import Histogram
from milepost.core.media.image import Image
from milepost.core.media.medium import Text

_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_TEXT_ENDING = "/text_summary"


class BoardSync:
    """Every `add_…` of both libraries ends in `FileWriter.add_summary`. `log` gets a name, a value and its step."""

    def __init__(self, log: Callable[[str, Any, int], None]) -> None:
        self._log = log
        self._undo: list[Callable[[], None]] = []
        self._first_folders: dict[str, str] = {}  # By tag.

    def start(self) -> None:
        for module in _WRITERS:
            with suppress(ImportError):
                self._listen_to(importlib.import_module(module).FileWriter)

    def stop(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _listen_to(self, writer_class: Any) -> None:
        original = writer_class.add_summary

        def add_summary(writer: Any, summary: Any, global_step: Any = None, walltime: float | None = None) -> None:
            original(writer, summary, global_step, walltime)
            for entry in summary.value:
                with omissions.storing(repr(entry.tag)):
                    value = _value_of(entry)
                    if value is not None:
                        self._log(self._name_of(entry.tag, writer.get_logdir()), value, int(global_step or 0))

        writer_class.add_summary = add_summary
        self._undo.append(partial(setattr, writer_class, "add_summary", original))

    def _name_of(self, tag: str, folder: str) -> str:
        """Writers that share a tag, as those of `add_scalars` do, are told apart by their folders."""
        name = tag.removesuffix(_TEXT_ENDING)
        own = os.path.basename(os.path.normpath(folder))
        is_of_group = own.startswith(f"{tag.replace('/', '_')}_")
        if is_of_group or self._first_folders.setdefault(tag, folder) != folder:
            return f"{own}/{name}"
        return name


def _value_of(entry: Any) -> Any:
    kind = entry.WhichOneof("value")
    plugin = entry.metadata.plugin_data.plugin_name
    if kind == "simple_value":
        return entry.simple_value
    if plugin == "scalars":  # With `new_style=True`.
        return [*entry.tensor.float_val, *entry.tensor.double_val][0]
    if plugin == "text":
        return Text(entry.tensor.string_val[0].decode(errors="replace"))
    if kind == "histo":  # Each limit is a right edge, and the first bin is empty.
        return Histogram.from_counts(entry.histo.bucket[1:], list(entry.histo.bucket_limit))
    if kind == "image" and not entry.image.encoded_image_string.startswith(b"GIF"):
        return Image(PIL.Image.open(io.BytesIO(entry.image.encoded_image_string)))
    say_unsupported(f"sync_tensorboard for {plugin or 'video and audio'}")
    return None
