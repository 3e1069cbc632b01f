"""Runs the notebooks. `make notebooks` stores them with their new outputs."""

import tempfile

import nbformat
from nbclient import NotebookClient

from tests.support.processes import PROJECT

FOLDER = PROJECT / "analysis/notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def read(path):
    return nbformat.read(path, as_version=4)


def executed(path, folder):
    resources = {"metadata": {"path": folder}}
    return NotebookClient(read(path), timeout=300, record_timing=False, resources=resources).execute()


if __name__ == "__main__":
    for path in NOTEBOOKS:
        with tempfile.TemporaryDirectory() as folder:
            nbformat.write(executed(path, folder), path)
