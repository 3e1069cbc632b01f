"""`tag`, `note`, `mv` and `rm` on run folders. tests/observers/outlets has them with mirrors."""

import io
import json
import os
from pathlib import Path

import pytest

import milepost
from milepost.core.store.checkpoints import holding
from milepost.core.store.history import inheritance


def train(name, last=2, **options):
    with milepost.start(name, {"name": name}, save_every=1, **options) as run:
        for step in run.steps(last):
            run.log({"loss": step})


def test_labels_change_while_the_run_is_live_and_show_everywhere(cli):
    train("lr-1")
    with milepost.start("lr-2", tags=["old"], group="sweep", project="p") as run:
        assert cli("tag", "lr-*", "keep").out == "lr-1: keep\nlr-2: old, keep\n"
        assert "Did you mean 'keep'" in cli("tag", "lr-2", "old", "kep", "--remove").err
        assert cli("tag", "*", "x", "--remove", "--where", "status!=Running").out == "lr-1: keep\n"
        assert "in quotes" in cli("tag", "runs/lr-1", "runs/lr-2", "x").err
        assert cli("note", "lr-2", "two\nlines").code == 0
        for command in (("rm", "lr-2", "--yes"), ("mv", "lr-2", "b")):
            code, _, err = cli(*command)
            assert code == 2 and "is live" in err
        list(run.steps(1))
    assert cli("ls").out.splitlines()[2].split()[-4:] == ["keep", "p", "sweep", r"two\nlines"]
    assert {"notes       two", "            lines", "group       sweep"} <= set(cli("show", "lr-2").out.splitlines())
    cli("export", "lr-2", "x.h5")
    [row] = json.loads(cli("ls", "x.h5", "--json").out)
    assert (row["tags"], row["notes"], row["project"]) == (["keep"], "two\nlines", "p")
    assert cli("tag", "lr-2", "x", "--root", "x.h5").code == 2


def test_a_renamed_run_and_its_fork_resume(cli):
    train("a")
    train("child", 3, fork="a@1")
    for new in ("child", "a", "../x", "x@1"):
        assert cli("mv", "a", new).code == 2
    assert cli("mv", "?", "runs/b").code == 0
    train("b", 4)
    train("a", 1)
    assert cli("ls", "--where", "parent=b@1", "--columns", "name").out.split() == ["name", "child"]
    shown = cli("show", "child").out
    assert "forked from  b@1" in shown and "1 (of b)" in shown
    for reference in ("a@1", "b@1"):
        train("child", 4, fork=reference)
    with pytest.raises(ValueError, match="needs another name"):
        train("child", 4, fork="b@2")
    steps = {name: run.curve("loss").steps.tolist() for name, run in milepost.open().items()}
    assert steps == {"a": [1], "b": [1, 2, 3, 4], "child": [1, 2, 3, 4]}


def test_rm_lists_and_asks(cli, monkeypatch):
    train("a")
    train("b")
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    code, out, err = cli("rm", "*", "runs/a")
    assert (code, out.count("3 checkpoints"), "--yes" in err) == (2, 2, True)
    assert cli("rm", "*", "--root", "runs/a").out.count("3 checkpoints") == 1
    assert cli("rm", "--yes").code == cli("rm", "a", "--where", "name=b", "--yes").code == 2
    monkeypatch.setattr("sys.stdin", io.StringIO("\ny\n"))
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    assert (cli("rm", "a").code, sorted(os.listdir("runs"))) == (1, ["a", "b"])
    assert (cli("rm", "--where", "name!=b").code, os.listdir("runs")) == (0, ["b"])
    os.rename("runs/b", "runs/.b.0123456789ab.gone")  # As a kill leaves it.
    assert (cli("rm", "b", "--yes").code, os.listdir("runs")) == (0, [])


def test_rm_takes_nothing_but_the_run(cli, tmp_path):
    train("a")
    train("inner", root="runs/a/trials")
    train("far", root="scratch")
    Path("runs/link").symlink_to(tmp_path / "scratch/far")
    Path("runs/other").mkdir()
    Path("runs/other/run.json").write_text("{}")
    before = set(tmp_path.rglob("*"))
    for text in ("a", "other", "runs", "..", ".", "", "/", "link/..", "runs/a/checkpoints/..", "runs/link/../a", "a@1"):
        assert cli("rm", text, "--yes").code == 2, text
    assert "but not" in cli("rm", "link/", "--yes").out
    assert before - set(tmp_path.rglob("*")) == {tmp_path / "runs/link"}


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_run_stays_while_a_fork_copies_it(cli, monkeypatch, has_flock):
    train("a")
    outcomes = []

    def inherit(*arguments):
        outcomes.extend([cli("rm", "a", "--yes"), cli("mv", "a", "b")])
        inheritance.inherit(*arguments)

    monkeypatch.setattr("milepost.core.run.opening.held_run.inherit", inherit)
    monkeypatch.setattr(holding, "_READERS_SECONDS", 0)
    if not has_flock:
        monkeypatch.setattr(holding, "try_lock", lambda *arguments, shared: None)
    with milepost.start("child", {"name": "child"}, fork="a@1") as run:
        assert [(one.code, "being read" in one.err) for one in outcomes] == [(2, True)] * 2
        assert cli("rm", "a", "--yes").code == 0
        assert list(run.steps(2)) == [2]
