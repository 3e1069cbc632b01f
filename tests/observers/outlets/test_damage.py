"""Damage does not spread to a mirror or from one, and a mirror's good copy comes back."""

import json
import os
import shutil
from pathlib import Path

import pytest
from pymongo import MongoClient

import milepost
from milepost.cli import main
from milepost.core.errors import DamageError, DamageWarning
from milepost.core.store.folder import RunFolder
from milepost.observers.outlets.bucket import small_files
from milepost.observers.outlets.bucket.client import Bucket
from milepost.observers.outlets.bucket.upload import RunUpload
from tests.support.damage import cut, eventful, flip, killed, loop, reading

RELEASED = Path(__file__).parents[2] / "release/format-1/runs"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Gives the exit code and all that was said."""
    monkeypatch.chdir(tmp_path)

    def call(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return stop.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture(params=["url", "mongo_url"], ids=["bucket", "mongodb"])
def mirror(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def mirrored(cli, mirror):
    """What a reader gets from the mirror. Of MongoDB, also what Omniboard draws."""

    def read():
        if mirror.startswith("mongodb"):
            with MongoClient(mirror) as client:
                database = client.get_default_database()
                drawn = {one["name"]: one["values"] for one in database.metrics.find()}
                return reading(mirror), drawn, database.runs.find_one()["artifacts"]
        shutil.rmtree("fetched", ignore_errors=True)
        assert cli("sync", mirror, "--root", "fetched", "--fetch", "a")[0] == 0
        return (reading("fetched"),)

    return read


def test_no_damaged_file_reaches_the_mirror_and_each_comes_back(cli, mirror, mirrored):
    folder = eventful("runs")
    assert cli("sync", mirror)[0] == 0
    whole, given = reading("runs"), mirrored()
    assert given[0] == whole
    patterns = [
        "*/0001/journal.sealed",
        "*/0002/journal.open",
        "*/0002/side/*/journal.sealed",
        "*/0002/artifacts.jsonl",
    ]
    patterns += ["*/0001/*/*sample-4.txt", "sources/*.zip"]
    for spoil, spoilt in ((flip, patterns), (cut, patterns), (flip, ["run.json", "*/0002/attempt.json"])):
        paths = [next(folder.path.glob(pattern)) for pattern in spoilt]
        for path in paths:
            spoil(path)
        code, said = cli("sync", mirror)
        assert code == 1 and "milepost verify a --repair" in said and any(str(path) in said for path in paths)
        assert mirrored() == given
        code, said = cli("verify", "a", "--repair")
        assert code == 0 and all(f"restored {path} from {mirror}" in said for path in paths), said
        assert reading("runs") == whole
    assert cli("sync", mirror)[0] == 0 and mirrored() == given


def test_a_mirror_that_is_behind_mends_a_killed_runs_journal_where_it_reaches(cli, mirror, mirrored):
    journal = killed("runs", 11, lambda run, step: step == 6 and cli("sync", mirror)).attempt_path(1) / "journal.open"
    good, curves = journal.read_bytes(), reading("runs")["curves"]
    flip(journal, 8 * (len(good) - 150))  # In step 9.
    assert cli("verify", "a", "--repair", mirror)[0] == 1
    journal.write_bytes(good)
    flip(journal, 8 * 200)  # In step 3.
    assert cli("sync", mirror)[0] == 1
    with pytest.warns(DamageWarning):
        root = mirror if mirror.startswith("mongodb") else "fetched"
        cli("sync", mirror, "--root", root, "--fetch", "a")
        assert milepost.open(root)["a"].curve("loss").steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert cli("verify", "a", "--repair", mirror)[0] == 0
    assert reading("runs")["curves"] == curves
    loop("runs", 12)
    assert cli("sync", mirror)[0] == 0 and mirrored()[0] == reading("runs")


def test_damage_that_no_mirror_has_seen_is_not_stored_as_good(cli, mirror, mirrored):
    folder = loop("runs", 8)
    paths = [folder.attempt_path(1) / "journal.sealed", next(folder.path.rglob("*sample-4.txt"))]
    good = [path.read_bytes() for path in paths]
    for path in paths:
        flip(path, 8 * path.stat().st_size - 1)
    code, said = cli("sync", mirror)
    assert code == 1 and all(str(path) in said for path in paths)
    assert cli("verify", "a", "--repair")[0] == 1
    root = mirror if mirror.startswith("mongodb") else "fetched"
    cli("sync", mirror, "--root", root, "--fetch", "a")
    run = milepost.open(root)["a"]
    with pytest.warns(DamageWarning):
        assert (len(run.curve("loss")), len(run.curve("rate"))) == (8, 0)
    with pytest.raises(DamageError, match="is missing"):
        run.artifacts["sample-4.txt"]
    for path, content in zip(paths, good, strict=True):
        path.write_bytes(content)
    assert cli("sync", mirror)[0] == 0 and mirrored()[0] == reading("runs")


def test_a_released_record_has_no_checksum_but_the_mirror_tells_that_it_changed(cli, mirror, mirrored):
    shutil.copytree(RELEASED / "a", "runs/a")
    assert cli("sync", mirror)[0] == 0
    given = mirrored()
    for name, old, new in (("0001/attempt.json", '"seed": ', '"seed": 1'), ("0002/artifacts.jsonl", "png", "jpg")):
        path = Path("runs/a/attempts", name)
        path.write_text(path.read_text().replace(old, new, 1).replace('"seed": 10', '"seed": 1'))
        code, said = cli("sync", mirror)
        assert code == 1 and name in said and mirrored() == given
        assert cli("verify", "a", "--repair")[0] == 0 and reading("runs") == given[0]


def test_a_released_run_that_is_only_behind_its_mirror_is_left_alone(cli, url):
    shutil.copytree(RELEASED / "a", "runs/a")
    assert cli("sync", url)[0] == 0
    path = Path("runs/a/attempts/0002/attempt.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"status": "RUNNING", "stopped": None, "step": None}))
    assert cli("sync", url)[0] == 0
    assert cli("verify", "a", "--repair") == (0, "a: intact\n")


def test_another_run_of_the_same_name_repairs_nothing(cli, mirror):
    loop("other", 4)
    assert cli("sync", mirror, "--root", "other")[0] == 0
    record = loop("runs", 4).record_path(1)
    cut(record)
    spoilt = record.read_bytes()
    code, said = cli("verify", "a", "--repair", mirror)
    assert code == 1 and "no copy of this run" in said and record.read_bytes() == spoilt


def test_a_checkpoint_and_a_lost_manifest_come_back_from_the_bucket(cli, url):
    folder = loop("runs", 8, bucket=url)
    checkpoint = folder.checkpoints()[1].path
    good = checkpoint.read_bytes()
    flip(checkpoint)
    (folder.path / "run.json").unlink()
    code, said = cli("verify", "--repair", "--json")
    assert code == 0 and checkpoint.read_bytes() == good
    assert [Path(one["file"]).name for one in json.loads(said)[0]["restored"]] == ["run.json", checkpoint.name]


def test_a_live_mirror_goes_on_past_damage_to_what_it_has_sent(cli, url):
    with milepost.start("a") as run:
        upload = RunUpload(run.path, Bucket(url))
        for step in run.steps(2 * 8192):
            run.log({"x": step})
            if step == 8192:
                run.wait()
                upload.update()
                flip(run.path / "attempts/0001/journal.sealed")
    upload.update()
    assert cli("verify", "a")[0] == 1
    assert cli("verify", "a", "--repair")[0] == 0
    assert milepost.open()["a"].curve("x").values.tolist() == list(range(1, 2 * 8192 + 1))


def test_a_live_mirror_does_not_send_rows_again_that_were_spoilt_since(cli, url):
    upload = RunUpload(Path("runs/a"), Bucket(url))

    def during(run, step):
        if step == 6:
            flip(run.path / "attempts/0001/journal.open", 8 * 200)
        if step in (5, 7):
            upload.update()

    killed("runs", 7, during)
    assert "journal.open" in upload.damage[0]
    assert cli("verify", "a", "--repair")[0] == 0
    assert milepost.open()["a"].curve("loss").steps.tolist() == list(range(1, 8))


def test_an_index_that_is_emptied_and_grows_again_costs_the_mirror_nothing(cli, mirror, mirrored):
    def during(run, step):
        if step == 5:
            run.add_artifact("early.txt", b"early")
            assert cli("sync", mirror)[0] == 0
            (run.path / "attempts/0001/artifacts.jsonl").write_bytes(b"")
            for number in range(3):
                run.add_artifact(f"late-{number}.txt", b"late")
            code, said = cli("sync", mirror)
            assert code == 1 and "artifacts.jsonl" in said

    loop("runs", 6, during=during)
    assert cli("verify", "a", "--repair")[0] == 0 and len(reading("runs")["artifacts"]) == 5
    assert cli("sync", mirror)[0] == 0 and mirrored()[0] == reading("runs")


def test_a_deleted_attempt_or_last_checkpoint_is_named_and_comes_back(cli, url):
    loop("runs", 4)
    folder = loop("runs", 8, bucket=url)
    whole, last = reading("runs"), folder.checkpoints()[-1].path
    shutil.rmtree(folder.attempt_path(2))
    assert cli("verify", "a")[0] == 1
    with pytest.raises(DamageError, match=r"0002/attempt\.json is missing"):
        loop("runs", 12)
    assert cli("verify", "a", "--repair")[0] == 0 and reading("runs") == whole
    last.unlink()
    assert f"{last} is missing" in cli("verify", "a")[1]
    assert cli("verify", "a", "--repair")[0] == 0 and last.exists()


def test_what_rots_in_a_buckets_journal_or_index_keeps_nobody_from_the_weights(cli, url, seaweed):
    loop("runs", 8, bucket=url)
    for key in [key for key in seaweed.files.find(url) if "journal.sealed" in key or "artifacts.jsonl" in key]:
        data = seaweed.files.cat_file(key)
        seaweed.files.pipe_file(key, data[:-5] + b"x" + data[-4:])
    code, said = cli("sync", url, "--root", "other", "--fetch", "a")
    assert code == 0 and said.count("fails its checksum") >= 2
    copy = RunFolder(Path("other/a"), warn=False)
    assert len(copy.checkpoints()) == 3 and len(copy.curve("loss").steps) == 8
    said = cli("verify", "other/a")[1]
    assert "journal.sealed" in said and "artifacts.jsonl" in said


def test_a_bucket_that_was_given_damage_does_not_hand_it_to_a_good_copy(cli, url, monkeypatch):
    killed("runs", 10, lambda run, step: step == 6 and shutil.copytree("runs", "older"))
    flip(Path("runs/a/attempts/0001/journal.open"), 8 * 200)
    flip(next(Path("runs").rglob("*sample-8.txt")))
    with monkeypatch.context() as patch:
        patch.setattr(small_files.Vetting, "damage", lambda self, path: [])  # As format 1's mirror, which sent all.
        cli("sync", url)
    code, said = cli("sync", url, "--root", "older", "--fetch", "a")
    assert code == 0 and f"{url}/a/attempts/0001/journal.open is damaged" in said
    assert "sample-8.txt is damaged" in said and not list(Path("older").rglob("*sample-8.txt"))
    assert RunFolder(Path("older/a"), warn=False).curve("loss").steps.tolist() == [1, 2, 3, 4, 5, 6]


def test_what_rots_in_mongodb_is_not_read_as_good(cli, mongo_url):
    loop("runs", 4)
    assert cli("sync", mongo_url)[0] == 0
    with MongoClient(mongo_url) as client:
        database, run = client.get_default_database(), milepost.open(mongo_url)["a"]
        database["milepost.chunks"].update_one({"name": "loss"}, {"$set": {"values": bytes(32)}})
        with pytest.warns(DamageWarning):
            assert len(run.curve("loss")) == 0
        database["fs.chunks"].update_one({"data": b"sample of step 4"}, {"$set": {"data": b"sample of step 5"}})
        with pytest.raises(DamageError, match="checksum"):
            run.artifacts["sample-4.txt"]
        record = database["milepost.records"].find_one({"kind": "attempt"})
        database["milepost.records"].update_one(
            record, {"$set": {"json": record["json"].replace("0.00125", "0.00025")}}
        )
        with pytest.raises(DamageError, match="checksum"):
            run.config  # noqa: B018


def test_a_copied_folder_never_takes_its_originals_place_in_mongodb(cli, mongo_url):
    def steps():
        return {name: (run._source.id, run.step) for name, run in milepost.open(mongo_url).items()}

    loop("runs", 4)
    cli("sync", mongo_url)
    shutil.copytree("runs/a", "runs/0-copy")
    loop("runs", 8, "0-copy")
    assert cli("sync", mongo_url)[0] == 0 and steps() == {"a": (1, 4), "0-copy": (2, 8)}
    assert reading(mongo_url) == reading("runs") and reading(mongo_url, "0-copy") == reading("runs", "0-copy")
    os.rename("runs/0-copy", "runs/b")
    assert cli("sync", mongo_url)[0] == 0 and steps() == {"a": (1, 4), "b": (2, 8)}
    shutil.copytree("runs", "backup")
    code, said = cli("sync", mongo_url, "--root", "backup")
    assert code == 1 and "it is a copy of" in said
    loop("backup", 4, rewind=0, mongo=mongo_url)
    assert reading(mongo_url) == reading("runs")
    os.rename("runs/a/run.json", "run.json")
    shutil.copytree("backup/a", "runs/c", ignore=shutil.ignore_patterns("0002", "*-0002.h5"))
    cli("sync", mongo_url)
    assert steps() == {"a": (1, 4), "b": (2, 8), "c": (3, 4)}
    os.rename("run.json", "runs/a/run.json")
    os.rename("runs", "moved")
    assert cli("sync", mongo_url, "--root", "moved")[0] == 0 and steps() == {"a": (1, 4), "b": (2, 8), "c": (3, 4)}
    assert milepost.open(mongo_url)["a"].checkpoints[-1].path.exists()
