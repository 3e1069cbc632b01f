"""`milepost gc` in the bucket. Each root stands for a machine."""

import json
from pathlib import Path

import pytest

import milepost
from milepost.core.store.upkeep.known_mirrors import note_mirror
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import read_index
from tests.observers.outlets.bucket.test_own_loop import command, saved_steps, train_until
from tests.support.compare import assert_same_run
from tests.support.own_loop import train


def gc(*words, root="A"):
    return command("gc", "a", "--apply", "--root", root, *words)


def local_steps(root="A"):
    return [one.step for one in milepost.open(root)["a"].checkpoints]


def test_gc_shows_and_then_removes_in_both_places_and_leaves_no_piece_behind(url, seaweed, capsys):
    train(root="A", bucket=url)
    seaweed.files.pipe_file(f"{url}/a/data/checkpoints/step-00000002-attempt-0001.h5/000000000000-ab", b"half")
    capsys.readouterr()
    assert command("gc", "--keep-last", 1, "--root", "A", "--json") == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["bucket_files"] == [{**row, "bucket": url} for row in shown["files"]]
    assert saved_steps(url) == [0, 4, 8, 12]
    assert gc("--keep-last", 1) == 0
    assert f"MiB from {url}" in capsys.readouterr().out
    assert local_steps() == saved_steps(url) == [0, 12]
    assert Bucket(url).keys_under("a/data") == read_index(Bucket(url), "a").keys()


def test_what_a_machine_merely_lacks_goes_only_by_a_rule_and_never_against_a_pin(url):
    train(root="A", bucket=url)
    assert gc("--keep-last", 2, "--bucket", "") == 0
    Path("A/a/checkpoints/step-00000008-attempt-0001.h5").unlink()
    assert (command("sync", url, "--root", "A"), gc("--abandoned")) == (0, 0)
    assert (local_steps(), saved_steps(url)) == ([0, 12], [0, 4, 8, 12])
    for words in (("sync", url, "--fetch", "a"), ("pin", "a@4"), ("sync", url)):
        assert command(*words, "--root", "laptop") == 0
    assert gc("--keep-last", 1) == 0
    assert saved_steps(url) == [0, 4, 12]


def test_a_bucket_that_is_behind_keeps_what_it_would_resume_from_until_it_has_caught_up(url):
    train(root="A", bucket=url)
    train(root="A", rewind=4, last=6)
    assert gc("--abandoned", "--keep-last", 1) == 0
    assert (local_steps(), saved_steps(url)) == ([0, 6], [0, 12])
    assert command("sync", url, "--root", "A") == 0
    assert saved_steps(url) == [0, 6]


def test_what_went_while_the_bucket_was_not_there_goes_at_the_next_sync(url, monkeypatch, capsys):
    train(root="A", bucket=url)
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        assert gc("--keep-last", 2) == 1
    assert f"is left alone in {url}" in capsys.readouterr().err
    train(root="A", last=16, keep_last=2)  # The bucket never hears of this policy.
    train(root="A", last=20)
    assert saved_steps(url) == [0, 4, 8, 12]
    assert command("sync", url, "--root", "A") == 0
    assert local_steps() == saved_steps(url) == [0, 12, 16, 20]


def test_the_checkpoint_before_a_damaged_one_stays(url, seaweed):
    whole = train(root="A", bucket=url)
    (piece,) = [key for key in seaweed.files.find(url) if "step-00000012" in key]
    seaweed.files.pipe_file(piece, b"rot")
    assert gc("--keep-last", 1) == 0
    assert saved_steps(url) == [0, 8, 12]
    assert_same_run(train(root="B", bucket=url), whole)


@pytest.mark.soak
def test_a_forks_start_stays_until_the_fork_is_in_the_bucket(url):
    train(root="A", bucket=url)
    train("b", root="A", fork="a@4", last=6)
    note_mirror(Path("A/b"), url)  # As when its first upload has begun.
    assert gc("--keep-last", 1) == 0
    assert saved_steps(url) == [0, 4, 12]
    assert (command("sync", url, "--root", "A"), gc()) == (0, 0)
    assert (saved_steps(url), saved_steps(url, "b")) == ([0, 12], [4, 6])


@pytest.mark.parametrize("later", [pytest.param("attempt", marks=pytest.mark.soak), "points"])
def test_a_stale_copy_removes_nothing_from_the_bucket(url, capsys, later):
    def fetch_half_way(run, step, state):
        if step == 9:
            run.wait()
            assert (command("sync", url, "--root", "B"), command("sync", url, "--root", "A", "--fetch", "a")) == (0, 0)

    if later == "attempt":
        train_until(8, root="A", bucket=url)
        train(root="B", bucket=url)
    else:
        train(root="B", during=fetch_half_way)
        assert command("sync", url, "--root", "B") == 0
    assert gc("--keep-last", 1) == 1
    assert "--fetch a" in capsys.readouterr().err
    assert saved_steps(url) == [0, 4, 8, 12]
