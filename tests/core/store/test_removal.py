"""Removing files that are open, as NFS does it."""

import json
from pathlib import Path

import pytest

import milepost
from milepost.cli import main
from milepost.core.store.files import remove_path, replace_folder
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.verification import find_damage
from milepost.observers.outlets.bucket.local_files import small_files
from tests.support import mounts
from tests.support.own_loop import train


@pytest.fixture(autouse=True)
def renamed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return mounts.like_nfs(monkeypatch)


def as_folder(path):
    """Gives a file the shape of what several ranks write."""
    data = path.read_bytes()
    path.unlink()
    path.mkdir()
    (path / "rank-00000.h5").write_bytes(data)
    return path / "rank-00000.h5"


def gc(capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["gc", "--keep-last", "1", "--apply", "--json"])
    return [row["reason"] for row in json.loads(capsys.readouterr().out)["files"]]


@pytest.mark.parametrize("remover", ["retention", "gc"])
def test_an_open_checkpoint_is_gone_for_every_reader_at_once_and_from_the_disk_later(renamed, capsys, remover):
    old = train(last=8).checkpoints[1].path
    folder = RunFolder(Path("runs/a"))
    with open(as_folder(old), "rb"):
        if remover == "gc":
            assert gc(capsys) == ["not retained"]
            assert gc(capsys) == []
        else:
            train(keep_last=1)
        assert any(".gone" in str(path) for path in renamed)
        assert [one.step for one in folder.all_checkpoints()] in ([0, 8], [0, 12])
        assert find_damage(folder) == []
        assert not [path for path in small_files(folder) if ".nfs" in path]
    if remover == "gc":
        assert gc(capsys) == ["half removed"]
    else:
        train(keep_last=1)
    assert not list(old.parent.glob(".*.gone"))


def test_open_files_of_a_killed_save_do_not_fail_the_resume():
    train(last=4)
    unfinished = Path("runs/a/checkpoints/.step-00000008-attempt-0001.h5.tmp")
    unfinished.touch()
    with open(as_folder(unfinished), "rb"):
        assert train().status == "COMPLETED"
    assert not unfinished.exists()


def test_a_folder_whose_file_is_open_can_be_replaced():
    for name in ("old", "new"):
        Path(name).write_text(name)
        as_folder(Path(name))
    with open("old/rank-00000.h5") as reading:
        replace_folder(Path("new"), Path("old"))
        assert reading.read() == "old"
    assert [path.read_text() for path in Path("old").iterdir()] == ["new"]


def test_a_refused_launch_leaves_nothing_although_its_lock_was_open(renamed):
    with pytest.raises(milepost.UsageError, match="no run 'b'"):
        train(fork="b")
    assert renamed and not list(Path("runs").iterdir())


def test_another_failure_to_remove_is_still_an_error(monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    Path("folder").mkdir()
    monkeypatch.setattr("os.rmdir", refuse)
    with pytest.raises(PermissionError):
        remove_path(Path("folder"))
