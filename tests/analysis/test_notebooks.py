import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.processes import PROJECT


@pytest.mark.usefixtures("quick_interpreters")
@pytest.mark.parametrize(
    "name",
    ["killed_and_resumed", *(pytest.param(one, marks=pytest.mark.soak) for one in ("compare_forks", "choose_an_ema"))],
)
def test_a_notebook_runs_draws_and_leaves_nothing_behind(name, tmp_path, monkeypatch):
    notebook = nbformat.read(PROJECT / f"analysis/notebooks/{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "store notebooks without their outputs"
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    (folder := tmp_path / "work").mkdir()
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not list(folder.iterdir())
