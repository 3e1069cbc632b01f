"""Writing curves as CSV, JSON or HDF5, every number with all its bits."""

import csv
import json
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path
from typing import TextIO
from urllib.parse import quote

import numpy as np

from milepost.analysis.reading.axes import axis_column
from milepost.analysis.reading.curves import Curve
from milepost.core.errors import UsageError
from milepost.core.store.files import replacing, writing

Named = Sequence[tuple[str, Curve]]

FORMAT = 1
_HDF5 = (".h5", ".hdf5")
_FORMULA_STARTS = ("=", "+", "-", "@", "'")
_ROWS_AT_ONCE = 65536


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".json", *_HDF5):
        raise UsageError(f"{path} must end in .csv, .json or .h5")


def write_curves(path: Path, curves: Named, x: str, *, tails: bool) -> None:
    """The suffix chooses the format. The file appears whole or not at all."""
    check_suffix(path)
    suffix = path.suffix.lower()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        if suffix in _HDF5:
            return _write_hdf5(temporary, curves)
        with open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if suffix == ".json":
                write_json(file, curves)
            else:
                write_csv(file, curves, x, tails=tails)


def write_csv(file: TextIO, curves: Named, x: str, *, tails: bool) -> None:
    """A row per point, with the columns of `Runs.frame`."""
    writer = csv.writer(file, lineterminator="\n")
    axis = axis_column(x)
    header = ["run", "metric", "step", "value", "time"]
    if axis:
        header.append(_inert(axis))
    if tails:
        header.append("tail")
    writer.writerow(header)
    for run, curve in curves:
        names = repeat(_inert(run)), repeat(_inert(curve.name))
        tail = [repeat(curve.attempt or 0)] if tails else []
        for start in range(0, len(curve), _ROWS_AT_ONCE):
            numbers = [column[start : start + _ROWS_AT_ONCE].tolist() for column in _columns(curve).values()]
            writer.writerows(zip(*names, *numbers, *tail, strict=False))


def write_json(file: TextIO, curves: Named) -> None:
    """An object per curve. JSON has no NaN or infinity, so they become the strings that `float` reads."""
    file.write(f'{{"format": {FORMAT}, "curves": [')
    for index, (run, curve) in enumerate(curves):
        record: dict[str, object] = {"run": run, "metric": curve.name, "tail": curve.attempt or 0}
        for key, column in _columns(curve).items():
            numbers = column.tolist()
            record[key] = numbers
            for odd in np.flatnonzero(~np.isfinite(column)):
                numbers[odd] = json.dumps(numbers[odd])
        if index:
            file.write(",")
        file.write("\n" + json.dumps(record, allow_nan=False))
    file.write("\n]}\n")


def _write_hdf5(path: Path, curves: Named) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file.attrs["format"] = FORMAT
        for run, curve in curves:
            tail = "" if curve.attempt is None else f"/tail-{curve.attempt}"
            group = file.create_group(f"{_link_name(run)}/{_link_name(curve.name)}{tail}")
            for key, column in _columns(curve).items():
                group[_link_name(key)] = column


def _columns(curve: Curve) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {"step": curve.steps, "value": curve.values, "time": curve.times}
    axis = axis_column(curve.axis)
    if axis is not None:
        columns[axis] = curve.x
    return columns


def _inert(name: str) -> str:
    """A name that a spreadsheet will not evaluate and a terminal will not obey."""
    name = "".join(map(_printable, name))
    if name.lstrip().startswith(_FORMULA_STARTS):
        return f"'{name}"
    return name


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def _link_name(name: str) -> str:
    """`urllib.parse.unquote` undoes it. To HDF5, a slash or a lone dot would be a path."""
    if name == ".":
        return "%2E"
    return quote(name, safe=" @#=+,", errors="surrogatepass") or "%"
