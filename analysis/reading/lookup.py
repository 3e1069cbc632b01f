"""The runs or checkpoints that a person means by a name, a glob, a reference or a path."""

import glob
import os
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from milepost.analysis.reading.run import Run
from milepost.analysis.reading.runs import FolderRuns, Runs, RunsInBucket, run_in, runs_at
from milepost.analysis.reading.runs import open as open_runs
from milepost.analysis.reading.selection import Selection, Words, parse_conditions, words
from milepost.analysis.reading.summary import summarize, warn_unreadable
from milepost.core.errors import NotFoundError, UsageError, listed, suggest
from milepost.core.store.checkpoints.checkpoint_file import is_checkpoint_path
from milepost.core.store.files import StrPath, local_path
from milepost.core.store.folder import RunFolder
from milepost.core.store.history.packed_run import PackedRun
from milepost.core.store.names import is_glob, natural_order
from milepost.core.store.references import find_checkpoint, parse_reference, select_checkpoint


def runs_named(root: StrPath | None, texts: Iterable[str]) -> dict[str, Run]:
    """The runs that these names, globs and paths mean, each once and under its name.

    Runs of different folders that share a name are under their paths instead.
    """
    runs = runs_at(root)
    found: dict[str, tuple[str, Run]] = {}
    for text in expand(texts, runs, runs.location):
        run = _run_at(root, runs, text)
        place = text
        if isinstance(run._source, RunFolder):
            place = os.path.realpath(run._source.path)
        found.setdefault(place, (text, run))
    uses = Counter(run.name for _, run in found.values())
    named = {}
    for text, run in found.values():
        label = run.name if uses[run.name] == 1 else text
        named[label] = run
    return named


def runs_chosen(root: StrPath | None, texts: Words, tags: Words, where: Words) -> dict[str, Run]:
    """As `runs_named`, but only those with all the tags that meet the conditions. Without `texts`, out of all."""
    selection = Selection(tags=words(tags), conditions=parse_conditions(words(where)))
    if not texts and not selection.reads_records:
        raise UsageError("name at least one run or glob, or choose runs with --tag or --where")
    if texts:
        runs = runs_named(root, words(texts))
    else:
        runs = dict(open_runs(root).items())
    if not selection.reads_records:
        return runs
    return _taken(runs, selection, [*words(tags), *words(where)])


def texts_meeting(root: StrPath | None, texts: Iterable[str], where: Words) -> list[str]:
    """Those of the names and paths whose runs meet the conditions."""
    selection = Selection(conditions=parse_conditions(words(where)))
    runs = runs_at(root)
    named = {text: _run_at(root, runs, text) for text in texts}
    return list(_taken(named, selection, words(where)))


def _taken(runs: Mapping[str, Run], selection: Selection, asked: Iterable[str]) -> dict[str, Run]:
    summaries = [summarize(name, run) for name, run in runs.items()]
    selection.check_keys(summaries)
    for summary in summaries:
        if summary.error:
            warn_unreadable(summary.name, summary.error)
    taken = sorted((one.name for one in summaries if not one.error and selection.takes(one)), key=natural_order)
    if not taken:
        raise NotFoundError(f"none of {len(runs)} runs matches {' and '.join(asked)}")
    return {name: runs[name] for name in taken}


def run_named(root: StrPath | None, text: str) -> Run:
    """The run with this name under `root`, or else in the folder or the exported file at this path."""
    runs = runs_at(root)
    return _run_at(root, runs, expand_to_one(text, runs, runs.location))


def runs_beside(root: StrPath | None, run: Run) -> Runs:
    """The runs among which this one's parent and forks would be."""
    if isinstance(run._source, RunFolder):
        return FolderRuns(run._source.path.parent)
    return runs_at(root)


def checkpoint_named(root: StrPath | None, text: str) -> Path:
    """The file that `RUN`, `RUN@STEP`, `RUN@best` or a path names."""
    path = os.path.expanduser(text)
    if is_checkpoint_path(path):
        return Path(path)
    runs = runs_at(root)
    text = expand_to_one(text, runs, runs.location)
    if isinstance(runs, FolderRuns):
        if RunFolder(runs.path).exists():  # The root is one run's own folder.
            return find_checkpoint(runs.path.parent, text)
        return find_checkpoint(runs.path, text)
    reference = parse_reference(text)
    checkpoint = select_checkpoint(runs[reference.run]._source, reference.selector)
    if isinstance(runs, RunsInBucket):
        command = shlex.join(["milepost", "sync", runs.location, "--fetch", reference.run])
        raise UsageError(f"a checkpoint is used from a folder. Get the run with `{command}`, and leave out --root")
    if not checkpoint.path.exists():
        raise NotFoundError(
            f"MongoDB holds no weights, and the checkpoint {checkpoint.path} is not on this machine. "
            "Give the folder of the runs as the root"
        )
    return checkpoint.path


def expand(texts: Iterable[str], names: Collection[str], location: object) -> list[str]:
    """Each glob gives way to what it matches among `names`, with its `@STEP` if it has one. Other texts stay.

    A text that is a run's name or a path is no glob, whatever is in it. A glob with a slash matches paths.
    """
    return list(dict.fromkeys(match for text in texts for match in _matches(text, names, location)))


def expand_to_one(text: str, names: Collection[str], location: object) -> str:
    matches = _matches(text, names, location)
    if len(matches) > 1:
        raise UsageError(f"{text!r} must name one run here, but it matches {len(matches)}: {listed(matches)}")
    return matches[0]


def _matches(text: str, names: Collection[str], location: object) -> list[str]:
    if not is_glob(text) or os.path.exists(local_path(text, "a run")):
        return [text]
    known = list(names)  # Only now, since that lists the runs.
    if text in known:
        return [text]
    pattern = parse_reference(text).run
    if pattern in known or os.path.exists(os.path.expanduser(pattern)):
        return [text]
    if os.sep in pattern:
        paths = glob.glob(os.path.expanduser(pattern))
        found = [path for path in paths if RunFolder(Path(path)).exists() or path.lower().endswith(".h5")]
        if not found:
            raise NotFoundError(f"no run's folder or checkpoint matches {pattern!r}")
    else:
        # In a database, runs that share a name are listed as `name#id`.
        found = [name for name in known if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}#[0-9]*")]
        if not found:
            raise NotFoundError(f"no run in {location} matches {pattern!r}.{suggest(pattern, known)}")
    return [name + text.removeprefix(pattern) for name in sorted(found, key=natural_order)]


def _run_at(root: StrPath | None, runs: Runs, text: str) -> Run:
    path = os.path.expanduser(text)
    if text.lower().endswith(".h5") and os.path.isfile(path):
        return Run(PackedRun(path))
    if isinstance(runs, FolderRuns):
        folder = RunFolder(Path(path))
        if folder.exists() and text and text not in runs:
            return run_in(folder.path)
        runs = open_runs(root)  # It explains a root that does not exist.
    return runs[text]
