"""Media, and runs that were imported, in both mirrors."""

import shutil
from pathlib import Path

import pytest
from pymongo import MongoClient
from torch.utils.tensorboard import SummaryWriter

import milepost
from milepost.cli import main
from milepost.core.store.artifacts import ArtifactWriter, EncodedMedium
from tests.support.own_loop import train


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(words))
    return stop.value.code


def media(run):
    return {name: [(one.step, one.caption, one.read()) for one in run.media(name)] for name in run.media_names}


def show(run, step, state):
    weights = next(state["model"].parameters())
    run.log({"a/b": milepost.Image(weights, "weights"), "bins": milepost.Histogram(weights)})
    run.log({"text": [milepost.Text(""), milepost.Text(str(step))]})
    run.alert("a record that has alerts is compared with the mirror's, too")


def test_media_reach_both_mirrors_and_either_repairs_them(url, mongo_url):
    train(last=5, during=show, bucket=url)
    assert command("sync", mongo_url) == 0
    train(last=6, during=show, bucket=url, rewind=4)
    assert command("sync", mongo_url) == 0
    expected = media(milepost.open("runs")["a"])
    assert [len(items) for items in expected.values()] == [6, 6, 12]
    assert command("sync", url, "--fetch", "a", "--root", "other") == 0
    for place in (mongo_url, url, "other"):
        assert media(milepost.open(place)["a"]) == expected
    with MongoClient(mongo_url) as client:
        listed = {one["name"] for one in client.get_default_database().runs.find_one()["artifacts"]}
    assert listed == {"a_b_00000006.png", "bins_00000006.json", "text_00000006.txt"}

    for mirror in (mongo_url, url):
        shutil.rmtree("runs/a/attempts/0001/images")
        Path("runs/a/attempts/0002/artifacts.jsonl").write_text("")
        assert command("verify", "a") == 1
        assert command("verify", "a", mirror, "--repair") == 0
        assert media(milepost.open("runs")["a"]) == expected


def test_an_imported_run_needs_no_checkpoint_to_reach_the_bucket(url, monkeypatch):
    for steps in ([1, 2, 3], [3, 4]):
        with SummaryWriter("logs") as writer:
            for step in steps:
                writer.add_scalar("loss", steps[0], step)
    monkeypatch.setenv("MILEPOST_BUCKET_URL", url)
    assert command("import", "logs") == 0
    assert milepost.open(url)["logs"].curve("loss").values.tolist() == [1, 1, 3, 3]
    assert command("sync", url, "--fetch", "logs", "--root", "other") == 0


def attach_notes(root, steps):
    """As a replay does."""
    notes = [EncodedMedium(step, "note", "text", {"number": 0, "time": 0.0}, b"hindsight") for step in steps]
    ArtifactWriter(Path(root, "a/attempts/0001"), 1).add_media(notes)


def test_media_that_two_machines_add_are_joined_and_neither_is_taken_for_damaged(url):
    def during(run, step, state):
        run.log({"text": milepost.Text(str(step))})
        run.wait()
        if step == 5:
            assert command("sync", url) == 0
            assert command("sync", url, "--fetch", "a", "--root", "other") == 0
            attach_notes("other", [1, 2])
            assert command("sync", url, "--root", "other") == 0
        if step == 6:
            assert command("sync", url) == 0
            attach_notes("other", [3, 4])
            assert command("sync", url, "--root", "other") == 0

    train(last=7, during=during)  # The bucket has yet to get the text of step 7.
    assert command("sync", url, "--fetch", "a") == 0
    assert command("sync", url) == 0
    assert command("sync", url, "--fetch", "a", "--root", "other") == 0
    for place in ("runs", "other", url):
        counts = {name: len(items) for name, items in media(milepost.open(place)["a"]).items()}
        assert counts == {"note": 4, "text": 7}
