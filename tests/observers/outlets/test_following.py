"""A mirror that follows a training run looks only at what is new. It must end up with what a first sync would send."""

import sys
import time
from pathlib import Path

import bson
import pytest
from pymongo import MongoClient, monitoring

import milepost
from milepost.core.store.artifacts import ArtifactWriter, EncodedMedium
from milepost.core.store.folder import RunFolder
from milepost.core.store.records import TEXT, Position
from milepost.core.store.side_journals import attach_new
from milepost.observers.outlets.bucket import small_files
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import read_index
from milepost.observers.outlets.bucket.upload import RunUpload
from milepost.observers.outlets.mongo import chunks
from milepost.observers.outlets.mongo.sync import RunSync
from tests.support.damage import flip
from tests.support.growing import GrowingRun
from tests.support.own_loop import train

_opened = []  # A hook cannot be taken off, so it fills the last of these lists, if there is one.


def _note_opening(event, arguments):
    if _opened and event == "open":
        _opened[-1].append(str(arguments[0]))


sys.addaudithook(_note_opening)


class Traffic(monitoring.CommandListener):
    def __init__(self):
        self.sizes = []

    def started(self, event):
        self.sizes.append(len(bson.encode(event.command)))

    def succeeded(self, event):
        pass

    def failed(self, event):
        pass


@pytest.fixture
def run(url):
    train(last=2)
    run = GrowingRun(Path("runs/a"))
    yield run
    run.end()


def described(database):
    document = database.runs.find_one()
    del document["heartbeat"], document["milepost"]["writer"], document["milepost"]["fingerprint"]
    del document["info"]["metrics"]  # A live run's curves are not drawn at every update.
    document["milepost"] = {key: value for key, value in document["milepost"].items() if value is not None}
    return document


def contents(run):
    media = {name: [(one.step, one.read()) for one in run.media(name)] for name in run.media_names}
    frame = run.frame()
    points = frame.to_numpy().tobytes(), list(frame.index), list(frame.columns)
    return points, media, dict(run.artifacts), [one.position for one in run.checkpoints], run.step, run.tags


def test_whatever_a_training_run_gains_reaches_both_mirrors_with_the_next_update(run, url, mongo_url, db, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_PIECES", 3)
    monkeypatch.setattr(small_files, "TAIL_BYTES", 1)
    monkeypatch.setattr(small_files, "_MAX_SHORT_PIECES", 3)
    folder = run.folder
    bucket = Bucket(url)
    live = RunSync(folder.path, db)
    upload = RunUpload(folder.path, bucket)
    replayed = EncodedMedium(1, "replayed", TEXT, {"number": 0, "time": time.time()}, b"Added later.")
    changes = [
        lambda: (run.save(8), run.add_files(5), run.print("early\n" * 9000), run.relaunch()),
        lambda: (run.add_media(2), run.add_files(1), run.save(), run.artifacts.add(run.step, "twice", b"1")),
        lambda: (run.artifacts.add(run.step, "twice", b"2"), run.add_media(1), run.print("late\n" * 5000)),
        lambda: attach_new(folder, Position(1, 2), {"score": 0.5}),
        lambda: ArtifactWriter(folder.attempt_path(1), 1).add_media([replayed]),
        lambda: (run.save(), folder.change_labels(lambda log: log.edited({"tags": ("good",)}))),
    ]
    for change in changes:
        change()
        run.log(3, lambda step: ("loss", f"at_{step % 7}"))
        run.print(f"step {run.step}\n")
        live.sync()
        upload.update()
        expected = contents(milepost.open("runs")["a"])
        assert contents(milepost.open(mongo_url)["a"]) == expected
        if change in changes[2::3]:  # Reading the bucket takes longer.
            assert contents(milepost.open(url)["a"]) == expected

    with MongoClient(f"{mongo_url}_first") as client:
        RunSync(folder.path, client.get_default_database()).sync()
        first = described(client.get_default_database())
    assert described(db) == first
    output = "".join(folder.output_path(number).read_text() for number in (2, 3))
    note, _, tail = described(db)["captured_out"].partition("\n")
    assert (note, tail) == (f"[… the rest is in {folder.output_path(2)}]", output[-(2**16) :].partition("\n")[2])

    index = read_index(bucket, "a")
    assert bucket.keys_under("a/data") == index.keys()
    log = "attempts/0003/output.log"
    pieces = [bucket.read(index.key(log, piece)) for piece in index.entry(log).pieces]
    assert (b"".join(pieces), len(pieces)) == (folder.output_path(3).read_bytes(), 3)


def test_an_update_opens_and_sends_no_more_when_launches_checkpoints_and_artifacts_have_piled_up(run, url, mongo_url):
    traffic = Traffic()

    def work():
        """The files that an update opens, MongoDB's commands, and their bytes."""
        for is_counted in (False, True):
            run.log(1)
            run.add_media(1)
            run.save()
            traffic.sizes.clear()
            _opened.append([])
            live.sync()
            upload.update()
            opened = [path for path in _opened.pop() if path.startswith(str(run.folder.path))]
            if is_counted:
                return len(opened), len(traffic.sizes), sum(traffic.sizes)

    with MongoClient(mongo_url, event_listeners=[traffic]) as client:
        live = RunSync(run.folder.path, client.get_default_database())
        upload = RunUpload(run.folder.path, Bucket(url))
        run.save(4)
        run.add_files(4)
        few = work()
        run.add_files(12)
        run.save(12)
        for _ in range(4):
            run.relaunch()
        many = work()
    assert many[0] <= few[0]
    assert many[1] <= few[1]
    assert many[2] < few[2] + 100


def test_a_checkpoint_that_is_damaged_while_it_waits_its_turn_is_not_sent(url):
    train(last=6, save_every=2)
    folder = RunFolder(Path("runs/a"))
    upload = RunUpload(folder.path, Bucket(url))
    upload.update(give_way=lambda: True)
    *older, waiting, newest = folder.checkpoints()
    sent = milepost.open(url)["a"]
    assert [one.step for one in sent.checkpoints] == [newest.step]

    flip(waiting.path)
    upload.update()
    assert [one.step for one in sent.checkpoints] == [one.step for one in (*older, newest)]
    (damage,) = upload.damage
    assert waiting.path.name in damage
