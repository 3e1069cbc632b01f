"""Which of the folders in a tree of TensorBoard's logs are runs, and which are only parts of one."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from milepost.analysis.importing.event_file import SCALAR, EventFile
from milepost.core.store.folder import RunFolder
from milepost.core.store.names import MAX_METRIC_NAME, is_plain

# Keras, and many scripts, give each of these a writer and a folder of its own.
_SPLIT = re.compile(r"train(ing)?|val(id(ation)?)?|eval(uation)?|test(ing)?", re.IGNORECASE)


class Part(NamedTuple):
    """An event file of a run. In a subfolder, its tags get that folder's name before or after them."""

    file: EventFile
    before: str = ""
    after: str = ""

    def name_of(self, tag: str) -> str:
        """A valid curve name for the tag, which no other tag of the file gets."""
        name = ""
        for character in self.before + tag + self.after:
            if is_plain(character):
                name += character
            else:
                name += ascii(character)[1:-1]
        if len(name) > MAX_METRIC_NAME:
            return f"{name[: MAX_METRIC_NAME - 9]}-{xxhash.xxh32_hexdigest(name.encode())}"
        return name or "unnamed"


def find_event_files(top: Path) -> dict[Path, list[Path]]:
    """By folder, parents first. A run of Milepost's below `top` is passed over: its event files are only a copy."""
    found = {}
    seen = set()
    for place, folders, names in os.walk(top, followlinks=True):
        here = Path(place)
        if here.resolve() in seen or (here != top and RunFolder(here).exists() and RunFolder(here).attempt_numbers()):
            folders.clear()
            continue
        seen.add(here.resolve())
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = [here / name for name in sorted(names) if is_event_file(here / name)]
        if files:
            found[here] = files
    return found


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name and not path.name.startswith(".") and path.is_file()


def runs_in(top: Path, folders: Mapping[Path, Sequence[EventFile]]) -> dict[Path, list[Part]]:
    """By its folder, the parts of each run that has something in it. `folders` has parents before their children."""
    runs: dict[Path, list[Part]] = {}
    homes: dict[Path, tuple[Path, str]] = {}  # For each folder, that of its run and what comes before its tags.
    for folder, files in folders.items():
        home = folder
        before = ""
        after = ""
        writer = next((one for one in folder.parents if one in folders), None)
        line = None
        if writer is not None:
            line = _line_of_chart(folder.relative_to(writer), files)
        if writer is not None and line is not None:
            home, before = homes[writer]
            after = f"/{line}"
        elif folder != top and _SPLIT.fullmatch(folder.name):
            home, before = homes.get(folder.parent, (folder.parent, ""))
            before += f"{folder.name}/"
        elif writer == folder.parent and _is_only_hparams(folder, folders):
            home, before = homes[folder.parent]
        homes[folder] = home, before
        if all(tag.name.startswith(before) for file in files for tag in file.columns):
            before = ""
        runs.setdefault(home, []).extend(Part(file, before, after) for file in files)
    return {home: parts for home, parts in runs.items() if any(one.file.columns or one.file.hparams for one in parts)}


def _line_of_chart(subfolder: Path, files: Sequence[EventFile]) -> str | None:
    """`add_scalars("loss", {"val": …})` writes the tag `loss` into `loss_val`, or with tensorboardX `loss/val`."""
    tags = {tag for file in files for tag in file.columns}
    if len(tags) != 1:
        return None
    [(name, kind)] = tags
    for start in (name.replace("/", "_") + "_", name + "/"):
        if kind == SCALAR and subfolder.as_posix().startswith(start):
            return subfolder.as_posix().removeprefix(start)
    return None


def _is_only_hparams(folder: Path, folders: Mapping[Path, Sequence[EventFile]]) -> bool:
    """`add_hparams` makes a subfolder at each call. If they differ, the writer has served a sweep of several runs."""
    settings = [file.hparams for file in folders[folder] if file.hparams]
    if not settings or any(len(column.steps) > 1 for file in folders[folder] for column in file.columns.values()):
        return False
    siblings = (file for one, files in folders.items() if one.parent == folder.parent for file in files)
    return all(file.hparams == settings[0] for file in siblings if file.hparams)
