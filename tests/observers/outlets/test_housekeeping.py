"""Labels, `mv` and `rm` with a real MongoDB and a real bucket. Each root stands for a machine."""

import itertools
import shutil
from pathlib import Path

import pytest
from pymongo.collection import Collection
from pymongo.errors import AutoReconnect

import milepost
from milepost.cli import main
from milepost.core.store.folder import RunFolder
from milepost.core.store.upkeep.known_mirrors import note_mirror
from milepost.observers.outlets.board.follower import Follower
from milepost.observers.outlets.bucket.client import Bucket, BucketError
from milepost.observers.outlets.mongo import connection
from milepost.observers.outlets.mongo.address import parse_address
from milepost.observers.outlets.mongo.sync import RunSync
from tests.support.mongod import free_port
from tests.support.processes import wait_until

OF_RUNS = (
    "runs",
    "metrics",
    "fs.files",
    "fs.chunks",
    *(f"milepost.{one}" for one in ("chunks", "journals", "records")),
)


@pytest.fixture
def cli(capsys, url):
    def call(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        said = "".join(capsys.readouterr())
        assert code in (None, stop.value.code), said
        return stop.value.code if code is None else said

    return call


@pytest.fixture
def sync(cli, mongo_url, url):
    return lambda root="runs": [cli("sync", mirror, "--root", root) for mirror in (mongo_url, url)]


def train(name, last=1, **options):
    with milepost.start(name, **options) as run:
        for step in run.steps(last):
            run.log({"loss": step, "bad": float("nan")})
            run.add_artifact("sample.txt", f"{name} {step}".encode())
    return run


def stored(db, url):
    ids = {name: db[name].distinct("_id") for name in (*OF_RUNS, "milepost.names")}
    return {**{name: found for name, found in ids.items() if found}, **dict.fromkeys(Bucket(url).keys_under(""))}


def labels(root, name="a"):
    run = milepost.open(root)[name]
    return sorted(run.tags), run.notes


def test_edits_in_omniboard_in_the_folder_and_on_another_machine_are_all_kept(cli, sync, db, mongo_url, url):
    train("a", tags=["given", "dropped"], notes="first")
    sync()
    cli("sync", url, "--fetch", "a", "--root", "B")
    db.runs.update_one({}, {"$set": {"omniboard.tags": ["given", "typed"], "omniboard.notes": "in Omniboard"}})
    assert labels(mongo_url) == (["given", "typed"], "in Omniboard")
    cli("tag", "a", "far", "--root", "B")
    assert "are kept" in cli("note", "a", "in the shell")
    expected = labels("runs")
    assert (expected[0], sorted(expected[1].split("\n\n"))) == (
        ["far", "given", "typed"],
        ["in Omniboard", "in the shell"],
    )
    train("a", tags=["given", "dropped"], notes="first", root="B", bucket=url)
    assert [labels(root) for root in ("runs", "B", mongo_url, url)] == [expected] * 4
    cli("tag", "a", "typed", "--remove", "--root", url)
    db.runs.update_one({}, {"$set": {"omniboard.notes": ""}})
    sync()
    sync()
    assert [labels(root) for root in ("runs", mongo_url, url)] == [(["far", "given"], None)] * 3
    Path("runs/a/labels.json").write_text("{")
    assert "restored" in cli("verify", "a", "--repair")
    assert labels("runs") == (["far", "given"], None)


def test_what_was_typed_on_a_document_of_format_1_is_kept(cli, db, mongo_url):
    train("a", config={"tags": ["removed", "kept"]})
    cli("sync", mongo_url)
    Path("runs/a/labels.json").unlink()
    former = {"milepost.tags": ["removed", "kept"], "omniboard": {"tags": ["kept", "typed"], "notes": "good"}}
    db.runs.update_one({}, {"$set": former, "$unset": {"milepost.labels": True}})
    assert labels(mongo_url) == (["kept", "typed"], "good")
    train("a", 2, config={"tags": ["removed", "kept"]})
    cli("sync", mongo_url)
    assert labels("runs") == labels(mongo_url) == (["kept", "typed"], "good")


def test_a_run_that_is_live_elsewhere_takes_labels_but_stays(cli, db, mongo_url, url, monkeypatch):
    monkeypatch.setattr("milepost.observers.outlets.mongo.mirror.UPDATE_SECONDS", 0.1)
    with milepost.start("a", root="far", mongo=mongo_url, bucket=url) as run:
        for _ in run.steps(1):
            wait_until(lambda: db.runs.find_one() and Bucket(url).read("a/index.json"))
            cli("sync", url, "--fetch", "a")
            for root in ("runs", mongo_url, url):
                assert "is live" in cli("rm", "a", "--yes", "--root", root, code=2)
            assert "is live" in cli("mv", "a", "b", code=2)
            cli("tag", "a", "here")
            db.runs.update_one({}, {"$set": {"omniboard.notes": "typed"}})
            wait_until(lambda: labels("far")[1] == "typed")
    assert labels("far") == labels(url) == (["here"], "typed")


def test_rm_takes_all_of_a_run_and_nothing_of_another(cli, sync, db, mongo_url, url, monkeypatch):
    train("other")
    sync()
    before = stored(db, url)
    train("a", 2)
    train("deleted")
    sync()
    db.runs.delete_one({"milepost.name": "deleted"})
    shutil.copytree("runs/a", "copies/a")
    train("a", root="namesake")
    with_a = stored(db, url)
    monkeypatch.setenv("MILEPOST_MONGO_URL", mongo_url)
    monkeypatch.setenv("MILEPOST_BUCKET_URL", url)
    for root in ("copies", "namesake"):
        cli("rm", "a", "--yes", "--root", root)
    assert stored(db, url) == with_a
    cli("rm", "a", "deleted", "--yes")
    assert stored(db, url) == before
    shutil.rmtree("runs/other")
    db.runs.delete_one({})
    for root in (mongo_url, url):
        cli("rm", "*", "--yes", "--root", root)
    assert stored(db, url) == {}


def test_rm_clears_a_run_whose_index_is_damaged(cli, url):
    train("a", bucket=url)
    for words in (("*", "--root", url), ("a",)):
        Bucket(url).write_many([("a/index.json", b"{")])
        assert f"milepost rm a --root {url}" in cli("mv", "a", "b", code=1)
        cli("rm", *words, "--yes")
        assert not Bucket(url).keys_under("")
        cli("sync", url)


@pytest.mark.parametrize("before", ["fs.files", pytest.param("fs.chunks", marks=pytest.mark.soak)])
def test_a_run_that_first_syncs_during_rm_keeps_the_sources_that_it_shares(cli, db, mongo_url, monkeypatch, before):
    train("a", mongo=mongo_url)
    train("b")
    sources = [file for _, file in db.runs.find_one()["experiment"]["sources"]]
    delete = Collection.delete_many

    def sync_first(collection, query):
        if collection.name == before and str(sources[0]) in str(query):
            RunSync(Path("runs/b").absolute(), db).sync()
        return delete(collection, query)

    monkeypatch.setattr(Collection, "delete_many", sync_first)
    cli("rm", "a", "--yes")
    assert list(milepost.open(mongo_url)) == ["b"]
    assert set(sources) <= set(db["fs.files"].distinct("_id")) & set(db["fs.chunks"].distinct("files_id"))


def test_a_renamed_run_resumes_from_its_mirrors_and_its_old_name_is_free(cli, sync, db, mongo_url, url):
    train("a", save_every=1)
    train("taken", fork="a@1")
    sync()
    shutil.rmtree("runs/taken")
    assert "already" in cli("mv", "a", "taken", code=2)
    assert "mirrors the folder" in cli("mv", "a", "b", "--root", mongo_url, code=2)
    cli("mv", "a", "b")
    assert db.runs.find_one(1)["info"]["run_name"] == "b"
    assert [milepost.open(root)["taken"].parent.name for root in (mongo_url, url)] == ["b", "b"]
    assert train("b", 2, root="B", bucket=url).resumed and not train("a", root="B", bucket=url).resumed
    cli("mv", "taken", "c", "--root", mongo_url)
    assert list(milepost.open(mongo_url)) == ["b", "c"]


def test_nothing_is_removed_while_a_mirror_is_down(cli, url, monkeypatch):
    monkeypatch.setitem(connection._DEFAULTS, "serverSelectionTimeoutMS", 50)
    train("a", bucket=url)
    gone = f"mongodb://127.0.0.1:{free_port()}/gone"
    note_mirror(Path("runs/a"), gone)
    for command in (("rm", "a", "--yes"), ("mv", "a", "b"), ("tag", "a", "x")):
        assert f"--without {gone}" in cli(*command, code=1)
    assert labels("runs") == labels(url) == (["x"], None)
    cli("rm", "a", "--yes", "--without", gone)
    assert not Bucket(url).keys_under("")


def test_a_board_drops_what_was_removed_while_it_was_off(cli, db, mongo_url, url):
    train("a")
    Path("runs/.board").mkdir()
    follower = Follower(Path("runs"), db, parse_address(mongo_url), sorted, is_own=True)
    follower.sync()
    cli("mv", "a", "b")
    cli("rm", "b", "--yes")
    assert db.runs.find_one()
    follower.sync()
    assert stored(db, url) == {} and not list(Path("runs/.board").iterdir())


@pytest.mark.parametrize(
    ("cuts", "has_folder"),
    [([17], True), *(pytest.param(range(1, 99), one, marks=pytest.mark.soak) for one in (True, False))],
)
@pytest.mark.parametrize("command", [pytest.param(("rm", "a", "--yes"), marks=pytest.mark.soak), ("mv", "a", "b")])
def test_a_command_that_is_cut_short_is_finished_by_repeating_it(
    cli, sync, db, mongo_url, url, monkeypatch, command, cuts, has_folder
):
    monkeypatch.setenv("MILEPOST_MONGO_URL", mongo_url)
    monkeypatch.setenv("MILEPOST_BUCKET_URL", url)
    for last_write in cuts:
        train("a", mongo="", bucket="")
        sync()
        pieces = len(Bucket(url).keys_under(""))
        if not has_folder:
            shutil.rmtree("runs/a")
        with monkeypatch.context() as patch:
            _fail_after(last_write, patch)
            is_done = cli(*command, code=None) == 0
        if not is_done:
            assert RunFolder(Path("runs/a")).exists() == has_folder
            cli(*command)
        if command[0] == "mv":
            assert [key[:2] for key in Bucket(url).keys_under("")] == ["b/"] * pieces
            for root in (mongo_url, url):
                assert {name: run.artifacts["sample.txt"] for name, run in milepost.open(root).items()} == {"b": b"a 1"}
            cli("rm", "b", "--yes")
        assert stored(db, url) == {} and not list(Path("runs").iterdir())
        if is_done:
            break
    assert last_write > 15 and is_done == (len(cuts) > 1)


def _fail_after(last_write, patch):
    writes = itertools.count(1)

    def cut(kind, name, error):
        write = getattr(kind, name)

        def unless_cut(*arguments, **options):
            if next(writes) > last_write:
                raise error
            return write(*arguments, **options)

        patch.setattr(kind, name, unless_cut)

    for name in ("write_many", "swap", "copy", "remove"):
        cut(Bucket, name, BucketError("cut short"))
    for name in ("update_one", "replace_one", "delete_one", "delete_many"):
        cut(Collection, name, AutoReconnect("cut short"))
