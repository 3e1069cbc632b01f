"""Reading one of TensorBoard's event files, with its own reader, and without TensorFlow or torch."""

import io
import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import PIL.Image
from google.protobuf.message import DecodeError
from tensorboard import data_compat
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.util.tensor_util import make_ndarray

from milepost.core.notices import logger
from milepost.core.store.media import Bins, encode_bins
from milepost.core.store.records import HISTOGRAM, IMAGE, TEXT

SCALAR = "scalar"
_FRAME_BYTES = 16  # Around each record: its length, and a checksum of both.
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
            if event.session_log.status == SessionLog.START:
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
        except (
            ValueError,
            TypeError,
            LookupError,
            OSError,
            SyntaxError,
            DecodeError,
            PIL.Image.DecompressionBombError,
        ):
            self.left_out["malformed values"] += 1
            return
        for tag, number in entries:
            column = self.columns[tag]
            column.places.append(place)
            column.steps.append(step)
            column.times.append(when)
            column.values.append(number)

    def _entries(self, value: Any) -> Iterator[tuple[Tag, float]]:
        name = value.tag
        if isinstance(name, bytes):  # protobuf's way to give text that is not UTF-8.
            name = name.decode(errors="replace")
        if value.HasField("simple_value"):  # As most are. To migrate it would take ten times as long.
            if not (name == "hp_metric" and value.simple_value == -1):  # Lightning's placeholder.
                yield Tag(name, SCALAR), value.simple_value
            return
        value = data_compat.migrate_value(value)
        plugin = value.metadata.plugin_data.plugin_name or self._plugins.get(name, "scalars")
        self._plugins[name] = plugin
        if plugin == "scalars":
            yield Tag(name, SCALAR), float(make_ndarray(value.tensor).item())
        elif plugin == "histograms":
            yield Tag(name, HISTOGRAM), self._spool.add(_histogram(make_ndarray(value.tensor)))
        elif plugin == "text":
            text = _text(make_ndarray(value.tensor))
            self._note_arguments(name, text)
            yield Tag(name.removesuffix("/text_summary"), TEXT), self._spool.add(text.encode())
        elif plugin == "images":
            for content in value.tensor.string_val[2:]:  # After the width and the height.
                if content.startswith(b"GIF"):
                    self.left_out["video"] += 1
                else:
                    yield Tag(name, IMAGE), self._spool.add(_as_png(content))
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
    """TensorBoard's loaders are built on this reader, but stop at damage without a word."""
    size = path.stat().st_size
    with open(path, "rb"):  # So that a file which cannot be read raises as usual.
        reader = pywrap_tensorflow.PyRecordReader_New(str(path))
    position = 0
    skipped = 0
    while True:
        try:
            reader.GetNext()
            position += len(reader.record()) + _FRAME_BYTES
            yield Event.FromString(reader.record())
        except errors.OutOfRangeError:
            break
        except DecodeError:
            skipped += 1
        except errors.DataLossError as error:
            if "event crc32" not in error.message:
                what = "is cut short" if "truncated" in error.message else "is damaged"
                logger.warning(f"{path} {what}: its last {size - position:,} of {size:,} bytes cannot be read")
                break
            # The record's length was intact, so the next one follows. The reader would try this one for ever.
            position += len(reader._buffer)
            reader._buffer = b""
            skipped += 1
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
