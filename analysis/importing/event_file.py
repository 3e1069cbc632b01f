"""Reading one of TensorBoard's event files, without TensorFlow or torch. TensorBoard is imported on use."""

import io
import json
import math
import re
import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import PIL.Image

from milepost.core.notices import logger
from milepost.core.store.files import writing
from milepost.core.store.media import Bins, encode_bins
from milepost.core.store.plain_data.redaction import redact
from milepost.core.store.records import HISTOGRAM, IMAGE, TEXT

SCALAR = "scalar"
_HEADER = struct.Struct("<QI")  # An event's length, and a checksum of that. One of the event follows it.
_LAST_SECOND = 2e11
_PNG = b"\x89PNG"
_HOST = re.compile(r"tfevents\.\d+\.(.+?)(?:\.\d+\.\d+(?:\.v2)?)?$")


class Tag(NamedTuple):
    name: str
    kind: str  # SCALAR, or a kind of media.


class Column(NamedTuple):
    """A tag's entries in the order they were written. A medium's value is its number in the `Spool`."""

    places: array  # Of its events in the file.
    steps: array
    times: array
    values: array


class Spool:
    """Keeps media in a file until their run is written, since they may not fit in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._ends = [0]

    def add(self, content: bytes) -> int:
        with writing("the copy of the logs' media"):
            self._file.seek(self._ends[-1])
            self._ends.append(self._ends[-1] + self._file.write(content))
        return len(self._ends) - 2

    def read(self, number: int) -> bytes:
        self._file.seek(self._ends[number])
        return self._file.read(self._ends[number + 1] - self._ends[number])


class EventFile:
    """All that a run can hold of the file at `path`. What is damaged is named in a warning, and left out."""

    def __init__(self, path: Path, spool: Spool) -> None:
        self.path = path
        self.opened = math.inf  # The time of its first event, which a writer makes as it starts.
        self.columns: dict[Tag, Column] = defaultdict(lambda: Column(array("q"), array("q"), array("d"), array("d")))
        self.purges: dict[int, int] = {}  # By the place of its event, the first step that a restart declared void.
        self.hparams: dict[str, Any] = {}
        self.left_out: Counter[str] = Counter()  # By TensorBoard's word for them.
        self._spool = spool
        self._plugins: dict[str, str] = {}  # TensorFlow 1 names a tag's plugin only the first time.
        for place, event in enumerate(_events(path)):
            when = event.wall_time if 0 <= event.wall_time <= _LAST_SECOND else 0.0
            if not place:
                self.opened = when
            if event.session_log.status == event.session_log.START:
                self.purges[place] = event.step
            for value in event.summary.value:
                self._add(value, place, event.step, when)

    @property
    def host(self) -> dict[str, str]:
        match = _HOST.search(self.path.name)
        return {} if match is None else {"hostname": match[1]}

    def _add(self, value: Any, place: int, step: int, when: float) -> None:
        try:
            entries = list(self._entries(value))
        except Exception:  # TensorBoard, protobuf, NumPy and Pillow each fail in ways of their own.
            self.left_out["malformed values"] += 1
            return
        for tag, content in entries:
            column = self.columns[tag]
            column.places.append(place)
            column.steps.append(step)
            column.times.append(when)
            column.values.append(self._spool.add(content) if isinstance(content, bytes) else content)

    def _entries(self, value: Any) -> Iterator[tuple[Tag, float | bytes]]:
        name = value.tag
        if isinstance(name, bytes):  # protobuf's way to give text that is not UTF-8.
            name = name.decode(errors="replace")
        if value.HasField("simple_value"):  # As most are. To migrate it would take ten times as long.
            if not (name == "hp_metric" and value.simple_value == -1):  # Lightning's placeholder.
                yield Tag(name, SCALAR), value.simple_value
            return
        from tensorboard.data_compat import migrate_value
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
        from tensorboard.util.tensor_util import make_ndarray

        value = migrate_value(value)
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(name, "scalars")
        self._plugins[name] = plugin
        if plugin == "scalars":
            yield Tag(name, SCALAR), float(make_ndarray(value.tensor).item())
        elif plugin == "histograms":
            yield Tag(name, HISTOGRAM), _histogram(make_ndarray(value.tensor))
        elif plugin == "text":
            text = _text(make_ndarray(value.tensor))
            self._note_arguments(name, text)
            yield Tag(name.removesuffix("/text_summary"), TEXT), redact(text).encode()
        elif plugin == "images":
            for content in value.tensor.string_val[2:]:  # After the width and the height.
                if content.startswith(b"GIF"):
                    self.left_out["video"] += 1
                else:
                    yield Tag(name, IMAGE), _as_png(content)
        elif plugin == "hparams":
            start = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info
            self.hparams.update({key: _setting(start.hparams[key]) for key in sorted(start.hparams)})
        else:
            self.left_out[plugin] += 1

    def _note_arguments(self, name: str, text: str) -> None:
        """Transformers writes its settings as a text."""
        if name == "args/text_summary":
            with suppress(ValueError, RecursionError):
                arguments = json.loads(text)
                if isinstance(arguments, dict):
                    self.hparams.update(arguments)


def _events(path: Path) -> Iterator[Any]:
    """TensorBoard's own loaders stop at the first damage, and without a word."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    size = path.stat().st_size  # A live writer may add more.
    position = 0
    skipped = 0
    fault = "is cut short"
    with open(path, "rb") as file:
        while position + _HEADER.size <= size:
            header = file.read(_HEADER.size)
            length, checksum = _HEADER.unpack(header)
            if masked_crc32c(header[:8]) != checksum:  # Then nothing says where the next event begins.
                fault = "is damaged"
                break
            end = position + _HEADER.size + length + 4
            if end > size:
                break
            position = end
            content = file.read(length)
            if masked_crc32c(content) != int.from_bytes(file.read(4), "little"):
                skipped += 1
                continue
            try:
                event = Event.FromString(content)
            except Exception:  # protobuf's own error, which TensorBoard does not export.
                skipped += 1
            else:
                yield event
    if position < size:
        logger.warning(f"{path} {fault}: its last {size - position:,} of {size:,} bytes cannot be read")
    if skipped:
        logger.warning(f"{path} is damaged: {skipped:,} of its events cannot be read")


def _histogram(buckets: np.ndarray) -> bytes:
    """From a row for each bin: its two edges, and its count."""
    if not buckets.size:
        return encode_bins(Bins(np.zeros(1, int), np.array([0.0, 1.0])))
    lefts, rights, counts = np.nan_to_num(buckets).T
    if (counts == counts.round()).all():
        counts = counts.astype(np.int64)
    return encode_bins(Bins(counts, np.append(lefts, rights[-1])))


def _text(cells: np.ndarray) -> str:
    """One text, or a table of them."""
    rows = cells.reshape(len(cells), -1) if cells.ndim and cells.size else [cells.ravel()]
    return "\n".join(b"\t".join(row).decode(errors="replace") for row in rows)


def _as_png(content: bytes) -> bytes:
    if content.startswith(_PNG):
        return content
    file = io.BytesIO()
    with PIL.Image.open(io.BytesIO(content), formats=("JPEG", "BMP")) as image:
        image.convert("RGB").save(file, "PNG")
    return file.getvalue()


def _setting(value: Any) -> Any:
    """TensorBoard stores every number as a float."""
    kind = value.WhichOneof("kind")
    if kind == "number_value" and value.number_value.is_integer() and abs(value.number_value) < 2**53:
        return int(value.number_value)
    return getattr(value, kind) if kind in ("number_value", "string_value", "bool_value") else None
