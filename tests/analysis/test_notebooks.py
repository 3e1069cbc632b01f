import re

import pytest

from tests.support.notebooks import FOLDER, NOTEBOOKS, executed, read


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def assert_fit_for_readers(notebook):
    """It shows a picture, and no warning, path or address of the machine that ran it."""
    assert any("image/png" in output.get("data", ()) for output in outputs(notebook))
    for output in outputs(notebook):
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"Warning|(?<![\w.])/[\w.-]+/|://", text), text


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_the_outputs_of_one_whole_run(path):
    notebook = read(path)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "refresh it with `make notebooks`"
    assert_fit_for_readers(notebook)
    assert path.stat().st_size < 150_000


@pytest.mark.usefixtures("quick_interpreters")
@pytest.mark.parametrize(
    "name",
    ["killed_and_resumed", *(pytest.param(one, marks=pytest.mark.soak) for one in ("compare_forks", "choose_an_ema"))],
)
def test_a_notebook_runs_draws_and_leaves_nothing_behind(name, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    folder = tmp_path / "work"
    folder.mkdir()
    assert_fit_for_readers(executed(FOLDER / f"{name}.ipynb", folder))
    assert not list(folder.iterdir())
