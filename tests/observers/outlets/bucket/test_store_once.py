"""`store_once` in the bucket. Each root stands for a machine."""

import json
from pathlib import Path

from milepost.core.store.checkpoints.tensor_files import needed_by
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
    run = train(root="A", bucket=url, last=1)
    one, other = needed_by(run.checkpoints[-1].path)
    flip(Path("A/a/checkpoints/tensors", one))
    assert (command("verify", "--root", "A"), command("verify", "--repair", "--root", "A")) == (1, 0)

    seaweed.files.pipe_file(f"{url}/{tensors_in(url)[other]}", b"rot")
    train(root="A", bucket=url, last=2)
    assert (command("sync", url, "--fetch", "a", "--root", "B"), command("verify", "--root", "B")) == (0, 0)
    assert len(list(Path("B/a/checkpoints").glob("*.h5"))) == 3
