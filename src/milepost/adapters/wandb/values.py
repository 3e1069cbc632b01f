"""W&B's media, and all that its `log` takes, as the values of ours."""

import csv
import io
import os
from collections.abc import Mapping, Set
from types import ModuleType
from typing import Any

from milepost.adapters.wandb.unsupported import Unsupported, omissions, say_unsupported, stand_in
from milepost.core.media import histogram, image
from milepost.core.media.medium import Medium, Text
from milepost.core.run.recording.nesting import flat_metrics
from milepost.core.run.recording.values import NotScalarError, are_known_floats, kept

OWN_NAMES = ("_step", "_runtime", "_timestamp")  # W&B adds them to every row, and they are no curves.
_BINS_OF_ARRAY = 32


class Image(image.Image):
    """A `milepost.Image` of `data_or_path`, with its `caption`.

    `mode` and other arguments (`unused` and `options`) have no effect, so boxes and masks are left out.
    """

    def __init__(
        self, data_or_path: Any, mode: str | None = None, caption: Any = None, *unused: Any, **options: Any
    ) -> None:
        for overlay in ("boxes", "masks"):
            if options.get(overlay):
                say_unsupported(f"wandb.Image({overlay}=…)")
        super().__init__(_figure_of(data_or_path), caption)


def Histogram(sequence: Any = None, np_histogram: Any = None, num_bins: int = 64) -> histogram.Histogram:
    """A `milepost.Histogram` of `sequence` in `num_bins` bins, or of the counts and edges in `np_histogram`."""
    if np_histogram is not None:
        return histogram.Histogram.from_counts(*np_histogram)
    return histogram.Histogram(sequence, num_bins)


class Html(Text):
    """The markup or file `data`. It is stored and shown as text, so that no page runs a stranger's markup.

    With `data_is_not_path`, a string is never read as a file's path. `inject` has no effect.
    """

    def __init__(self, data: Any, inject: bool = True, data_is_not_path: bool = False) -> None:
        if hasattr(data, "read"):
            data.seek(0)
            data = data.read()
        elif not data_is_not_path and os.fspath(data).endswith(".html") and os.path.isfile(data):
            with open(data, encoding="utf-8") as file:
                data = file.read()
        super().__init__(data)


class Table:
    """A table that is logged as a text in CSV. A cell that holds a medium has only that medium's kind.

    It takes the names of its `columns` and its rows as `data` or `rows`, or else a pandas `dataframe`. `add_data` and
    `add_column` extend it. Other `options` have no effect.
    """

    def __init__(
        self, columns: Any = None, data: Any = None, rows: Any = None, dataframe: Any = None, **options: Any
    ) -> None:
        given: Any = next((one for one in (dataframe, data, rows) if one is not None), [])
        if hasattr(given, "itertuples"):  # A frame of pandas.
            columns = given.columns
            given = given.itertuples(index=False)
        self.columns = ["Input", "Output", "Expected"] if columns is None else list(columns)
        self.data = [list(row) for row in given]

    def __getattr__(self, name: str) -> Any:
        return stand_in("wandb.Table", name)

    def add_data(self, *data: Any) -> None:
        self.data.append(list(data))

    def add_column(self, name: str, data: Any, optional: bool = False) -> None:
        if not self.columns:
            self.data = [[] for _ in data]
        self.data = [[*row, cell] for row, cell in zip(self.data, data, strict=True)]
        self.columns.append(name)

    def as_text(self) -> Text:
        if any(isinstance(cell, Medium) for row in self.data for cell in row):
            say_unsupported("a medium in a wandb.Table")
        rows = [map(_in_full, row) for row in self.data]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([self.columns, *rows])
        return Text(text.getvalue())


def _in_full(cell: Any) -> Any:
    """A tensor's own text is rounded, and leaves most of its values out."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def row_of(data: Mapping[str, Any], checked: Set[str]) -> dict[str, Any]:
    """Numbers and lists of media, by flat names. As in W&B, no value is an error."""
    if are_known_floats(data, checked):
        return dict(data)
    row = {}
    for name, value in flat_metrics(data, lambda name, error: omissions.failed(f"{name!r:.200}", error)).items():
        if isinstance(value, list | tuple):
            value = [item for item in value if not isinstance(item, Unsupported)] or None
        if value is None or isinstance(value, Unsupported) or name in OWN_NAMES:
            continue
        try:
            row[name] = _converted(name, value)
        except Exception as error:
            omissions.failed(f"{name!r:.200}", error)
    return row


def _converted(name: str, value: Any) -> Any:
    if isinstance(value, Table):
        return [value.as_text()]
    try:
        return kept(name, value)
    except NotScalarError:
        if isinstance(value, str):
            return [Text(value)]
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return list(map(Text, value))
        if image.is_picture(_figure_of(value)):
            return [Image(value)]
        if isinstance(value, list) or hasattr(value, "shape"):
            return [histogram.Histogram(value, _BINS_OF_ARRAY)]
        raise


def _figure_of(value: Any) -> Any:
    """W&B takes `matplotlib.pyplot` itself for its current figure."""
    if isinstance(value, ModuleType) and hasattr(value, "gcf"):
        return value.gcf()
    return value
