"""Each root stands for a machine."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import xxhash

import milepost
from milepost.cli import main
from milepost.core.errors import DamageError, NewerFormatError, UsageError
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.verification import find_damage
from milepost.observers.outlets.bucket import mirror, small_files, upload
from milepost.observers.outlets.bucket.client import Bucket, BucketError, OvertakenError
from milepost.observers.outlets.bucket.index import read_index
from milepost.observers.outlets.bucket.restore import Restorer
from tests.support import mounts
from tests.support.compare import assert_same_run
from tests.support.mongod import free_port
from tests.support.own_loop import SCRIPT, train
from tests.support.processes import wait_until
from tests.support.resumed import amend, resumed
from tests.support.seaweed import KEY, SECRET


class Break(Exception):
    pass


def train_until(last_saved, **options):
    def during(run, step, state):
        if step == last_saved + 2:
            raise Break

    with pytest.raises(Break):
        train(during=during, **options)


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


def saved_steps(url, name="a"):
    index = read_index(Bucket(url), name)
    return sorted(int(path.split("-")[1]) for path in (index.files() if index else ()) if path.startswith("checkp"))


@pytest.mark.parametrize("cut_at", [22, 23])
def test_a_guard_finds_a_sound_checkpoint_on_another_machine(url, cut_at):
    """The weights are spoilt just before step 22 is saved. The first machine is lost before or after that shows."""

    def guarded(name, root, cut_at=None, **options):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters())
        options |= {"root": root, "save_every": 11, "keep_last": 1, "guard": milepost.Guard("loss")}
        with milepost.start(name, state={"model": model, "optimizer": optimizer}, **options) as run:
            for step in run.steps(30):
                if step == 23 and cut_at == 22:
                    raise Break
                loss = model(torch.randn(256, 3)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log({"loss": loss})
                if step == 22 and cut_at:
                    model.weight.data.fill_(1e6)
                if step == cut_at == 23:
                    break
        return milepost.open(root)[name]

    with pytest.raises((Break, milepost.MilepostError)):
        guarded("a", "A", cut_at, bucket=url)
    moved = guarded("a", "B", bucket=url)
    assert [(one.step, one.kind) for one in moved.incidents] == [(23, "transient")]
    assert moved.attempts[-1].base.step == 11
    assert_same_run(moved, guarded("clean", "A"))


def test_a_job_that_moves_away_and_back_is_one_unbroken_run(url, seaweed):
    train_until(4, root="A", bucket=url)
    train_until(8, root="B", bucket=url)
    assert [one.step for one in milepost.open("B")["a"].checkpoints] == [4, 8]
    before = seaweed.files.cat_file(f"{url}/a/index.json")
    assert command("sync", url, "--root", "A") == 1
    assert seaweed.files.cat_file(f"{url}/a/index.json") == before
    run = train(root="A", bucket=url)
    assert [attempt.base.step for attempt in run.attempts[1:]] == [4, 8]
    assert_same_run(run, train(root="whole"))
    assert command("sync", url, "--root", "C", "--fetch", "a") == 0
    assert [one.step for one in milepost.open("C")["a"].checkpoints] == [0, 4, 8, 12]
    assert list(find_damage(RunFolder(Path("C/a")))) == []
    assert_same_run(milepost.open("C")["a"], run)


def test_a_later_verdict_and_more_fingerprints_replace_those_of_a_stale_copy_and_never_the_reverse(url):
    resumed("A", "a", "unchecked")
    ours = RunFolder(Path("A/a"))
    theirs = RunFolder(Path("B/a"))
    for verdict in ("unchecked", "verified", "close", "diverged"):
        amend(ours.path, 2, verdict=verdict, status="RUNNING")
        with ours.fingerprints_path(2).open("a") as file:
            file.write('{"torn')
        assert command("sync", url, "--root", "A") == 0
        if theirs.exists():
            assert command("sync", url, "--root", "B") == 0
        assert command("sync", url, "--root", "B", "--fetch", "a") == 0
        assert theirs.read_attempt(2).verdict == verdict
        assert theirs.fingerprints_path(2).read_bytes() == ours.fingerprints_path(2).read_bytes()
    assert list(find_damage(theirs)) == []


def test_retention_applies_to_the_bucket_and_leaves_no_piece_behind(url, seaweed):
    keep = {"bucket": url, "save_every": 2, "keep_last": 1, "keep_every": 6}
    train_until(8, root="A", **keep)
    seaweed.files.pipe_file(f"{url}/a/data/checkpoints/step-00000010-attempt-0001.h5/000000000000-ab", b"half")
    assert train(root="B", last=14, **keep).attempts[1].base.step == 8
    assert saved_steps(url) == [0, 6, 12, 14]
    assert Bucket(url).keys_under("a/data") == read_index(Bucket(url), "a").keys()


def test_a_step_that_is_saved_again_replaces_its_earlier_save_in_the_bucket_and_in_a_fetched_copy(url):
    model = torch.nn.Linear(1, 1)
    with milepost.start("a", state={"model": model}, root="A") as run:
        for value in (1.0, 2.0):
            torch.nn.init.constant_(model.weight, value)
            run.save()
            run.wait()
            upload.RunUpload(Path("A/a"), Bucket(url)).update()
            assert command("sync", url, "--root", "B", "--fetch", "a") == 0
            if value == 1:
                shutil.copytree("B", "stale")
            (fetched,) = milepost.open("B")["a"].checkpoints
            assert fetched.path.read_bytes() == Path("A/a/checkpoints", fetched.path.name).read_bytes()
        entries = read_index(Bucket(url), "a").files()
        assert command("sync", url, "--root", "stale") == 0
        assert read_index(Bucket(url), "a").files() == entries
    assert Bucket(url).keys_under("a/data") == read_index(Bucket(url), "a").keys()


def test_a_damaged_checkpoint_in_the_bucket_is_passed_over(url, seaweed, capsys):
    train_until(8, root="A", bucket=url)
    (piece,) = [key for key in seaweed.files.find(url) if "step-00000008" in key]
    seaweed.files.pipe_file(piece, seaweed.files.cat_file(piece)[::-1])
    run = train(root="B", bucket=url)
    assert "fails its checksum" in capsys.readouterr().err
    assert run.attempts[1].base.step == 4
    assert_same_run(run, train(root="whole"))


def test_a_damaged_local_checkpoint_does_not_displace_the_buckets_last_good_one(url):
    keep = {"root": "A", "keep_last": 1, "keep_first": False}
    train_until(4, bucket=url, **keep)
    train(**keep).checkpoints[-1].path.write_bytes(b"rot")
    command("sync", url, "--root", "A")
    assert saved_steps(url) == [4]


def test_an_upload_that_is_cut_short_commits_nothing_and_pruning_during_one_is_harmless(url, monkeypatch):
    train_until(4, root="A", bucket=url)
    newest = train(root="A").checkpoints[-1].path
    monkeypatch.setattr(small_files, "PIECE_BYTES", 8192)

    class Watched(Bucket):
        def write_many(self, objects):
            for key, data in objects:
                super().write_many([(key, data)])
                if newest.name in key:
                    self.after_piece()

    bucket = Watched(url)
    bucket.after_piece = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        upload.RunUpload(Path("A/a"), bucket).update()
    assert saved_steps(url) == [0, 4]
    whole = newest.read_bytes()
    bucket.after_piece = lambda: newest.unlink(missing_ok=True)
    upload.RunUpload(Path("A/a"), bucket).update()
    assert command("sync", url, "--root", "B", "--fetch", "a") == 0
    assert milepost.open("B")["a"].checkpoints[-1].path.read_bytes() == whole


def test_a_run_is_fetched_and_continued_on_nfs_without_locks(url, monkeypatch):
    train_until(4, root="A", bucket=url)
    renamed = mounts.like_nfs(monkeypatch)
    mounts.without_flock(monkeypatch)
    assert train(root="B", bucket=url, keep_last=1).attempts[1].base.step == 4
    assert renamed and list(Path("B").iterdir()) == [Path("B/a")]
    assert saved_steps(url) == [0, 12]


def test_a_new_checkpoint_goes_before_the_backlog(url, monkeypatch):
    sent = []

    class Slow(Bucket):
        def swap(self, key, old, new):
            super().swap(key, old, new)
            sent.append({int(step) for step in re.findall(rb"checkpoints/step-(\d+)", new)}.difference(*sent))
            if sent == [{8}]:
                held_back.rename(newest)

    newest = train(root="A").checkpoints[-1].path
    held_back, outlet = newest.rename("later.h5"), mirror.BucketMirror(Slow(url))
    monkeypatch.setattr(upload, "_COMMIT_SECONDS", 600)
    outlet.start(RunFolder(Path("A/a")))
    wait_until(newest.exists)
    outlet.close()
    assert sent == [{8}, {12}, {4, 0}]


def test_another_run_of_the_same_name_and_a_split_history_are_refused(url):
    train_until(4, root="A", bucket=url)
    train_until(4, root="other")
    with pytest.raises(UsageError, match="another run named 'a'"):
        train(root="other", bucket=url)
    train_until(8, root="B", bucket=url)
    train_until(8, root="A")
    with pytest.raises(UsageError, match="continued both here and"):
        train(root="A", bucket=url)
    assert command("sync", url, "--root", "A") == 1
    shutil.move("A/a", "A/mine")
    assert command("sync", url, "--root", "A") == 0


def test_forks_and_rewinds_fetch_the_checkpoint_that_they_name(url):
    whole = train(root="A", bucket=url)
    assert_same_run(train("b", root="B", bucket=url, fork="a@4"), whole)
    assert train(root="C", bucket=url, rewind=8).attempts[-1].base.step == 8


def test_a_run_that_is_live_here_can_be_forked_and_fetched_where_only_the_bucket_has_a_checkpoint(url):
    train_until(8, root="A", bucket=url)

    def during(run, step, state):
        if step == 9:
            Restorer(Bucket(url)).reference(Path("B"), "a@5")
            assert [one.step for one in milepost.open("B")["a"].checkpoints] == [4, 8]
            assert command("sync", url, "--root", "B", "--fetch", "a") == 0

    run = train(root="B", bucket=url, during=during)
    assert [one.step for one in run.checkpoints] == [0, 4, 8, 12]
    assert list(find_damage(RunFolder(Path("B/a")))) == []


def test_without_a_local_run_a_bucket_that_fails_starts_nothing(url, monkeypatch):
    with pytest.raises(BucketError, match="NoSuchBucket"):
        train(root="A", bucket="s3://mistyped/x")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(BucketError, match=r"SignatureDoesNotMatch.*nothing was started"):
        train(root="A", bucket=url)
    for bad in (f"s3://{KEY}:{SECRET}@runs/x", f"s3://runs/x?secret={SECRET}", "s3://runs/../x", "runs/x"):
        with pytest.raises(UsageError, match="s3://BUCKET/PREFIX") as refusal:
            train(root="A", bucket=bad)
        assert SECRET not in str(refusal.value)
    assert not Path("A").exists()


@pytest.mark.soak
def test_with_a_local_run_a_refused_connection_changes_no_bit(url, seaweed, monkeypatch, capsys):
    train_until(4, root="A", bucket=url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    said = []

    def await_a_failure(run, step, state):
        wait_until(lambda: said.append(capsys.readouterr().err) or "keeps trying" in "".join(said))

    assert_same_run(train(root="A", bucket=url, during=await_a_failure), train(root="whole"))
    assert f"milepost sync {url} --root" in capsys.readouterr().err
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweed.endpoint)
    assert command("sync", url, "--root", "A") == 0
    assert saved_steps(url) == [0, 4, 8, 12]


def test_a_frozen_server_holds_up_neither_steps_nor_the_exit_and_the_mirror_catches_up(
    url, seaweed, monkeypatch, capsys
):
    monkeypatch.setattr(mirror, "SILENCE_SECONDS", 0.5)

    def during(run, step, state):
        if step == 10:
            seaweed.process.send_signal(signal.SIGCONT)
            wait_until(lambda: saved_steps(url) == [0, 4, 8])
        if step in (1, 10):
            seaweed.process.send_signal(signal.SIGSTOP)

    try:
        assert train(root="A", bucket=url, during=during).status == "COMPLETED"
    finally:
        seaweed.process.send_signal(signal.SIGCONT)
    assert "To send the rest" in capsys.readouterr().err


def test_sigterm_with_forked_workers_leaves_its_checkpoint_in_the_bucket_and_no_key_anywhere(url, launch, tmp_path):
    options = {"root": "A", "workers": 2, "at": [[6, "signal", "SIGTERM"]]}
    launch(SCRIPT, json.dumps(options), env={"MILEPOST_BUCKET_URL": url}).expect(128 + signal.SIGTERM)
    run = train(root="B", bucket=url)
    assert run.attempts[1].base.step == 6
    assert_same_run(run, train(root="whole"))
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY.encode() not in stored and SECRET.encode() not in stored


def test_an_update_costs_no_more_late_in_a_run_than_early(url):
    sent = []

    class Counting(Bucket):
        def write_many(self, objects):
            super().write_many((key, data) for key, data in objects if not sent.append(len(data)))

        def swap(self, key, old, new):
            sent.append(len(new))
            super().swap(key, old, new)

    costs = []
    with milepost.start("a", root="A") as run:
        uploading = upload.RunUpload(run.path, Counting(url))
        for step in run.steps(8 * 8192):
            run.log({"x": step, "y": -step})
            if step % 1024 == 0:
                run.add_artifact(f"note-{step}", b"x")
            if step % 8192 == 0:
                run.wait()
                uploading.update()
                costs.append(sum(sent))
                sent.clear()
    assert max(costs[2:]) < 1.1 * costs[1] < Path("A/a/attempts/0001/journal.sealed").stat().st_size / 6
    uploading.update()
    assert read_index(Bucket(url), "a").pages
    assert command("sync", url, "--root", "B", "--fetch", "a") == 0
    assert milepost.open("B")["a"].curve("x").values.tolist() == list(range(1, 8 * 8192 + 1))
    assert list(find_damage(RunFolder(Path("B/a")))) == []


def test_an_index_that_is_newer_damaged_or_leads_outside_is_refused(url, seaweed, tmp_path):
    train_until(0, root="A", bucket=url)
    index = json.loads(seaweed.files.cat_file(f"{url}/a/index.json"))

    def expect(error, match, record):
        seaweed.files.pipe_file(f"{url}/a/index.json", json.dumps(record).encode())
        with pytest.raises(error, match=match):
            train(root="B", bucket=url)

    expect(NewerFormatError, "Upgrade", {**index, "format": 3})
    expect(DamageError, "checksum", {**index, "uid": "x"})
    for path in ("../../out", str(tmp_path / "out")):
        body = {key: index[key] for key in ("uid", "history", "pages")} | {"recent": {path: [[], 0, True]}}
        checksum = xxhash.xxh3_64_hexdigest(json.dumps(body, separators=(",", ":")).encode())
        expect(DamageError, "no file of a run", {"format": 1, "checksum": checksum, **body})
    assert not Path("out").exists() and not Path("B").exists()


def test_a_write_between_the_look_and_the_swap_is_not_overwritten(url):
    class Racing(Bucket):
        def read(self, key):
            seen = super().read(key)
            self.write_many([(key, b"theirs" + (seen or b""))])
            return seen

    for old in (None, b"theirs"):
        with pytest.raises(OvertakenError):
            Racing(url).swap("x", old, b"mine")
    assert Bucket(url).read("x") == b"theirstheirs"


def test_a_pin_from_another_machine_holds_until_it_is_taken_off(url):
    keep = {"root": "A", "bucket": url, "keep_last": 1, "keep_first": False}
    train_until(4, **keep)
    for words in (("pin", "a@4"), ("pin", "a@4", "--remove"), ("sync", url)):  # Its own past pins change nothing.
        assert command(*words, "--root", "A") == 0
    for words in (("sync", url, "--fetch", "a"), ("pin", "a@4"), ("sync", url)):
        assert command(*words, "--root", "laptop") == 0
    assert command("sync", url, "--root", "A") == 0
    assert [one.step for one in train(last=8, **keep).checkpoints] == saved_steps(url) == [4, 8]
    assert command("pin", "a@4", "--remove", "--root", "A") == 0
    train(**keep)
    assert saved_steps(url) == [12]


def test_snapshots_and_pins_that_a_resume_does_not_need_are_kept(url):
    keep = {"bucket": url, "keep_last": 2}
    train_until(8, root="A", **keep)
    folder = RunFolder(Path("A/a"))
    fourth = folder.checkpoints()[1]
    folder.ema_snapshots_path.mkdir()
    shutil.copy(fourth.path, folder.ema_snapshot_path(fourth.position))
    folder.pin_path(fourth).parent.mkdir()
    folder.pin_path(fourth).touch()
    assert command("sync", url, "--root", "A") == 0
    train(root="B", last=16, **keep)
    assert saved_steps(url) == [0, 4, 12, 16]
    assert RunFolder(Path("B/a")).all_ema_snapshots() == []
    assert command("sync", url, "--root", "B", "--fetch", "a") == 0
    assert [one.path.read_bytes() for one in RunFolder(Path("B/a")).all_ema_snapshots()] == [fourth.path.read_bytes()]
