"""The pages on tracking, reading, several ranks and other tools, run as they stand."""

import re
import subprocess
import sys

import numpy as np
import pytest

import milepost
from tests.docs.test_examples import run_commands, run_python
from tests.support.manual import blocks, commands


def assert_printed(shown, printed):
    """Each block that a page shows, but for dates, the names made of them, and the padding of columns."""

    def words(text):
        return " ".join(re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d|\d{8}-\d{6}-\w+", "DATE", text).split())

    assert shown
    for block in shown:
        assert words(block) in words(printed)


def test_a_run_is_logged_labelled_and_renamed(tmp_path, capsys):
    page = "docs/how-to/tracking.md"
    run_python(blocks(page, "python") + blocks("docs/reference/tracking.md", "python"), tmp_path)
    run_commands(commands(page), tmp_path)
    assert_printed(blocks(page, "text")[:1], capsys.readouterr().out.replace("snippets", "train"))
    runs = milepost.open(tmp_path / "runs")
    assert (sorted(runs), runs["baseline"].tags) == (["baseline", "counted"], ["base", "keep"])
    assert runs["counted"].curve("total").values[-1] == sum(range(50))
    assert (tmp_path / "last.png").exists()


def test_two_runs_are_compared(tmp_path, capsys):
    page = "docs/how-to/analysis.md"
    found = run_python(blocks(page, "python"), tmp_path)
    assert found["curve"].x.tolist() == [512 * step for step in range(1, 101)]
    assert set(found["band"].count) == {2}
    assert found["figure"].axes
    run_commands(commands(page), tmp_path)
    assert_printed(blocks(page, "text"), capsys.readouterr().out)
    assert "b,loss,99," in (tmp_path / "curves.csv").read_text()
    assert (tmp_path / "curves.pdf").exists() and "<html" in (tmp_path / "report.html").read_text()


def test_pymongo_alone_reads_every_point(tmp_path, mongo_url):
    documented = "mongodb://localhost/lab"
    run_python(blocks("docs/how-to/analysis.md", "python")[:1], tmp_path)
    [sync] = [words for words in commands("docs/how-to/mongodb.md") if words[1:] == ["sync", documented]]
    [snippet] = blocks("docs/reference/mirrors.md", "python")
    assert snippet.count("mongodb://") == snippet.count(documented) == 1
    run_commands([[*sync[:-1], mongo_url]], tmp_path)
    found = run_python([snippet.replace(documented, mongo_url)], tmp_path)
    found["db"].client.close()
    assert np.array_equal(found["values"], [0.9**step for step in range(100)])


@pytest.mark.parametrize(("tool", "arguments"), [("wandb", []), ("sacred", ["with", "lr=0.3"])])
def test_another_tools_script_records_a_run(tool, arguments, launch, tmp_path, capsys):
    page = f"docs/how-to/coming-from/{tool}.md"
    [script] = blocks(page, "python")
    (tmp_path / "mine.py").write_text(script)
    launch(tmp_path / "mine.py", *arguments).expect()
    run_commands(commands(page)[:1], tmp_path)
    assert_printed(blocks(page, "text"), capsys.readouterr().out)


@pytest.mark.soak
def test_two_ranks_make_one_run(tmp_path, capsys, monkeypatch):
    page = "docs/how-to/ranks.md"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    [script] = blocks(page, "python")
    (tmp_path / "train.py").write_text(script)
    arguments = blocks(page, "sh")[0].splitlines()[0].split()[1:]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *arguments], cwd=tmp_path, check=True, timeout=180)
    run_commands(commands(page), tmp_path)
    assert_printed(blocks(page, "text"), capsys.readouterr().out)
