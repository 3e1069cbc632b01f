"""Importing a folder of TensorBoard's logs: naming its runs, and having each appear whole or not at all."""

import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from milepost.analysis.importing.event_file import SCALAR, EventFile, Spool
from milepost.analysis.importing.layout import Part, find_event_files, is_event_file, runs_in
from milepost.analysis.importing.restarts import History
from milepost.analysis.importing.run_writing import write_run
from milepost.core.errors import DamageError, NotFoundError, UsageError
from milepost.core.notices import logger
from milepost.core.store.files import remove_path, sweep, sync_folder, writing
from milepost.core.store.folder import RunFolder
from milepost.core.store.labels import LabelLog, wanted_labels
from milepost.core.store.lock import RunLock
from milepost.core.store.names import MAX_RUN_NAME_BYTES, check_run_name, is_plain
from milepost.core.store.plain_data.plain import config_to_plain
from milepost.core.store.plain_data.redaction import redact_text


@dataclass(frozen=True)
class Imported:
    """What became of one run. If it `was_there` from an earlier import, or has an `error`, nothing was written."""

    name: str
    source: str
    attempts: int = 0
    points: int = 0
    media: int = 0
    abandoned: int = 0  # The points and media in tails, which are not among the others.
    was_there: bool = False
    error: str | None = None


def import_logs(source: Path, root: Path, name: str | None = None) -> Iterator[Imported]:
    """The runs in a folder or an event file. One is called `name`; several get it as their group and their prefix."""
    source = Path(os.path.abspath(source))
    top = source.parent if is_event_file(source) else source
    base = _name_after(top, root) if name is None else check_run_name(name)
    if not source.exists():
        raise NotFoundError(f"there is no folder {source}")
    paths = find_event_files(top) if top == source else {top: [source]}
    if not paths:
        raise NotFoundError(f"there is no TensorBoard log in {source}: no file there has `tfevents` in its name")
    with writing(root):
        root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=root) as file:  # The system's temporary folder may be small, or in memory.
        spool = Spool(file)
        runs = runs_in(top, {folder: [EventFile(one, spool) for one in files] for folder, files in paths.items()})
        if not runs:
            raise UsageError(f"the event files in {source} hold no scalars, images, histograms, text or hparams")
        group = base if len(runs) > 1 else None
        taken: set[str] = set()
        for home, parts in runs.items():
            own = base
            if group is not None:
                own = _usable("-".join([base, *home.relative_to(top).parts]), taken)
            taken.add(own)
            yield _import_run(RunFolder(root / own), home, parts, spool, group)


def _name_after(top: Path, root: Path) -> str:
    """torch writes its logs into `runs` by default, so they may have the very name that their run would get."""
    name = _usable(top.name, set())
    if top.resolve().is_relative_to((root / name).resolve()):
        return _usable(f"{name}-imported", set())
    return name


def _usable(text: str, taken: set[str]) -> str:
    """A run's name that is like the text. One that is too long, or `taken` by another folder, ends in a digest."""
    plain = text.translate({ord(character): "_" for character in text if not is_plain(character)})
    name = re.sub(r"[/\\@]", "_", plain).lstrip("-. ").strip() or "imported"
    while len(name.encode()) > MAX_RUN_NAME_BYTES or name in taken:
        start = name.encode()[: MAX_RUN_NAME_BYTES - 9].decode(errors="ignore")
        name = f"{start}-{xxhash.xxh32_hexdigest(name.encode())}"
    return name


def _import_run(folder: RunFolder, home: Path, parts: Sequence[Part], spool: Spool, group: str | None) -> Imported:
    source = redact_text(str(home))
    origin = {"source": source, "digest": _digest(parts)}
    with writing(folder.path), _scratch_for(folder) as scratch:
        if folder.exists() and _origin_of(folder).get("digest") == origin["digest"]:
            return Imported(folder.name, source, was_there=True)
        if folder.contents() or folder.lock.is_held() or folder.path.is_file():
            return Imported(folder.name, source, error=_why_taken(folder, source))
        history = History(parts)
        write_run(scratch, folder.name, history, spool, _config(parts), {"imported": origin})
        if group is not None:
            scratch.write_labels(LabelLog().edited(wanted_labels(group=group)))
        os.rename(scratch.path, folder.path)
        sync_folder(folder.path.parent)

    left_out = sum((part.file.left_out for part in parts), Counter[str]())
    if left_out:
        listed = ", ".join(f"{what} ({count:,})" for what, count in left_out.items())
        logger.warning(f"run {folder.name!r} cannot hold these of {home}: {listed}")
    entries = history.entries
    points = sum(int(one.kept.sum()) for tag, one in entries.items() if tag.kind == SCALAR)
    media = sum(int(one.kept.sum()) for tag, one in entries.items() if tag.kind != SCALAR)
    abandoned = sum(len(one.kept) for one in entries.values()) - points - media
    return Imported(folder.name, source, int(history.attempt_of.max(initial=1)), points, media, abandoned)


@contextmanager
def _scratch_for(folder: RunFolder) -> Iterator[RunFolder]:
    """A hidden folder to fill. The next import of this name clears what a killed one has left."""
    place = folder.path.with_name(f".{folder.name}.importing")
    lock = RunLock(place / "lock")
    with ExitStack() as stack:
        stack.callback(sweep, place.parent)  # Last, when the lock's file is closed.
        lock.acquire(patience=math.inf)
        stack.callback(lock.release)
        stack.callback(remove_path, place)
        remove_path(place / "run")
        yield RunFolder(place / "run")


def _digest(parts: Sequence[Part]) -> str:
    """A digest of the logs' content, without their path: the folder may have been moved or copied since."""
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(ascii((part.before, part.after, part.file.hparams)).encode())
        for tag, column in part.file.columns.items():
            digest.update(ascii(tag).encode())
            digest.update(column.steps.tobytes())
            digest.update(column.times.tobytes())
            if tag.kind == SCALAR:
                digest.update(column.values.tobytes())
    return digest.hexdigest()


def _origin_of(folder: RunFolder) -> dict[str, Any]:
    with suppress(DamageError):
        origin = folder.attempts()[-1].meta.get("imported")
        if isinstance(origin, dict):
            return origin
    return {}


def _why_taken(folder: RunFolder, source: str) -> str:
    if folder.exists() and _origin_of(folder).get("source") == source:
        return (
            f"{source} has changed since it was imported as {folder.name!r}. "
            "Remove that run with `milepost rm` and import again, or choose another name with --name"
        )
    return f"{folder.path} exists already. Choose another name with --name"


def _config(parts: Sequence[Part]) -> dict[str, Any]:
    """Where files disagree, the newest counts."""
    settings: dict[str, Any] = {}
    for part in sorted(parts, key=lambda part: part.file.opened):
        settings.update(part.file.hparams)
    return config_to_plain(settings)
