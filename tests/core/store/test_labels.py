"""Labels through relaunches, forks and exports, and copies of them that were edited apart."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import milepost
from milepost.core.errors import DamageWarning, UsageError
from milepost.core.store.folder import RunFolder
from milepost.core.store.labels import LabelLog, Labels, wanted_labels


def labels_after(root, name="a", config=None, **options):
    with milepost.start(name, config, root=root, **options) as run:
        for _ in run.steps(1):
            pass
    run = milepost.open(root)[name]
    return run.tags, run.notes, run.group, run.project


def test_a_relaunch_undoes_no_edit_and_applies_what_it_changes(tmp_path):
    given = {"tags": ["z", "gone", "old"], "notes": "first", "group": "g", "project": "p"}
    assert labels_after(tmp_path, **given) == (["z", "gone", "old"], "first", "g", "p")
    RunFolder(tmp_path / "a").change_labels(lambda log: log.tagged(["mine"], ["gone"]).edited({"notes": ("edited",)}))
    assert labels_after(tmp_path, **given) == labels_after(tmp_path) == (["z", "old", "mine"], "edited", "g", "p")
    changed = {"tags": ["z", "gone", "new"], "notes": "second", "group": ""}
    assert labels_after(tmp_path, **changed) == (["z", "mine", "new"], "second", None, "p")
    assert labels_after(tmp_path, notes="first")[1] == "first"
    assert labels_after(tmp_path, "fork", fork="a@1", tags="own") == (["mine", "own"], None, None, "p")
    assert len(milepost.open(tmp_path)["a"].attempts) == 1


def test_a_run_without_stored_labels_has_those_of_its_config(tmp_path):
    labels_after(tmp_path, config={"tags": ["x", "y"]}, may_change="tags")
    (tmp_path / "a/labels.json").unlink()
    assert milepost.open(tmp_path)["a"].tags == ["x", "y"]
    assert labels_after(tmp_path, config={"tags": ["y", "z"]}, may_change="tags")[0] == ["y", "z"]
    (tmp_path / "a/labels.json").write_text("{")
    with pytest.warns(DamageWarning, match="labels.json is damaged"):
        assert milepost.open(tmp_path)["a"].tags == ["y", "z"]


def test_copies_that_were_edited_apart_join_alike_in_any_order():
    base = LabelLog().launched({"tags": ("a", "b"), "notes": ("old",)})
    copies = [
        base.tagged(["c"], ["a"]).edited({"notes": ("one",)}),
        base.tagged(remove=["b"]).edited({"notes": ("two",)}),
        base.tagged(remove=["b"]).tagged(["b"]),
        base,
    ]
    found = set()
    for first, *others in itertools.permutations(copies):
        for other in others:
            first = first.joined(other)
        found.add((*sorted(first.labels.tags), first.labels.notes))
    assert found == {("b", "c", "two\n\none")}


def test_a_comment_replaces_only_the_comment_before_it():
    log = LabelLog.from_launch({}, {"comment": "first"}).launched({"comment": ("second",)})
    assert log.labels == Labels(notes="second")
    log = log.edited({"notes": ("typed",)})
    assert log.launched({"comment": ("second",)}).labels.notes == "typed"
    assert log.launched({"comment": ("third",)}).labels.notes == "typed\n\nthird"


def test_edits_at_the_same_time_are_all_kept(tmp_path):
    labels_after(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tag: RunFolder(tmp_path / "a").change_labels(lambda log: log.tagged([tag])), "abcdefgh"))
    assert sorted(milepost.open(tmp_path)["a"].tags) == list("abcdefgh")


def test_bad_labels_are_refused_and_secrets_hidden(tmp_path):
    for bad in ({"tags": [""]}, {"tags": [1]}, {"tags": 1}, {"group": "a\nb"}, {"notes": "x" * 20_001}):
        with pytest.raises(UsageError, match=r"tag|group|notes"):
            milepost.start("a", root=tmp_path, **bad)
    assert not list(tmp_path.iterdir())
    assert "hunter22" not in repr(wanted_labels(["password=hunter22"], "see mongodb://me:hunter22@host/db"))
