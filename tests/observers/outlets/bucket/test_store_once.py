"""`store_once` in the bucket. Each root stands for a machine."""

import json
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest

from milepost.core.store.checkpoints.checkpoint_file import CheckpointFile
from milepost.core.store.checkpoints.tensor_files import needed_by
from milepost.observers.outlets.bucket import download, upload
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.index import read_index
from tests.observers.outlets.bucket.test_own_loop import command
from tests.support.compare import assert_same_run
from tests.support.damage import flip
from tests.support.frozen_loop import train


def tensors_in(url):
    """The key of each tensor's one piece, by its name."""
    keys = Bucket(url).keys_under("a/data")
    assert keys == read_index(Bucket(url), "a").keys()
    return {key.split("/")[-2]: key for key in keys if "/tensors/" in key}


def test_a_tensor_is_sent_once_serves_a_fresh_machine_and_leaves_with_its_last_checkpoint(url, capsys):
    options = {"bucket": url, "edit_at": [1], "save_every": 2, "keep_first": False}
    train(root="A", last=4, **options)
    sent = tensors_in(url)
    run = train(root="B", **options)
    assert_same_run(run, train(root="plain", edit_at=[1], store_once=False))
    assert (tensors_in(url), len(sent)) == (sent, 4)
    assert json.loads(Bucket(url).read("a/index.json"))["format"] == 2

    capsys.readouterr()
    assert command("gc", "--keep-last", 1, "--apply", "--root", "B", "--json") == 0
    removed = {row["file"] for row in json.loads(capsys.readouterr().out)["bucket_files"]}
    assert tensors_in(url).keys() == sent.keys() - removed == needed_by(run.checkpoints[-1].path)


def test_the_folder_and_the_bucket_mend_each_other_s_tensors(url, seaweed):
    options = {"root": "A", "keep_last": 1, "keep_first": False}
    train(last=1, bucket=url, **options)
    [unsent] = train(last=2, **options).checkpoints  # The bucket has its tensors, and not the checkpoint.
    one, other = needed_by(unsent.path)
    flip(Path("A/a/checkpoints/tensors", one))
    assert (command("verify", "--root", "A"), command("verify", "--repair", "--root", "A")) == (1, 0)

    seaweed.files.pipe_file(f"{url}/{tensors_in(url)[other]}", b"rot")
    train(last=3, bucket=url, **options)
    assert (command("sync", url, "--fetch", "a", "--root", "B"), command("verify", "--root", "B")) == (0, 0)
    assert Path("B/a/checkpoints/step-00000003-attempt-0003.h5").exists()


def test_pruning_does_not_make_a_slow_upload_start_over_and_catches_up_at_the_end(url, monkeypatch):
    sent = Counter()
    is_sending = threading.Event()
    is_trained = threading.Event()
    send_pieces = upload.send_pieces

    def send_slowly(bucket, index, path, *arguments, **options):
        sent[path] += 1
        is_sending.set()
        assert is_trained.wait(30)
        return send_pieces(bucket, index, path, *arguments, **options)

    monkeypatch.setattr(upload, "send_pieces", send_slowly)

    def hold_up(run, step, model):
        assert is_sending.wait(30)
        if step == 3:
            run.wait()
            threading.Timer(0.2, is_trained.set).start()  # After the last save, as a rule.

    run = train(root="A", bucket=url, last=3, edit_at=[1], keep_last=1, keep_first=False, during=hold_up)
    assert "checkpoints/step-00000000-attempt-0001.h5" in sent and set(sent.values()) == {1}
    [last] = run.checkpoints
    assert {path.name for path in Path("A/a/checkpoints/tensors").iterdir()} == needed_by(last.path)
    assert tensors_in(url).keys() == needed_by(last.path)


def test_checkpoints_that_go_before_they_are_sent_do_not_have_their_tensors_read_again_and_again(url, monkeypatch):
    reads = Counter()
    read_piece = CheckpointFile.read_piece

    def counted(file, number, *arguments):
        if "once" in file.arrays[number]:
            reads[file.arrays[number]["once"][0]] += 1
        read_piece(file, number, *arguments)

    def examine(run, step, model):
        run.wait()
        if step == 1:
            uploads.append(upload.RunUpload(run.path, Bucket(url)))
        uploads[0]._unsent(uploads[0]._folder.attempts())

    uploads = []
    monkeypatch.setattr(CheckpointFile, "read_piece", counted)
    train(root="A", last=3, keep_last=1, keep_first=False, during=examine)
    assert set(reads.values()) == {1}


@pytest.mark.soak
def test_a_fetch_gets_a_tensor_again_that_was_pruned_meanwhile(url, monkeypatch):
    train(root="A", bucket=url, last=1)
    fetch = download.fetch_checkpoint

    def after_pruning(bucket, index, checkpoint, intact):
        shutil.rmtree(checkpoint.path.parent, ignore_errors=True)
        return fetch(bucket, index, checkpoint, intact)

    monkeypatch.setattr(download, "fetch_checkpoint", after_pruning)
    assert command("sync", url, "--fetch", "a", "--root", "B") == 0
    [checkpoint] = Path("B/a/checkpoints").glob("*.h5")
    assert command("verify", checkpoint) == 0
