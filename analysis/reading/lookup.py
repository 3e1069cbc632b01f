"""The run or checkpoint that a person means by a name, a reference or a path."""

import os
from pathlib import Path

from milepost.analysis.reading.run import Run
from milepost.analysis.reading.runs import FolderRuns, Runs, run_in, runs_at
from milepost.analysis.reading.runs import open as open_runs
from milepost.core.errors import NotFoundError
from milepost.core.store.checkpoints.checkpoint_file import is_checkpoint_path
from milepost.core.store.files import StrPath
from milepost.core.store.folder import RunFolder
from milepost.core.store.history.packed_run import PackedRun
from milepost.core.store.references import find_checkpoint, parse_reference, select_checkpoint


def run_named(root: StrPath | None, text: str) -> Run:
    """The run with this name under `root`, or else in the folder or the exported file at this path."""
    path = os.path.expanduser(text)
    if text.lower().endswith(".h5") and os.path.isfile(path):
        return Run(PackedRun(path))
    runs = runs_at(root)
    if isinstance(runs, FolderRuns):
        folder = RunFolder(Path(path))
        if text and text not in runs and folder.exists():
            return run_in(folder.path)
        runs = open_runs(root)
    return runs[text]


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
    if isinstance(runs, FolderRuns):
        if RunFolder(runs.path).exists():  # The root is one run's own folder.
            return find_checkpoint(runs.path.parent, text)
        return find_checkpoint(runs.path, text)
    reference = parse_reference(text)
    checkpoint = select_checkpoint(runs[reference.run]._source, reference.selector)
    if not checkpoint.path.exists():
        raise NotFoundError(
            f"MongoDB holds no weights, and the checkpoint {checkpoint.path} is not on this machine. "
            "Give the folder of the runs as the root"
        )
    return checkpoint.path
