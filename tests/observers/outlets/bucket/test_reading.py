"""Reading runs where they lie in a bucket."""

import gc
import json
import os
import shlex
import tempfile
from pathlib import Path

import pytest

import milepost
from milepost.analysis.pages.advice import export_advice
from milepost.analysis.reading import bucket as reading
from milepost.core.errors import DamageWarning, NotFoundError
from milepost.core.store.journal import journal_writer
from milepost.core.store.lock import RunLock
from milepost.observers.outlets.bucket import index, small_files, upload
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.upload import RunUpload
from tests.observers.outlets.bucket.test_own_loop import command, train_until
from tests.support.own_loop import train


@pytest.fixture
def requests(url, monkeypatch):
    """The method and key of each request, as botocore makes it."""
    from aiobotocore.client import AioBaseClient

    made = []
    real = AioBaseClient._make_api_call

    def noting(client, operation, arguments):
        made.append((operation, arguments.get("Key", "")))
        return real(client, operation, arguments)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", noting)
    return made


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def test_commands_show_what_the_folder_shows_and_fetch_only_what_they_read(url, seaweed, requests, capsys):
    def during(run, step, state):
        run.log({"note": milepost.Text(f"step {step}")})

    train_until(4, name="a-1", tags=["base"])
    train("a-1", during=during)
    train("a-2", fork="a-1@8")
    command("pin", "a-1@4")
    command("sync", url)
    seaweed.files.pipe_file(f"{url}/tensorboard/events", b"no run")

    def printed(line, root):
        capsys.readouterr()
        requests.clear()
        assert command(*line.split(), "--root", root) == 0
        assert not [key for _, key in requests if "checkpoints" in key or "/texts/" in key]
        return capsys.readouterr().out.replace(str(Path(root).absolute() if root == "runs" else Path(root)), "")

    for line in ("show a-1 --json", "curves a-* --tails --x late", "ls --json"):
        assert printed(line, "runs") == printed(line, url), line
    assert not [key for _, key in requests if "journal" in key or "artifacts" in key]
    assert milepost.open(url)["a-1"].media("note")[-1].load() == "step 12"

    assert command("export", "a-1", "a.pth", "--root", url) == 2
    assert f"milepost sync {url} --fetch a-1" in capsys.readouterr().err
    assert command("sync", url, "--fetch", "a-*", "--root", "fetched", "--json") == 0
    assert (
        [one["name"] for one in json.loads(capsys.readouterr().out)] == list(milepost.open("fetched")) == ["a-1", "a-2"]
    )
    for name in ("a-3", "tensorboard", "../a-1"):
        with pytest.raises(NotFoundError, match="there is no run"):
            milepost.open(url)[name]


def test_the_commands_that_a_page_offers_work_once_the_run_is_fetched(url):
    train(last=2, root="elsewhere", bucket=url)
    run = milepost.open(url)["a"]
    advice = export_advice(run, run.checkpoints[-1])
    for line in advice.command.split(" && "):
        assert command(*shlex.split(line)[1:]) == 0
    assert milepost.open("a-2.h5").step == 2
    assert command("report", "-m", "loss", "--root", url) == 0


def test_a_kept_run_follows_the_bucket_at_the_cost_of_what_is_new(url, requests, monkeypatch):
    monkeypatch.setattr(small_files, "TAIL_BYTES", 1000)
    sender = RunUpload(Path("runs/a"), Bucket(url))
    fetched = []

    def poll():
        requests.clear()
        shown = run.status, run.step, run.metrics, run.curve("m").values.tolist()
        fetched.extend(key for operation, key in requests if operation == "GetObject" and "/data/" in key)
        return shown

    run = None
    with milepost.start("a", root="runs") as writer:
        for step in writer.steps(20_000):
            writer.log({"m": step})
            if step in (3, 500, 900, journal_writer.BLOCK_ROWS + 9, 2 * journal_writer.BLOCK_ROWS + 9):
                writer._attempt.view.flush()
                sender.update()
                run = run or milepost.open(url)["a"]
                assert poll() == ("RUNNING", step, ["m"], list(range(1, step + 1)))
                assert run._source.progress(run.attempts[-1]) == [step, 0]
    sender.update()
    assert poll() == ("COMPLETED", 20_000, ["m"], list(range(1, 20_001)))
    assert len(fetched) == len(set(fetched))

    monkeypatch.setattr(reading, "FRESH_SECONDS", 60)
    Bucket.swaps += 1  # As when that time is over.
    poll()
    assert [operation for operation, _ in requests] == ["HeadObject"]


def test_a_piece_that_was_replaced_since_the_last_look_is_no_damage(url, monkeypatch):
    monkeypatch.setattr(reading, "FRESH_SECONDS", 60)
    sender = RunUpload(Path("runs/a"), Bucket(url))
    with milepost.start("a", root="runs") as writer:
        writer.log({"m": 1})
        writer._attempt.view.flush()
        sender.update()
        run = milepost.open(url)["a"]
        swaps = Bucket.swaps
        writer.log({"m": 2})
    sender.update()
    Bucket.swaps = swaps  # As if another machine had written.
    assert run.curve("m").values.tolist() == [1, 2]


def test_a_run_is_running_while_its_heart_beats_even_through_a_long_upload(url, monkeypatch):
    monkeypatch.setattr(upload, "HEARTBEAT_SECONDS", 0)
    bucket = Bucket(url)
    sender = RunUpload(Path("runs/a"), bucket)
    beats = []

    def during(run, step, state):
        if step == 1:
            run.wait()
            sender.update()
            beats.append(index.read_index(bucket, "a").heartbeat)
            sender.update()  # With nothing to send.
            beats.append(index.read_index(bucket, "a").heartbeat)
        if step == 5:
            run.wait()
            with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
                patch.setattr(small_files.SmallFiles, "send", lambda *_: 1 / 0)  # It follows the checkpoint's pieces.
                sender.update()
            beats.append(index.read_index(bucket, "a").heartbeat)

    train(last=5, during=during)
    assert beats[0] < beats[1] < beats[2]
    run = milepost.open(url)["a"]  # The bucket has heard nothing of its end, as after a kill.
    assert run.status == "RUNNING"
    monkeypatch.setattr(index, "DEAD_AFTER_SECONDS", 0)
    assert run.status == "DEAD"
    sender.update()
    assert run.status == "COMPLETED" and index.read_index(bucket, "a").heartbeat is None


def test_damage_and_removal_are_told_in_the_buckets_terms_and_no_scratch_is_left(url, seaweed, scratch, monkeypatch):
    monkeypatch.setattr(reading, "FRESH_SECONDS", 0)
    train(last=2, bucket=url)
    for name in ("killed", "busy"):
        (scratch / f"milepost-scratch-{name}").mkdir()
    busy = RunLock(scratch / "milepost-scratch-busy" / "lock")
    busy.acquire()
    for folder in scratch.iterdir():
        os.utime(folder, (0, 0))
    runs = milepost.open(url)
    run = runs["a"]
    seaweed.files.rm(seaweed.files.find(f"{url}/a/data/attempts/0001/journal.sealed"))
    with pytest.warns(DamageWarning, match=f"{url}/a/attempts/0001/journal.sealed is damaged"):
        assert run.metrics == []

    seaweed.files.rm(f"{url}/a/index.json")
    with pytest.raises(NotFoundError, match="has been deleted"):
        run.attempts  # noqa: B018
    assert list(runs) == []
    train(last=1, root="other", bucket=url)
    assert run.step == 1

    del run, runs
    gc.collect()
    assert [path.name for path in scratch.iterdir()] == ["milepost-scratch-busy"]
    busy.release()
