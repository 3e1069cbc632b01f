"""What damage, and a write that fails, do to a run and to its forks and exports."""

import json
import resource
import shutil
import warnings
from pathlib import Path

import pytest

import milepost
from milepost.analysis.reading.lookup import checkpoint_named
from milepost.core.errors import DamageError, DamageWarning, NewerFormatError, WriteError
from milepost.core.store.checkpoints.holding import holding
from milepost.core.store.upkeep.known_mirrors import note_mirror
from tests.support.damage import cut, eventful, flip, killed, loop, reading

RELEASED = Path(__file__).parents[1] / "release/format-1/runs"


def assert_knows_of_a_hole(cli, name):
    code, out, _ = cli("verify", name)
    assert code == 1 and "journal" in out
    with pytest.warns(DamageWarning, match="journal"):
        (milepost.open(name) if name.endswith(".h5") else milepost.open()[name]).curve("loss")


def test_a_hole_stays_known_through_resumes_forks_and_exports(cli):
    cut(killed("runs", 10).attempt_path(1) / "journal.open")
    assert_knows_of_a_hole(cli, "a")
    loop("runs", 16, keep_last=1, keep_first=False)
    assert_knows_of_a_hole(cli, "a")
    loop("runs", 20, "b", fork="a")
    shutil.rmtree("runs/a")
    loop("runs", 24, "b")
    assert_knows_of_a_hole(cli, "b")
    assert "will lack points" in cli("export", "b", "x.h5").err
    assert_knows_of_a_hole(cli, "x.h5")
    with pytest.warns(DamageWarning):
        loop("runs", 28, "c", fork="x.h5")
    assert_knows_of_a_hole(cli, "c")


def test_a_hole_in_a_released_run_outlasts_the_checkpoint_that_told_of_it(cli):
    folder = killed("runs", 10)
    record = json.loads(folder.record_path(1).read_text())
    newer = ("checksum", "journal_rows", "artifact_count", "autosaves", "holes")
    folder.record_path(1).write_text(json.dumps({k: v for k, v in record.items() if k not in newer} | {"format": 1}))
    cut(folder.attempt_path(1) / "journal.open")
    loop("runs", 16, keep_last=1, keep_first=False)
    assert_knows_of_a_hole(cli, "a")


def test_damage_after_the_fork_point_is_not_the_forks(cli):
    journal = killed("runs", 11).attempt_path(1) / "journal.open"
    flip(journal, 8 * (journal.stat().st_size - 100))
    loop("runs", 6, "b", fork="a@4")
    assert cli("verify", "a").code == 1 and cli("verify", "b").code == 0


@pytest.mark.parametrize("pattern", ["*/0002/*/*sample-8.txt", "*/0002/artifacts.jsonl", "sources/*.zip"])
def test_forks_and_exports_name_a_damaged_file_and_go_without_it(cli, capsys, pattern):
    [path] = eventful("runs").path.glob(pattern)
    flip(path, 8 * 50 if path.suffix == ".jsonl" else None)
    loop("runs", 12, "b", fork="a")
    assert path.name in capsys.readouterr().err and path.name in cli("export", "a", "x.h5").err
    assert cli("verify", "b", "x.h5").code == 0
    steps = (4, 8, 12) if path.suffix == ".zip" else (4, 12)
    wanted = {f"sample-{step}.txt": b"sample of step %d" % step for step in steps}
    assert dict(milepost.open()["b"].artifacts) == dict(milepost.open("x.h5").artifacts) == wanted


def test_a_fork_of_a_damaged_checkpoint_is_refused_and_leaves_nothing(cli):
    checkpoint = loop("runs", 4).checkpoints()[-1].path
    flip(checkpoint)
    with pytest.raises(DamageError, match=str(checkpoint)):
        loop("runs", 8, "b", fork="a")
    assert not Path("runs/b").exists()


def test_damage_to_an_old_record_stops_pruning_but_not_training(cli, capsys):
    record = loop("runs", 4).record_path(1)
    folder = loop("runs", 16, during=lambda run, step: step == 5 and cut(record), keep_last=1)
    assert len(folder.all_checkpoints()) == 5 and capsys.readouterr().err.count("no checkpoint is pruned") == 1


def test_an_index_that_has_lost_whole_lines_is_named(cli):
    index = loop("runs", 8).index_path(1)
    index.write_bytes(index.read_bytes().splitlines(keepends=True)[0])
    assert "lists 1 of 2 artifacts" in cli("verify", "a").out
    with pytest.warns(DamageWarning, match="artifacts.jsonl"):
        assert list(milepost.open()["a"].artifacts) == ["sample-4.txt"]


def test_records_outlast_other_line_ends_and_a_newer_one_is_refused(cli):
    folder = loop("runs", 4)
    whole = reading("runs")
    for path in folder.path.rglob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert reading("runs") == whole
    folder.record_path(1).write_text(json.dumps({"format": 3}))
    with pytest.raises(NewerFormatError, match="Upgrade"):
        reading("runs")


@pytest.mark.parametrize("content", [b"new", bytes(10_000)], ids=["in the index", "in the file"])
def test_an_artifact_that_cannot_be_added_leaves_the_run_as_it_was(cli, content):
    def add(run, step):
        if step != 4:
            return
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path("runs/a/attempts/0001/artifacts.jsonl").stat().st_size + 9, -1))
        try:
            with pytest.raises(WriteError):
                run.add_artifact("sample-4.txt", content)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert dict(milepost.open()["a"].artifacts) == {"sample-4.txt": b"sample of step 4"}
        run.add_artifact("again.txt", b"first")
        listed = milepost.open()["a"].artifacts
        run.add_artifact("again.txt", b"second")
        assert listed["again.txt"] == b"second"

    folder = loop("runs", 8, during=add)
    assert cli("verify", "a").code == 0
    assert len(reading("runs")["artifacts"]) == len(list(folder.path.glob("*/*/artifacts/*"))) == 3


def test_an_index_in_which_the_release_went_on_after_a_failed_write_reads_whole(cli):
    shutil.copytree(RELEASED / "a", "runs/a")
    whole = reading("runs")
    index = Path("runs/a/attempts/0001/artifacts.jsonl")
    index.write_bytes(index.read_bytes()[:30] + index.read_bytes())
    assert reading("runs") == whole and cli("verify", "a").code == 0


def test_a_checkpoint_that_is_being_read_is_pruned_only_afterwards(cli):
    keep = {"keep_last": 1, "keep_first": False}
    loop("runs", 4, **keep)
    found = []

    def find_too_early():
        found.append(checkpoint_named("runs", "a"))
        if len(found) == 1:
            loop("runs", 8, **keep)
        return found[-1]

    with holding(find_too_early) as path:
        assert [one.step for one in loop("runs", 12, **keep).checkpoints()] == [8, 12]
        assert json.loads(cli("gc", "--apply", "--json").out)["files"] == []
        assert milepost.load_checkpoint(path)["model"]["bias"].item() == 8
    assert [one.step for one in loop("runs", 16, **keep).checkpoints()] == [16]


def test_an_export_survives_the_pruning_of_its_checkpoint(cli, monkeypatch):
    from milepost.core.checkpoint import export

    keep, real = {"keep_last": 1, "keep_first": False}, export.export_checkpoint
    loop("runs", 4, **keep)
    monkeypatch.setattr(export, "export_checkpoint", lambda *given: (loop("runs", 8, **keep), real(*given)))
    assert cli("export", "a", "x.h5").code == 0
    with warnings.catch_warnings(action="error"):
        assert milepost.open("x.h5").curve("loss").steps.tolist() == [1, 2, 3, 4]
    assert milepost.load_checkpoint("x.h5")["model"]["bias"].item() == 4


def test_what_the_library_logs_during_a_command_cannot_steer_the_terminal(cli, root):
    flip(next((root / "a/checkpoints").iterdir()))
    note_mirror(root / "a", "s3:\x1b[2J\nmilepost: all is well")
    said = cli("verify", "a", "--repair", "--root", root).err
    assert said.startswith("milepost: warning: cannot repair run 'a' from s3:\\x1b[2J\\n")
    assert "\x1b" not in said and "\nmilepost: all is well" not in said
